"""What a reader of users' files gives: samples whose images may still be on disk."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from data_pipelines.images import IMAGE_EXTENSIONS
from data_pipelines.sample import BadSample


@dataclass(frozen=True)
class Record:
    """Records with one key are one sample: their captions are joined."""

    key: str
    image: Path | bytes
    captions: tuple[str, ...] = ()
    label: int | None = None


@dataclass(frozen=True)
class Source:
    records: Iterator[Record | BadSample]
    classes: list[str] = field(default_factory=list)


def visible(folder: Path) -> list[Path]:
    """A folder's entries by name, without what file browsers and archivers leave there."""
    clutter = ("__macosx", "thumbs.db", "desktop.ini")
    return [folder / name for name in sorted(os.listdir(folder)) if name[0] != "." and name.lower() not in clutter]


def files_under(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every visible file, in a fixed order. Links are followed, except those that lead back up."""
    real = folder.resolve()
    for path in visible(folder) if real not in parents else ():
        if path.is_dir():
            yield from files_under(path, parents | {real})
        else:
            yield path


def is_image(path: Path) -> bool:
    return path.suffix[1:].lower() in IMAGE_EXTENSIONS
