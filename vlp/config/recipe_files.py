"""Recipes as YAML: the shipped ones, a user's own, and `key=value` overrides."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from data_pipelines.errors import InputError
from data_pipelines.files import user_path
from data_pipelines.storage.urls import shown
from data_pipelines.yaml_text import parse_yaml
from vlp.config.aliases import current_key, with_current_names
from vlp.config.validation import suggestion
from vlp.registry import DEFAULT_FAMILY

Tree = dict[str, Any]

_PACKAGE = Path(__file__).parents[1]
LAUNCH_FOLDER = _PACKAGE / "launch" if (_PACKAGE / "launch").is_dir() else _PACKAGE.parent / "launch"
# Read as YAML, a path such as `007` or `{a,b}.tar` would turn into something else.
_PATH_KEYS = {
    "out",
    "init",
    "init_image",
    "codebook",
    "feature_model",
    "train",
    "data",
    "train_data",
    "split",
    "images",
    "name",
    "rerank",
    "teacher",
}

TOWER_USAGE_KEYS = {"projection", "stride", "dropout", "drop_path", "frozen_statistics"}
"""They say how a model uses a tower, and hold none of its weights."""


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((LAUNCH_FOLDER / "recipes").glob("*.yaml"))}


def shipped_presets() -> dict[str, Path]:
    presets = {path.stem: path for path in sorted((LAUNCH_FOLDER / "accelerate").glob("*.yaml"))}
    return presets | {
        "slurm": LAUNCH_FOLDER / "slurm" / "train.sbatch",
        "kubernetes": LAUNCH_FOLDER / "kubernetes" / "train.yaml",
    }


def named_towers() -> dict[str, Tree]:
    """Each has its `tower` and its paper's image `size`."""
    return yaml.safe_load((LAUNCH_FOLDER / "towers.yaml").read_bytes())


def named_tower(name: str) -> Tree:
    if name.lower() not in (towers := named_towers()):
        raise InputError(
            f"No tower is named {name!r}.{suggestion(name, towers)} `vlp towers` lists them, "
            "model.image={kind: timm, name: NAME} takes any of timm's, and init_image=MODEL takes a trained one. "
            "A published encoder is named as OWNER/MODEL, timm:NAME or its folder."
        )
    return towers[name.lower()]


def _is_published(name: str) -> bool:
    """Whether `model.image=NAME` means a pretrained encoder, and not one of `named_towers`."""
    return "/" in name or ":" in name or (name.lower() not in named_towers() and user_path(name).is_dir())


def encoder_name(tower: object) -> str | None:
    """The published encoder that a tower's section stands for, until its files are read: it has no `kind` yet."""
    if isinstance(tower, dict) and "kind" not in tower and isinstance(tower.get("pretrained"), str):
        return tower["pretrained"]
    return None


def find_recipe(name: str, beside: Path = Path()) -> Path:
    shipped = shipped_recipes()
    if name in shipped:
        return shipped[name]
    if (path := beside / user_path(name)).is_file():
        return path
    like = re.sub(r"^vit-(\w)[-/]", r"clip-vit-\1", name.lower())  # As open_clip names its models.
    raise InputError(f"{name} is neither a file nor a shipped recipe.{suggestion(like, shipped)} See `vlp recipes`.")


def read_tree(path: Path, within: tuple[Path, ...] = (), shipped: bool = True) -> Tree:
    """The file's keys, laid over those of the recipe that its `base` names. Without `shipped`, only the user's."""
    if not shipped and path in shipped_recipes().values():
        return {}
    if path.resolve() in within:
        raise InputError(f"{path} is its own base.")
    tree = parse_yaml(path.read_bytes(), path) or {}
    if not isinstance(tree, dict):
        raise InputError(f"{path} must hold `key: value` lines.")
    return with_base(tree, path.parent, (*within, path.resolve()), shipped)


def with_base(tree: Tree, folder: Path, within: tuple[Path, ...] = (), shipped: bool = True) -> Tree:
    """Lays the keys over those of their `base`, which is a shipped recipe or a file in `folder`."""
    tree = with_current_names(tree)
    base = tree.pop("base", None)
    below = {} if base is None else read_tree(find_recipe(str(base), folder), within, shipped)
    return _merged(below, tree)


def shipped_base(recipe: Path | Tree, folder: Path = Path()) -> str | None:
    """The name of the first shipped recipe among a valid recipe, as a file or its contents, and its bases."""
    if isinstance(recipe, dict):
        return None if recipe.get("base") is None else shipped_base(find_recipe(str(recipe["base"]), folder))
    if recipe in shipped_recipes().values():
        return recipe.stem
    return shipped_base(parse_yaml(recipe.read_bytes(), recipe) or {}, recipe.parent)


def parse_overrides(overrides: Sequence[str] | Tree) -> list[tuple[str, Any]]:
    """Pairs of a dotted key and its value, under the current names."""
    pairs = overrides.items() if isinstance(overrides, dict) else map(_parse_override, overrides)
    return [(current_key(key), with_current_names(value, current_key(key))) for key, value in pairs]


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or key.startswith("-"):
        raise InputError(f"Expected key=value, such as train.steps=100, but got {override!r}.")
    is_path = key.rpartition(".")[2] in _PATH_KEYS and text != "null" and not text.startswith("[") and ": " not in text
    return key, text if is_path else parse_yaml(text, key)


def apply_overrides(tree: Tree, overrides: Sequence[tuple[str, Any]]) -> None:
    for key, value in overrides:
        *parents, leaf = key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
            if not isinstance(section, dict):
                raise InputError(f"Cannot set {key}: {parent} is a value, not a section.")
        section.update(_merged(section, {leaf: value}, ".".join(parents)))


def flattened(tree: Tree, prefix: str = "") -> Tree:
    """The tree's values by dotted key."""
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat.update(flattened(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _merged(base: Tree, changes: Tree, section: str = "") -> Tree:
    """Sections merge key by key. An empty one, or one of another kind or family, replaces what was there."""
    merged = dict(base)
    for key, value in changes.items():
        old = base.get(key)
        path = f"{section}.{key}".removeprefix(".")
        if isinstance(value, str) and (path == "model.text" or (path == "model.image" and _is_published(value))):
            kept = {"stride", "frozen_statistics", *(["projection"] if encoder_name(old) else [])}
            merged[key] = {"pretrained": value} | _only(old, kept)
        elif path == "model.image" and isinstance(value, str):
            merged[key] = named_tower(value)["tower"]
            kept = {"stride", "frozen_statistics"} if merged[key]["kind"] == "timm" else {"stride"}
            merged[key] |= _only(old, kept)
        elif isinstance(value, dict) and value:
            merged[key] = _merged(old if isinstance(old, dict) and _same_kind(old, value) else {}, value, path)
        else:
            merged[key] = value
    return merged


def _only(section: object, keys: set[str]) -> Tree:
    return {key: value for key, value in section.items() if key in keys} if isinstance(section, dict) else {}


def _same_kind(old: Tree, new: Tree) -> bool:
    return new.get("kind") in (None, old.get("kind")) and (
        new.get("family") in (None, old.get("family", DEFAULT_FAMILY))
    )


def without_secrets(tree: Any) -> Any:
    """Without the passwords and queries of URLs."""
    if isinstance(tree, dict):
        return {key: without_secrets(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return list(map(without_secrets, tree))
    return shown(tree) if isinstance(tree, str) else tree
