"""Turns the names of published encoders in a recipe, as in `model.image=facebook/dinov2-small`, into settings."""

from collections.abc import Sequence
from typing import Any

from data_pipelines.errors import InputError
from vlp.config.former_values import started_with
from vlp.config.recipe_files import Tree, apply_overrides, encoder_name, flattened
from vlp.notes import note
from vlp.registry import DEFAULT_FAMILY, ENCODER_READERS, FAMILIES

_INPUT_SECTIONS = {"image": "preprocess", "text": "tokenizer"}
_STAND_INS = {"image": {"kind": "timm", "name": "resnet50"}, "text": {"kind": "transformer"}}
"""Never built. They hold the keys, such as `projection`, that say how the recipe uses a tower."""


def stand_ins(model: object) -> Tree:
    """Overrides with which a recipe loads without reading the encoders that its `model` section names."""
    sections = model if isinstance(model, dict) else {}
    return {f"model.{tower}": other for tower, other in _STAND_INS.items() if encoder_name(sections.get(tower))}


def _without_former_inputs(users_keys: Tree, typed: Tree) -> Tree:
    """A file's tokenizer and preprocessing are not for an encoder that an override names. Only its sizes stay."""
    renamed = [tower for tower in _INPUT_SECTIONS if encoder_name(typed.get("model", {}).get(tower))]
    former = tuple(f"model.{_INPUT_SECTIONS[tower]}." for tower in renamed)
    kept = {"model.preprocess.size", "model.tokenizer.length", *flattened(typed)}
    return {key: value for key, value in users_keys.items() if key in kept or not key.startswith(former)}


def with_named_encoders(tree: Tree, users_keys: Tree, overrides: Sequence[tuple[str, Any]]) -> Tree:
    """Each encoder brings its tower and its preprocessing or tokenizer, so the run's recipe.yaml is complete."""
    if not isinstance(model := tree.get("model"), dict):
        return tree
    typed: Tree = {}
    apply_overrides(typed, overrides)
    users_keys = _without_former_inputs(users_keys, typed)
    for tower in _INPUT_SECTIONS:
        if not (name := encoder_name(model.get(tower))):
            continue
        if tree.get("init") or (tower == "image" and tree.get("init_image")):  # That model's tower takes its place.
            usage = {key: value for key, value in model[tower].items() if key != "pretrained"}
            model = model | {tower: _STAND_INS[tower] | usage}
            continue
        family = FAMILIES.get(str(model.get("family", DEFAULT_FAMILY)))
        try:
            model = ENCODER_READERS.get(tower)(model, family, users_keys)
        except InputError as error:
            if not (model := _as_started(model, tower, str(tree.get("out")), users_keys)):
                raise InputError(f"model.{tower}: {error}") from error
            note(f"{name} cannot be read now, so the run goes on with its own copy.")
    return tree | {"model": model}


def _as_started(model: Tree, tower: str, out: str, users_keys: Tree) -> Tree | None:
    """A checkpoint holds the whole encoder, so a run resumes also when its source is gone."""
    started = started_with(out)
    if started.get(f"model.{tower}.pretrained") != encoder_name(model[tower]):
        return None
    sections = (tower, _INPUT_SECTIONS[tower])
    prefixes = tuple(f"model.{section}." for section in sections)
    tree = {"model": {key: value for key, value in model.items() if key not in sections}}
    apply_overrides(tree, [(key, value) for key, value in (started | users_keys).items() if key.startswith(prefixes)])
    return tree["model"]
