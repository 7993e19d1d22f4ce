"""The per-pixel recipes, small enough to train in a second."""

from dataclasses import replace

from data_pipelines.shards.fields import to_members
from data_pipelines.shards.manifest import Manifest
from data_pipelines.shards.writer import write_manifest, write_shard
from data_pipelines.synthetic.occlusion import PANOPTIC_CLASSES
from data_pipelines.synthetic.splits import scene

_VIT = "model.image={kind: vit, patch_size: 8, width: 16, layers: 2, heads: 2}"
_STACK = "width: 16, layers: 1, heads: 2"
MIT = {
    "hidden_sizes": [8, 8, 16, 24],
    "depths": [1, 1, 1, 1],
    "num_attention_heads": [1, 1, 2, 2],
    "sr_ratios": [4, 2, 1, 1],
    "drop_path_rate": 0.0,
}
TEXT = f"model.text={{kind: transformer, {_STACK}}}", "model.tokenizer={length: 8}"
RECIPES = {
    "setr-naive": (_VIT, "model.head={width: 12, strides: [8], norm: group}"),
    "setr-pup": (_VIT, "model.head={width: 12, strides: [8], stages: 2, norm: group}"),
    "setr-mla": (_VIT, "model.head={width: 12, strides: [8, 8], norm: group}"),
    "segformer": (
        f"model.image.config={MIT}",
        "model.image.pretrained=null",
        "model.head={width: 12, dropout: 0}",
    ),
    "segmenter": (_VIT, f"model.head={{{_STACK}, strides: [8]}}"),
    "transunet": (
        "model.image={name: test_resnet, pretrained: false, frozen_statistics: true}",
        f"model.head={{width: 12, strides: [4, 8], norm: group, transformer: {{{_STACK}}}}}",
    ),
}


def overrides(name, *more):
    return (
        *RECIPES[name],
        "model.preprocess.size=32",
        "data={train: 'scenes:panoptic:32', workers: 0}",
        "train={steps: 4, batch_size: 8, micro_batch_size: null, log_every: 1, save_every: 2, precision: fp32}",
        "train.compile=false",
        # Adam would make whole steps of the rounding noise in gradients that should be 0.
        "optim={lr: 0.001, head_lr_scale: 1, eps: 0.001, warmup: 2}",
        *more,
    )


def mostly_void(folder):
    """Overrides for scenes of which most have no labelled pixel. The scenes' tokenizer knows their class names."""
    if not (shards := folder / "void").exists():
        shards.mkdir()
        samples = [scene("panoptic", n) if n % 4 == 0 else replace(scene("panoptic", n), boxes=()) for n in range(32)]
        entry = write_shard(shards, 0, (to_members(sample, "jpg") for sample in samples))
        write_manifest(shards, Manifest([entry], [*PANOPTIC_CLASSES[:5], "blue", "green", "yellow"]))
    return f"data.train={shards}", f"eval.void={{task: semantic-segmentation, data: {shards}}}"
