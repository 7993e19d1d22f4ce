"""Runs a model that predicts masks over a data set, each sample once, however many ranks share the work."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from PIL import Image

from data_pipelines.dataset.scan import ScannedSample, use_each
from data_pipelines.fields.masks.field import check_masks
from data_pipelines.images.decoding import decode
from data_pipelines.progress import track_runs
from data_pipelines.sample import BadSample, Dataset, Sample
from data_pipelines.streaming.workers import map_in_workers
from vlp import ranks
from vlp.evaluation.sharing import counts_of, from_all_ranks, local_runs

P = TypeVar("P")
T = TypeVar("T")
_IMAGES_IN_A_RUN = 8  # They are at their own size.


def map_images(
    dataset: Dataset,
    workers: int,
    predict: Callable[[list[Image.Image], list[Sample]], Iterable[P]],
    score: Callable[[ScannedSample, P], T],
    check: Callable[[Sample], None] | None = None,
) -> tuple[list[T], dict[str, Any]]:
    """Calls `score` on each sample with its prediction, before the next one's is taken.

    Returns its outputs from all ranks, in stored order, and the protocol's counts. `check` runs in the workers, and
    skips a sample by raising `UnusableSample`.
    """
    runs = local_runs(dataset, _IMAGES_IN_A_RUN)
    read = map_in_workers(partial(_read_run, dataset, check), runs, workers)
    outputs, skipped, model_labelled = list[T](), list[BadSample](), 0
    for items, images, bad in track_runs(read, "Finding masks", runs, ranks.is_first()):
        if items:
            predictions = predict(images, [item.sample for item in items])
            outputs += (score(item, prediction) for item, prediction in zip(items, predictions, strict=True))
        skipped += bad
        model_labelled += sum(bool(item.sample.boxes_by_model) for item in items)
    outputs = from_all_ranks(outputs)
    counts = counts_of(dataset, len(outputs), from_all_ranks(skipped))
    if model_labelled := sum(ranks.collect(model_labelled)):
        counts["model_labelled_images"] = model_labelled
    return outputs, counts


def stuff_labels(dataset: Dataset, workers: int) -> list[int]:
    """The classes that are stuff anywhere in the data. It takes a pass that decodes no image. All ranks must call."""
    found = map_in_workers(partial(_stuff_in_run, dataset), local_runs(dataset, 64), workers)
    return sorted(set(from_all_ranks(list(set[int]().union(*found)))))


def _stuff_in_run(dataset: Dataset, run: tuple[int, int, int]) -> set[int]:
    samples = (entry for entry in dataset.read(*run) if isinstance(entry, Sample))
    labels = (box.label for sample in samples for box in sample.boxes or () if box.stuff)
    return {label for label in labels if label is not None and 0 <= label < len(dataset.classes)}


def _read_run(
    dataset: Dataset, check: Callable[[Sample], None] | None, run: tuple[int, int, int]
) -> tuple[list[ScannedSample], list[Image.Image], list[BadSample]]:
    images = list[Image.Image]()

    def read_sample(sample: Sample, place: tuple[int, int]) -> ScannedSample:
        sample.require("masks")
        if check:
            check(sample)
        image = decode(sample.image)
        check_masks(sample, *image.size)
        images.append(image)
        return ScannedSample(sample.without_files(), place, image.size)

    entries = use_each(dataset, run, read_sample)
    items = [entry for entry in entries if isinstance(entry, ScannedSample)]
    return items, images, [entry for entry in entries if isinstance(entry, BadSample)]
