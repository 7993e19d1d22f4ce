"""Finds the image that an annotation file of one image describes."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path

from data_pipelines.errors import UnusableSample
from data_pipelines.sources.folders.listing import IMAGES_NAME, MASKS_NAME, is_image


def stem_of(name: str) -> str:
    """Of a path from any system, with or without an image's extension."""
    path = Path(unicodedata.normalize("NFC", name.replace("\\", "/")))
    return path.stem if is_image(path) else path.name


class ImageIndex:
    """Images by their stems."""

    def __init__(self, images: Iterable[Path]) -> None:
        self._by_stem = defaultdict[str, list[Path]](list)
        for image in images:
            self._by_stem[stem_of(image.name)].append(image)

    def nearest(self, name: str, annotation: Path, stated_name: str) -> Path | None:
        """Of the images with the stem of `name`, the one that lies nearest to the annotation file."""

        def closeness(image: Path) -> tuple[int, ...]:
            folders = image.parent.parts, annotation.parent.parts
            return (
                image.parent == annotation.parent,
                _shared_start(*folders),
                _shared_start(*(parts[::-1] for parts in folders)),
                any(IMAGES_NAME.fullmatch(part) for part in image.parent.parts[-2:]),
                image.name in (name, stated_name.replace("\\", "/").rpartition("/")[2]),
            )

        found = self._by_stem.get(stem_of(name), [])
        images = [image for image in found if image.parent == annotation.parent or not _is_mask(image)]
        images.sort(key=closeness, reverse=True)
        if len(images) > 1 and closeness(images[0]) == closeness(images[1]):
            raise UnusableSample("two images of one name", f"{images[0]} and {images[1]}; choose with --images")
        return next(iter(images), None)

    def others(self, stems: set[str]) -> list[Path]:
        """The images with none of these stems."""
        found = (image for stem, images in self._by_stem.items() if stem not in stems for image in images)
        return [image for image in found if not _is_mask(image)]


def _shared_start(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _is_mask(image: Path) -> bool:
    return bool(MASKS_NAME.fullmatch(image.parent.name))
