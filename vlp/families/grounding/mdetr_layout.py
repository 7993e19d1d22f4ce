"""Reads a checkpoint of MDETR's own trainer (Kamath et al., 2021). Its sizes are taken from its weights."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data_pipelines.errors import InputError
from grounding.settings import DetrSettings
from vlp.config.validation import checked
from vlp.encoders.tokenizer import open_tokenizer
from vlp.families.grounding.detr_layout import POINTWISE
from vlp.families.grounding.settings import GroundingSettings
from vlp.hub.assembly import assemble, converted
from vlp.hub.weight_table import WeightMapping, layer, renamed
from vlp.modeling.module import TrainingModule
from vlp.notes import note

TOKENIZER = "FacebookAI/roberta-base"  # DistilRoBERTa and RoBERTa-large have the same one.
_BACKBONE, _TEXT = "backbone.0.body", "transformer.text_encoder"
_UNUSED = (f"{_TEXT}.pooler.", f"{_TEXT}.embeddings.position_ids")
_DROPPED_HEADS = {
    "question answering": ("answer_",),
    "masks": ("bbox_attention.", "mask_head."),
    "CLEVR-Ref+'s final set": ("isfinal_embed.",),
}
# By the number of blocks, and whether they are bottlenecks.
_RESNETS = {
    (8, False): "resnet18",
    (16, False): "resnet34",
    (16, True): "resnet50",
    (33, True): "resnet101",
    (50, True): "resnet152",
}
_EFFICIENTNETS = {26: "tf_efficientnet_b3", 39: "tf_efficientnet_b5"}
_PREPROCESS = {
    "size": 800,
    "resize": "keep_ratio",
    "interpolation": "bilinear",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


def weight_table(head: DetrSettings, names: Iterable[str]) -> Iterator[WeightMapping]:
    """`names` are those of their weights, after `_with_split_attention`. We use both towers as they are."""
    names = [name for name in names if not name.startswith(_UNUSED)]
    yield from renamed("image.network", _BACKBONE, names)
    yield from renamed("text.network", _TEXT, names)
    yield WeightMapping("head.encoder.project.0.0.weight", "input_proj.weight", POINTWISE)
    yield WeightMapping("head.encoder.project.0.0.bias", "input_proj.bias")
    queries = ("query_embed.weight", "qa_embed.weight") if head.extra_queries else "query_embed.weight"
    yield WeightMapping("head.queries.positions", queries, shares=(head.queries, head.extra_queries))
    layers = {
        "encoder.resize.0": "transformer.resizer.fc",
        "encoder.resize.1": "transformer.resizer.layer_norm",
        "decoder.norm": "transformer.decoder.norm",
        "score": "class_embed",
        **{f"decoder.box.{2 * depth}": f"bbox_embed.layers.{depth}" for depth in range(3)},
    }
    if head.alignment != "none":
        layers["align.queries"] = "contrastive_align_projection_image"
        layers["align.tokens"] = "contrastive_align_projection_text"
    first = _attention("attend", "self_attn", "norm1") | {"mlp.up": "linear1", "mlp.down": "linear2"}
    for stack, count, parts in (
        ("encoder", head.encoder_layers, first | {"mlp.norm": "norm2"}),
        (
            "decoder",
            head.decoder_layers,
            first | _attention("read", "cross_attn_image", "norm3") | {"mlp.norm": "norm4"},
        ),
    ):
        for block in (f"{stack}.layers.{depth}" for depth in range(count)):
            layers |= {f"{block}.{ours}": f"transformer.{block}.{theirs}" for ours, theirs in parts.items()}
    for ours, theirs in layers.items():
        yield from layer(f"head.{ours}", theirs)


def _attention(ours: str, theirs: str, norm: str) -> dict[str, str]:
    projections = {f"{ours}.{part}": f"{theirs}.{part}" for part in ("query", "key", "value")}
    return projections | {f"{ours}.out": f"{theirs}.out_proj", f"{ours}.norm": norm}


def read(file: Path, contents: Any, key: str | None) -> TrainingModule | None:
    """None if `contents`, which `file` holds, are not MDETR's. `key` chooses between `model_ema` and `model`."""
    if not isinstance(contents, dict):
        return None
    places = {"model_ema": contents.get("model_ema"), "model": contents.get("model"), "": contents}
    models = {place: weights for place, value in places.items() if (weights := _mdetr_weights(value))}
    if not models:
        return None
    if key is None:
        key = next(iter(models))
        if len(models) > 1:
            note(f"Took the model_ema of {file}, as MDETR's evaluation does. For the other, name {file}#model.")
    if key not in models:
        held = ", ".join(place or "the top level" for place in models)
        raise InputError(f"{file} has no weights under {key}. It has them under: {held}.")
    weights = _without_extra_heads(file, models[key])
    arguments = contents["args"] if isinstance(contents.get("args"), dict) else {}
    settings = _settings(file, weights, arguments)
    assert isinstance(settings.head, DetrSettings)
    weights = _with_split_attention(weights)
    ours = converted(list(weight_table(settings.head, weights)), weights, file, _UNUSED)
    # Their frozen BatchNorm counts no batches.
    norms = [name.removesuffix("running_var") for name in ours if name.endswith("running_var")]
    ours |= {f"{norm}num_batches_tracked": torch.tensor(0) for norm in norms}
    return assemble(settings, open_tokenizer(settings.tokenizer), ours, file)


def _mdetr_weights(value: Any) -> dict[str, Tensor]:
    """Empty unless `value` is MDETR's state dict. With a mask head, the detector's weights are under `detr`."""
    items = value.items() if isinstance(value, dict) else ()
    weights = {
        name.removeprefix("module.").removeprefix("detr."): weight
        for name, weight in items
        if isinstance(name, str) and isinstance(weight, Tensor)
    }
    return weights if "transformer.resizer.fc.weight" in weights else {}


def _without_extra_heads(file: Path, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    dropped = {head: starts for head, starts in _DROPPED_HEADS.items() if any(n.startswith(starts) for n in weights)}
    if dropped:
        note(f"Dropped the heads of {file} for {' and '.join(dropped)}. The model finds boxes only.")
    prefixes = sum(dropped.values(), ())
    return {name: weight for name, weight in weights.items() if not name.startswith(prefixes)}


def _with_split_attention(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """torch's MultiheadAttention joins the three projections that we keep apart."""
    split: dict[str, Tensor] = {}
    for name, weight in weights.items():
        attention, is_joined, kind = name.partition(".in_proj_")
        if is_joined and weight.ndim:
            names = (f"{attention}.{part}.{kind}" for part in ("query", "key", "value"))
            split.update(zip(names, weight.tensor_split(3), strict=True))
        else:
            split[name] = weight
    return split


def _settings(file: Path, weights: Mapping[str, Tensor], arguments: Mapping[str, Any]) -> GroundingSettings:
    """`arguments` are the trainer's, if it saved them. They give what the weights cannot show."""
    for flag, is_set in {
        "dilation": arguments.get("dilation") is True,
        "no_pass_pos_and_query": arguments.get("pass_pos_and_query") is False,
        "contrastive_loss": "transformer.CLS.weight" in weights,
        "position_embedding learned": "backbone.1.row_embed.weight" in weights,
    }.items():
        if is_set:
            raise InputError(f"{file} was trained with MDETR's --{flag}, which vlp does not implement.")

    def shape(matrix: str) -> torch.Size:
        weight = weights.get(f"{matrix}.weight")
        if weight is None or weight.ndim != 2:
            raise InputError(f"{file} is not a whole MDETR: it lacks the matrix {matrix}.weight.")
        return weight.shape

    queries, width = shape("query_embed")
    vocabulary, text_width = shape(f"{_TEXT}.embeddings.word_embeddings")
    head = {
        "kind": "detr",
        "width": width,
        "heads": arguments.get("nheads", 8),
        "hidden": shape("transformer.encoder.layers.0.linear1")[0],
        "encoder_layers": _count(weights, r"transformer\.encoder\.layers\.\d+"),
        "decoder_layers": _count(weights, r"transformer\.decoder\.layers\.\d+"),
        "queries": queries,
        "extra_queries": shape("qa_embed")[0] if "qa_embed.weight" in weights else 0,
        "alignment": "loss" if "contrastive_align_projection_text.weight" in weights else "none",
        "text_norm_eps": 1e-12,
    }
    roberta = {
        "model_type": "roberta",
        "vocab_size": vocabulary,
        "hidden_size": text_width,
        "num_attention_heads": max(1, text_width // 64),
        "num_hidden_layers": _count(weights, rf"{_TEXT}\.encoder\.layer\.\d+"),
        "intermediate_size": shape(f"{_TEXT}.encoder.layer.0.intermediate.dense")[0],
        "max_position_embeddings": shape(f"{_TEXT}.embeddings.position_embeddings")[0],
        "type_vocab_size": 1,
        "layer_norm_eps": 1e-5,
    }
    tree = {
        "image": {"kind": "timm", "frozen_statistics": True, **_backbone(file, weights, arguments.get("backbone"))},
        "text": {"kind": "transformers", "config": roberta},
        "head": head,
        "preprocess": _PREPROCESS,
        "tokenizer": {"name": TOKENIZER, "length": shape("class_embed")[0] - 1},
        "phrases": 1,  # As in its evaluations: each expression, sentence or class name is a text of its own.
        "threshold": 0.7,
    }
    try:
        return checked(GroundingSettings, tree)
    except InputError as error:
        raise InputError(f"{file} does not describe an MDETR that can be built: {error}") from error


def _backbone(file: Path, weights: Mapping[str, Tensor], named: object) -> dict[str, Any]:
    """`named` is the trainer's --backbone. Without it, an EfficientNet is taken for one of the two published."""
    if f"{_BACKBONE}.conv_stem.weight" in weights:
        name = _EFFICIENTNETS.get(_count(weights, rf"{_BACKBONE}\.blocks\.\d+\.\d+"))
        if isinstance(named, str):
            match = re.fullmatch(r"timm_((?:tf_)?efficientnet_b\d)(?:_ns|_ap)?", named)
            name = match[1] if match else None
        # MDETR swaps in a BatchNorm of its own, with this eps in the place of the 1e-3 of TensorFlow's models.
        backbone = {"name": name, "model_args": {"bn_eps": 1e-5}}
    else:
        blocks = _count(weights, rf"{_BACKBONE}\.layer\d\.\d+")
        backbone = {"name": _RESNETS.get((blocks, f"{_BACKBONE}.layer1.0.conv3.weight" in weights))}
        if isinstance(named, str) and named != backbone["name"]:
            backbone["name"] = None
    if backbone["name"] is None:
        raise InputError(f"{file} has another backbone than those that vlp reads: a ResNet or timm's EfficientNet.")
    return backbone


def _count(names: Iterable[str], block: str) -> int:
    """How many different blocks the names start with, given the pattern of one."""
    return len({match[0] for name in names if (match := re.match(block, name))})
