"""Finding image files on disk."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.files import PACK_LOCK_NAME
from data_pipelines.images import IMAGE_EXTENSIONS
from data_pipelines.progress import console
from data_pipelines.sources.record import SPLIT_NAMES, Options, choose_split
from data_pipelines.storage.urls import is_remote


def image_path(folder: Path, name: str) -> Path:
    """Tables made on Windows have backslashes."""
    return folder / (name if "\\" not in name or os.path.exists(folder / name) else name.replace("\\", "/"))


def image_folder(
    listing: Path, names: Sequence[str], options: Options, usual: Sequence[str] = (), origin: str = ""
) -> Path:
    """The folder that holds the images of which a listing gives these first names.

    `usual` are the format's own folders, tried below --images or else near the listing, as are those that a word of
    the listing's name suggests. `origin` settles a tie.
    """
    if any(is_remote(name) for name in names):
        raise InputError(f"{listing} lists URLs, not files. Download them first, for example with img2dataset.")
    here, words = listing.absolute().parent, re.split(r"[_\W]", listing.stem.lower())
    # COCO keeps annotations/captions_val2017.json beside val2017/.
    nearby = [here, *islice(subfolders(here), 100), here.parent / words[-1], here.parent / "images" / words[-1]]
    if options.images or not names or all(map(os.path.isabs, names)):
        nearby = [options.images or here]
    roots = [options.images] if options.images else [here, here.parent]
    found = _count_images(nearby, names)
    if names and (origin or not any(found.values())):
        named = [within + word for word in words for within in ("", "images/") if word]
        folders = (root / folder for root in roots for folder in (*usual, *named))
        found |= _count_images(list(filter(os.path.isdir, folders)), names)
    best = [folder for folder, count in found.items() if count == max(found.values())]
    if any(found.values()) or not names:
        likely = (
            [folder for folder in best if origin and origin in folder.parts[-2:]],
            [folder for folder in best if folder.name.lower() in words],
            [folder for folder in best if folder == here.resolve()],
        )
        best = next(filter(None, likely), best)
        if len(best) > 1:
            raise InputError(
                f"Both {best[0]} and {best[1]} hold the images that {listing} lists. Choose with --images."
            )
        if best[0] != nearby[0].resolve():
            console.print(f"Reading images from {best[0]}.")
        return best[0]
    where = f" in {options.images}" if options.images else ""
    raise InputError(
        f"Cannot find the images that {listing} lists, such as {names[0][:200]!r}{where}. "
        "Name their folder with --images."
    )


def _count_images(folders: Sequence[Path], names: Sequence[str]) -> dict[Path, int]:
    return {path.resolve(): sum(os.path.isfile(image_path(path, name)) for name in names) for path in folders}


def visible(folder: Path) -> Iterator[Path]:
    """A folder's entries by name, without what file browsers and archivers leave there."""
    clutter = ("__macosx", "thumbs.db", "desktop.ini")
    return (folder / name for name in sorted(os.listdir(folder)) if name[0] != "." and name.lower() not in clutter)


def by_lower_name(folder: Path) -> dict[str, Path]:
    return {path.name.lower(): path for path in visible(folder)}


def subfolders(folder: Path) -> Iterator[Path]:
    """Without those that `pack` writes, which may lie inside the folder that it reads."""
    return (path for path in visible(folder) if path.is_dir() and not (path / PACK_LOCK_NAME).exists())


def split_folder(folder: Path, options: Options) -> Path | None:
    """The split to read, if the folder holds splits. A lone `train` among other folders is a class."""
    inner = [path.name for path in visible(folder) if path.is_dir()]
    splits = [name for name in inner if name.lower() in SPLIT_NAMES]
    if not splits or len(splits) < min(2, len(inner)) or any(map(is_image, visible(folder))):
        return None
    return folder / choose_split(folder, inner, options)


def files_under(folder: Path, parents: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every visible file, in a fixed order. Links are followed, except those that lead back up."""
    real = folder.resolve()
    for path in visible(folder) if real not in parents and not (parents and (folder / PACK_LOCK_NAME).exists()) else ():
        if path.is_dir():
            yield from files_under(path, parents | {real})
        else:
            yield path


def is_image(path: Path) -> bool:
    return path.suffix[1:].lower() in IMAGE_EXTENSIONS
