"""Puts a published encoder into a recipe. Its values replace a shipped recipe's, and the user's own keys win."""

from collections.abc import Collection

from data_pipelines.errors import InputError
from vlp.config.recipe_files import Tree
from vlp.hub.encoders.image import read_image_encoder
from vlp.hub.encoders.text import read_text_encoder
from vlp.modeling.family import Family
from vlp.registry import ENCODER_READERS

_NEEDED_KEYS = ("size", "mean", "std")


def with_image_encoder(model: Tree, family: Family, users_keys: Collection[str]) -> Tree:
    """The `model` section, with the tower and the preprocessing of the encoder that `model.image` names."""
    given = dict(model["image"])
    name = given.pop("pretrained")
    tower, published, problem, patch_size = read_image_encoder(name)
    if tower["kind"] != "timm" and "model.image.frozen_statistics" not in users_keys:
        given.pop("frozen_statistics", None)
    recipes, users = _section(model, "preprocess"), _users(model, "preprocess", users_keys)
    pooled = family.module.has_pooled_image_tower
    if problem and not users.keys() >= set(_NEEDED_KEYS):
        keys = ", ".join(f"model.preprocess.{key}" for key in _NEEDED_KEYS)
        raise InputError(f"Cannot tell how {name} prepares its images: {problem}. Set {keys}.")
    if not pooled:  # Boxes and image tokens need the recipe's own geometry.
        preprocess = recipes | {key: published[key] for key in ("mean", "std") if key in published}
        if preprocess.get("patch_size"):  # The tower's feature map takes the place of the patches.
            preprocess |= {"resize": "squash", "patch_size": None}
            size = users.get("size", preprocess.get("size"))
            if isinstance(patch_size, int) and isinstance(size, int) and size % patch_size == 0:
                given.setdefault("stride", patch_size)  # Its own tokens, with no resampling.
    elif "resize" in users:
        preprocess = published | {"resize_to": None}
    elif published.get("resize_to") and isinstance(size := users.get("size"), int):  # The same margin.
        preprocess = published | {"resize_to": round(published["resize_to"] * size / published["size"]) or None}
    else:
        preprocess = published
    return model | {"image": _laid_over(tower, given), "preprocess": preprocess | users}


def with_text_encoder(model: Tree, family: Family, users_keys: Collection[str]) -> Tree:
    """The `model` section, with the tower and the tokenizer of the encoder that `model.text` names."""
    if "text" not in family.settings.model_fields:
        raise InputError(f"{family.description} has no text tower.")
    given = dict(model["text"])
    pooled = family.module.has_pooled_image_tower
    tower, tokenizer = read_text_encoder(given.pop("pretrained"), pooled)
    if not pooled and isinstance(length := _section(model, "tokenizer").get("length"), int):
        tokenizer["length"] = min(tokenizer["length"], length)
    return model | {"text": _laid_over(tower, given), "tokenizer": tokenizer | _users(model, "tokenizer", users_keys)}


def _section(model: Tree, key: str) -> Tree:
    if not isinstance(section := model.get(key, {}), dict):
        raise InputError(f"model.{key} must be a section of `key: value` lines, not {section!r}.")
    return section


def _users(model: Tree, section: str, users_keys: Collection[str]) -> Tree:
    return {key: value for key, value in _section(model, section).items() if f"model.{section}.{key}" in users_keys}


def _laid_over(tower: Tree, given: Tree) -> Tree:
    if "config" in tower and isinstance(given.get("config"), dict):
        given = given | {"config": tower["config"] | given["config"]}
    return tower | given


ENCODER_READERS.add("image", with_image_encoder, __name__)
ENCODER_READERS.add("text", with_text_encoder, __name__)
