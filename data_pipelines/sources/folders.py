"""Finding image files on disk."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.images import IMAGE_EXTENSIONS
from data_pipelines.sources.record import Options
from data_pipelines.storage.urls import is_remote


def image_path(folder: Path, name: str) -> Path:
    """Tables made on Windows have backslashes."""
    return folder / (name if "\\" not in name or os.path.exists(folder / name) else name.replace("\\", "/"))


def image_folder(listing: Path, names: Sequence[str], options: Options) -> Path:
    """The folder that holds the images of which a listing gives these first names."""
    if any(is_remote(name) for name in names):
        raise InputError(f"{listing} lists URLs, not files. Download them first, for example with img2dataset.")
    split = listing.stem.rpartition("_")[2]  # COCO keeps annotations/captions_val2017.json beside val2017/.
    here = listing.absolute().parent
    nearby = [here / "images", here, here / split, here.parent / split, here.parent / "images" / split]
    for folder in [options.images] if options.images else [*nearby, *islice(filter(Path.is_dir, visible(here)), 100)]:
        if not names or any(os.path.isfile(image_path(folder, name)) for name in names):
            return folder
    where = f" in {options.images}" if options.images else ""
    raise InputError(
        f"Cannot find the images that {listing} lists, such as {names[0][:200]!r}{where}. "
        "Name their folder with --images."
    )


def visible(folder: Path) -> Iterator[Path]:
    """A folder's entries by name, without what file browsers and archivers leave there."""
    clutter = ("__macosx", "thumbs.db", "desktop.ini")
    return (folder / name for name in sorted(os.listdir(folder)) if name[0] != "." and name.lower() not in clutter)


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
