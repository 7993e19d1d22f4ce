"""Where a YOLO data set keeps the images of a split, and the names of its classes."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from data_pipelines.errors import InputError
from data_pipelines.progress import console
from data_pipelines.sources.class_names import ClassNames
from data_pipelines.sources.folders.listing import (
    by_lower_name,
    holds_images,
    images_in,
    is_image,
    split_folder,
    subfolders,
)
from data_pipelines.sources.folders.tree import opening
from data_pipelines.sources.record import SPLIT_NAMES, Options
from data_pipelines.sources.splits import choose_split, refuse_split
from data_pipelines.sources.text_files import read_text
from data_pipelines.yaml_text import parse_yaml

SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


class YoloLayout(NamedTuple):
    """The image locations and classes of one split of a YOLO data set."""

    root: Path
    parts: list[Path]
    """Folders of images, or text files that list them."""
    classes: ClassNames
    has_keypoints: bool = False
    model: str | None = None
    """The model that drew the boxes, as `vlp ground` notes it."""
    score_column: int | None = None
    """Where a row's confidence stands among the numbers after its class."""


def settings_in(folder: Path) -> Path | None:
    """The folder's data.yaml, under whatever name."""
    files = [path for name, path in by_lower_name(folder).items() if name.endswith(SUFFIXES) and path.is_file()]
    candidates = [path for path in files if _has_key(path, b"names")]
    candidates = [path for path in candidates if path.stem.lower() == "data"] or candidates
    if len(candidates) > 1:
        raise InputError(f"{folder} holds both {candidates[0].name} and {candidates[1].name}. Name the file to read.")
    return next(iter(candidates), None)


def has_splits(settings: Path) -> bool:
    return _has_key(settings, b"train|val|valid|validation|test")


def from_settings(path: Path, options: Options) -> YoloLayout:
    settings = _settings(path, options)
    splits = {split: settings[key] for key, split in _SPLIT_KEYS.items() if settings.get(key)}
    if not splits:
        raise InputError(f"{path} names no images under `train`, `val` or `test`.")
    here = path.absolute().parent
    stated = str(settings.get("path") or ".").replace("\\", "/")
    roots = [options.images.absolute()] if options.images else [here / stated, here, here.parent / stated]
    if not options.images:  # `path` may be on the machine that the data came from.
        roots += [here.joinpath(*Path(stated).parts[start:]) for start in range(1, len(Path(stated).parts))[-20:]]
    split_parts = {
        split: {part: _find(roots, part) for part in map(str, value if isinstance(value, list) else [value])}
        for split, value in splits.items()
    }
    if not options.split and len(split_parts) > 1 and None in split_parts.get("test", {}).values():
        del split_parts["test"]  # Roboflow names a test split even where it exported none.
    split = choose_split(path, split_parts, options)
    for written, part in split_parts[split].items():
        if part is None:
            raise InputError(
                f"Cannot find {written!r}, the `{split}` of {path}. Name the folder above it with --images."
            )
    parts = [part for part in split_parts[split].values() if part]
    if split != "train" and split_parts[split] == split_parts.get("train"):
        console.print(f"Warning: `{split}` and `train` name the same images in {path}.")
    root = next((root for root in (here, *roots) if parts[0].is_relative_to(root)), here)
    return YoloLayout(root, parts, _classes(path, settings), "kpt_shape" in settings, _model(settings))


def from_folder(folder: Path, options: Options) -> YoloLayout:
    root = folder.absolute()
    inside = by_lower_name(root)
    images = inside["images"] if "images" in inside and inside["images"].is_dir() else root
    # CVAT exports obj_train_data and obj_valid_data.
    exported = {match[1]: path for name, path in inside.items() if (match := re.fullmatch(r"obj_(.+)_data", name))}
    part = exported[choose_split(folder, exported, options)] if exported else split_folder(images, options)
    lists = {
        path.stem: path for name, path in inside.items() if name.removesuffix(".txt") in SPLIT_NAMES and is_list(path)
    }
    if part is None and len(lists) > 1:
        part = lists[choose_split(folder, lists, options)]
    if part is None:
        refuse_split(folder, options)
    return _with_names(folder, root, part or images, options)


def inner_root(folder: Path) -> Path | None:
    """The one folder inside that holds the whole data set with its class names, as an unpacked archive does."""

    def has_names(near: Path) -> bool:
        return near.is_dir() and bool(by_lower_name(near).keys() & _NAME_FILES or settings_in(near))

    inner = list(islice(filter(holds_images, subfolders(folder)), 2))
    if len(inner) != 1 or inner[0].name.lower() == "images" or any(images_in(folder)):
        return None
    return inner[0] if has_names(inner[0]) and not any(map(has_names, (folder, folder / "labels"))) else None


def above_labels(folder: Path) -> Path | None:
    """What to read in the place of `labels` or `labels/train`: the data.yaml, or else the folder with `images`."""
    parts = folder.parts if "labels" in map(str.lower, folder.parts[-2:]) else folder.absolute().parts
    for end in (-1, -2):
        if len(parts) >= -end and parts[end].lower() == "labels":
            root = Path(*parts[:end])
            nearby = (root, root.absolute().parent) if root.absolute().name.lower() in SPLIT_NAMES else (root,)
            settings = next(filter(None, map(settings_in, nearby)), None)
            return settings or (root if "images" in by_lower_name(root) else None)
    return None


def is_list(path: Path) -> bool:
    """Whether it is a text file with an image's path on each line, and nothing else."""
    lines = opening(path).splitlines()[:100] if path.suffix.lower() == ".txt" else []
    names = [line.decode(errors="replace").strip() for line in lines if line.strip()]
    return bool(names) and all(is_image(Path(name)) and "\t" not in name for name in names)


def from_list(path: Path, options: Options) -> YoloLayout:
    refuse_split(path, options)
    return _with_names(path, path.absolute().parent, path.absolute(), options)


def _with_names(source: Path, root: Path, part: Path, options: Options) -> YoloLayout:
    """With the class names that lie nearest."""
    for near in (part, labels_folder(part), root, root / "labels", *root.parents[:2]):
        files = by_lower_name(near) if near.is_dir() else {}
        if names := next((files[name] for name in _NAME_FILES if name in files), None):
            return YoloLayout(root, [part], _classes(names, {"names": _listed_names(names, options)}))
        if files and (path := settings_in(near)):
            settings = _settings(path, options)
            return YoloLayout(root, [part], _classes(path, settings), "kpt_shape" in settings, _model(settings))
    problem = (
        "has YOLO labels but no class names" if source.is_dir() else "is a list of images with no YOLO class names"
    )
    raise InputError(f"{source} {problem}. Add a classes.txt with one name on each line.")


def labels_folder(images: Path) -> Path:
    """The last `images` in the path becomes `labels`."""
    names = [name.lower() for name in images.parts]
    if "images" in names:
        above = Path(*images.parts[: len(names) - names[::-1].index("images")])
        name = "labels" if above.name == "images" or not os.path.isdir(above.with_name("Labels")) else "Labels"
        return above.with_name(name).joinpath(*images.parts[len(above.parts) :])
    return images


def _has_key(path: Path, pattern: bytes) -> bool:
    """Without parsing it: a folder may hold YAML files of any other kind."""
    return bool(re.search(rb"(?m)^[^\w#\n]*(%b)\W? *:" % pattern, path.read_bytes().replace(b"\0", b"")))


def _settings(path: Path, options: Options) -> dict[str, Any]:
    settings = parse_yaml(read_text(path, options.encoding), path)
    if not isinstance(settings, dict):
        raise InputError(f"{path} is not a YOLO data.yaml: it has no `names` and `train`.")
    return settings


def _listed_names(path: Path, options: Options) -> list[str]:
    """A name's place is its class number, so an empty line above it leaves that number in doubt."""
    names = list(map(str.strip, read_text(path, options.encoding).rstrip().splitlines()))
    if "" in names:
        raise InputError(f"{path}: line {names.index('') + 1} is empty. Delete it, or write its class's name.")
    return names


def _classes(path: Path, settings: dict[str, Any]) -> ClassNames:
    names = settings.get("names")
    if not names or not isinstance(names, list | dict):
        raise InputError(f"{path} lists no class names, which the model needs as its text.")
    named = list(names.items() if isinstance(names, dict) else enumerate(names))
    if str(settings.get("nc") or len(named)) != str(len(named)):
        raise InputError(f"{path} has {len(named)} `names`, but `nc: {settings['nc']}`.")
    for number, name in named:
        if isinstance(name, bool | list | dict):
            raise InputError(f"{path}: YAML does not read the name of class {number} as text. Put it in quotes.")
    try:
        return ClassNames(named)
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from error


def _model(settings: dict[str, Any]) -> str | None:
    return name if isinstance(name := settings.get("model_labelled"), str) else None


def _find(roots: list[Path], written: str) -> Path | None:
    return next((path for path in _candidates(roots, Path(written.replace("\\", "/"))) if os.path.exists(path)), None)


def _candidates(roots: list[Path], written: Path) -> Iterator[Path]:
    if written.parts[:1] == ("..",):  # Roboflow writes ../train/images for the train/images beside the file.
        yield from (root.joinpath(*written.parts[1:]) for root in roots)
    yield from (root / written for root in roots)
    for start in range(1, len(written.parts) - 1)[-20:]:  # A path on the machine that the data came from.
        yield from (root.joinpath(*written.parts[start:]) for root in roots)
