"""The decoder's box and class heads, as a file of transformers has them.

Its model lists each head under several names, and a file may hold any of those. Loading ties them by the configuration,
which can replace a stored head by another layer's or by random weights, and report nothing.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from data_pipelines.errors import InputError

_HEAD = re.compile(r"(?:model\.)?(?:decoder\.)?(?P<kind>bbox|class)_embed\.(?P<layer>\d+)\.(?P<weight>.+)")
_SHARING_KEYS = {"bbox": "decoder_bbox_embed_share", "class": "decoder_cls_embed_share"}


def stored_heads(stored: Mapping[str, Tensor], names: Iterable[str], config: Any, where: str) -> dict[str, Tensor]:
    """The weight for each of the model's `names` that is a head's, from the file's `stored` weights."""
    copies: dict[tuple[str, str], dict[str, Tensor]] = {}
    for name, weight in stored.items():
        if match := _HEAD.fullmatch(name):
            first = copies.setdefault((match["kind"], match["weight"]), {}).setdefault(match["layer"], weight)
            if first is not weight and not first.equal(weight):
                raise InputError(f"{where} does not fit its architecture: {name} differs from its other copy.")
    heads = {}
    for match in filter(None, map(_HEAD.fullmatch, names)):
        by_layer = copies.get((match["kind"], match["weight"]), {})
        is_tied = len(by_layer) == 1 and getattr(config, _SHARING_KEYS[match["kind"]], True)
        if (layer := next(iter(by_layer)) if is_tied else match["layer"]) not in by_layer:
            raise InputError(f"{where} does not fit its architecture: it lacks the weight {match[0]}.")
        heads[match[0]] = by_layer[layer].float()
    return heads


def has_one_box_head(heads: Mapping[str, Tensor], config: Any) -> bool:
    """A configuration that lacks the key claims a shared head, though MM-Grounding-DINO was trained with several."""
    return getattr(config, _SHARING_KEYS["bbox"], True) and all(
        weight.equal(heads[f"bbox_embed.0.{match['weight']}"])
        for name, weight in heads.items()
        if (match := _HEAD.fullmatch(name)) and match["kind"] == "bbox"
    )
