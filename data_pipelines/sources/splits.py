"""Chooses the split of a source to read. It is never all of them: that would train on the test set."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.progress import console
from data_pipelines.sources.record import SPLIT_NAMES, Options

_SYNONYMS = {"train": ("train", "training"), "val": ("val", "valid", "validation", "dev"), "test": ("test", "testing")}
_USUAL_SPLITS = {
    "train": _SYNONYMS["train"],
    "val": (*_SYNONYMS["val"], *_SYNONYMS["test"]),
    "test": (*_SYNONYMS["test"], "validation", "val", "valid", "dev"),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(sorted(SPLIT_NAMES))}|trainval)(?![a-z])")
SPLIT_COLUMNS = ("split", "set", "subset", "partition", "dataset", "splits", "phase")
"""All but the first count only where they hold a split's usual name."""

RowFilter = Callable[[object, object], bool]
"""From a row's split cell and its image's name, whether the row is to be read."""


def split_name(written: object) -> str:
    """`restval` is the part of COCO's validation set that Karpathy's split gives to training."""
    name = str(written).strip().lower()
    return "train" if name == "restval" else name


@lru_cache(256)
def split_word(name: str) -> str | None:
    """The one split that a file's or folder's name mentions, as `instances_val2017` does."""
    words = set(_SPLIT_WORD.findall(name.lower()))
    return words.pop() if len(words) == 1 else None


def named_alike(names: Iterable[str]) -> dict[str, str]:
    """By split, two or more names that differ only in it, such as `seg_train` and `seg_test`."""
    groups: dict[str, dict[str, str]] = {}
    for name in names:
        if word := split_word(name):
            groups.setdefault(_SPLIT_WORD.sub("", name.lower()), {})[word] = name
    largest = max(groups.values(), key=len, default={})
    return largest if len(largest) > 1 else {}


def in_other_splits(path: Path) -> list[Path]:
    """The files whose name, or whose folder's, differs from this one's only in the split that it mentions."""
    path = path.absolute()
    named = path if split_word(path.name) else path.parent
    if not (split_word(named.name) and path.is_file() and os.access(named.parent, os.R_OK)):
        return []
    rest = _SPLIT_WORD.sub("", named.name.lower())
    alike = (p for p in named.parent.iterdir() if split_word(p.name) and _SPLIT_WORD.sub("", p.name.lower()) == rest)
    files = sorted(other / path.relative_to(named) for other in alike if other != named)
    return [file for file in files if file.is_file()]


def split_cell(table: Path, cells: Mapping[str, Any], options: Options) -> object:
    """`cells` are by plain column name."""
    if "split" in cells or split_word(table.name) or options.as_first_release:
        return cells.get("split")
    others = (cells.get(column) for column in SPLIT_COLUMNS)
    return next((cell for cell in others if isinstance(cell, str) and split_name(cell) in SPLIT_NAMES), None)


def refuse_split(path: Path, options: Options) -> None:
    if options.split:
        raise InputError(f"{path} has no splits for --split to choose from.")


def within_split(options: Options) -> Options:
    """For reading the file or folder of the split that was chosen."""
    return replace(options, split=None, usual_split=options.split or options.usual_split, split_is_chosen=True)


def choose_split(name: object, splits: Collection[str], options: Options) -> str:
    if options.split:
        wanted = [options.split, *_synonyms(options.split)]
    elif len(splits) == 1:
        wanted = list(splits)
    else:
        wanted = [*_USUAL_SPLITS.get(options.usual_split, (options.usual_split, *_synonyms(options.usual_split)))]
    chosen = next((split for want in wanted for split in splits if split.lower() == want.lower()), None)
    if chosen is None:
        raise InputError(f"{name} has no split {wanted[0]!r}. Choose one with --split: {', '.join(splits)}.")
    if len(splits) > 1 and not options.split:
        console.print(f"Reading the split {chosen!r} of {name}. --split chooses from: {', '.join(splits)}.")
    return chosen


def choose_rows(path: Path, rows: Iterable[tuple[object, object]], options: Options) -> RowFilter:
    """`rows` has each row's split cell and image name. Where no cell is filled, the images' folders may be splits."""
    by_cell, by_folder = Counter[str](), Counter[str]()
    for cell, name in rows:
        by_cell[_stated(cell)] += 1
        by_folder[_folder(name)] += 1
    if any(by_cell):
        wanted = _choose(path, by_cell, options)
        return lambda cell, _: wanted(_stated(cell))
    splits = _folder_splits(by_folder, options.split_folders)
    counts = Counter[str]()
    for folder, count in by_folder.items():
        counts[splits[folder]] += count
    names = sorted(counts.keys() - {""})
    if len(names) < 2 or _is_one_split(path, options):
        if len(names) > 1:
            console.print(f"{path} is read whole, as one split. Its images lie in the folders {', '.join(names)}.")
        refuse_split(path, options)
        return lambda *_: True
    wanted = _choose(path, counts, options)
    return lambda _, name: wanted(splits.get(_folder(name), ""))


def choose_images(path: Path, rows: Iterable[tuple[object, object]], options: Options) -> RowFilter:
    """Like `choose_rows`, for a format that defines no split cell. One counts only if it has a split's usual name."""
    is_one_split = _is_one_split(path, options)

    def usual(cell: object) -> object:
        return cell if not is_one_split and isinstance(cell, str) and split_name(cell) in SPLIT_NAMES else None

    wanted = choose_rows(path, ((usual(cell), name) for cell, name in rows), options)
    return lambda cell, name: wanted(usual(cell), name)


def _is_one_split(path: Path, options: Options) -> bool:
    """A listing that is named for a split may take its images from any folder, as Karpathy's splits of COCO do."""
    is_named_for_one = path.is_file() and split_word(path.stem) is not None
    return options.split_is_chosen or is_named_for_one or options.as_first_release


def _choose(path: Path, counts: Counter[str], options: Options) -> Callable[[str], bool]:
    """Rows with no split are for training."""
    blank = "training" if "training" in counts and "train" not in counts else "train"
    chosen = choose_split(path, sorted({name or blank for name in counts}), options)
    if others := sum(count for name, count in counts.items() if (name or blank) != chosen):
        console.print(f"{path}: {others:,} of {counts.total():,} entries are in other splits than {chosen!r}.")
    return lambda name: (name or blank) == chosen


def _synonyms(split: str) -> tuple[str, ...]:
    return next((names for names in _SYNONYMS.values() if split.lower() in names), ())


def _stated(cell: object) -> str:
    return "" if cell is None or cell != cell else split_name(cell)  # pandas writes an empty cell as NaN.


def _folder(name: object) -> str:
    """Empty unless it mentions a split, so that a folder for each image takes no memory."""
    folder = name.replace("\\", "/").rpartition("/")[0].strip().lower() if isinstance(name, str) else ""
    return folder if _SPLIT_WORD.search(folder) else ""


def _folder_splits(folders: Collection[str], known: Collection[str]) -> dict[str, str]:
    """The first part of each that is a split's name, below what all share: /home/test/data is no test set."""
    parts = {folder: folder.split("/") for folder in folders}
    levels = zip(*(components for folder, components in parts.items() if folder), strict=False)
    shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))
    splits = {name: name for name in SPLIT_NAMES} | {name: split_word(name) or "" for name in known}
    return {
        folder: next((splits[part] for part in components[shared:] if part in splits), "")
        for folder, components in parts.items()
    }
