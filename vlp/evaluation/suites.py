"""Published test sets by name, in CLIP_benchmark's layout, and the groups in which papers report them."""

import os
from pathlib import Path
from typing import NamedTuple

from data_pipelines.errors import InputError, first_words
from data_pipelines.files import user_path

PREFIX = "benchmark:"
_RETRIEVAL = ("flickr30k", "mscoco_captions")
_SHIFTS = ("imagenetv2", "imagenet_sketch", "imagenet-a", "imagenet-r", "objectnet")
# DataComp (Gadre et al., 2023) scores these four by the mean recall of their classes.
_BY_CLASS = ("vtab-caltech101", "vtab-flowers", "vtab-pets", "fgvc_aircraft")
SUITES = {
    "imagenet": ("imagenet1k",),
    "imagenet-shifts": ("imagenet1k", *_SHIFTS),
    "cifar": ("vtab-cifar10", "vtab-cifar100"),
    "flickr30k": _RETRIEVAL[:1],
    "coco": _RETRIEVAL[1:],
    "datacomp": (
        "imagenet1k", *_SHIFTS, "imagenet-o", *_BY_CLASS, "vtab-cifar10", "vtab-cifar100", "vtab-clevr_count_all",
        "vtab-clevr_closest_object_distance", "vtab-dtd", "vtab-eurosat", "vtab-kitti_closest_vehicle_distance",
        "vtab-pcam", "vtab-resisc45", "vtab-svhn", "cars", "country211", "food101", "gtsrb", "mnist", "renderedsst2",
        "stl10", "sun397", "voc2007", "wilds-camelyon17",
    ),
}  # fmt: skip
# CLIP_benchmark does not list these, so they come from DataComp's own copies.
_ELSEWHERE = {name: f"djghosh/wds_{name}_test" for name in ("food101", "wilds-camelyon17")}


class Member(NamedTuple):
    data: str
    task: str
    metric: str
    """The one that goes into the suite's mean."""


def members(suite: str) -> list[Member]:
    if suite not in SUITES:
        raise InputError(f"Unknown suite {suite!r}. Choose from: {', '.join(SUITES)}.")
    return [
        Member(PREFIX + name, "retrieval", "text_to_image_r1")
        if name in _RETRIEVAL
        else Member(PREFIX + name, "classification", "mean_per_class_recall" if name in _BY_CLASS else "top1")
        for name in SUITES[suite]
    ]


def benchmark_folder(data: str, split: str) -> Path:
    """The copy under $VLP_BENCHMARKS if that is set, or else the split as downloaded to the Hub's cache."""
    name = data.removeprefix(PREFIX).replace("/", "-")
    if root := os.environ.get("VLP_BENCHMARKS"):
        if not (folder := user_path(root) / f"wds_{name}").is_dir():
            raise InputError(f"VLP_BENCHMARKS is set, but {folder} is not there.")
        return folder
    from huggingface_hub import snapshot_download

    repository = _ELSEWHERE.get(name, f"clip-benchmark/wds_{name}")
    try:
        patterns = [f"{split}/*", "classnames.txt", "dataset_type.txt", "zeroshot_classification_templates.txt"]
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # The client's errors share no narrower base.
        raise InputError(f"Cannot download {repository}: {first_words(error)}") from error
