"""The flat folder of images in a data set of pre-labels, each under a name of its own."""

import shutil
import unicodedata
from collections.abc import Iterator
from itertools import count
from pathlib import Path, PurePosixPath

from data_pipelines.images.decoding import HEIF_EXTENSIONS, decode
from data_pipelines.prelabels.writer import PrelabelledImage

_COMMON_EXTENSIONS = {"bmp", "jpeg", "jpg", "png", "tif", "tiff", "webp"}  # Both ultralytics and supervision read them.
_PHOTO_EXTENSIONS = {"jfif", "jpeg", "jpg", *HEIF_EXTENSIONS}
_LONGEST_STEM_BYTES = 200


class ImageCopies:
    """Flat file names, as supervision needs. They differ even where a file system ignores case and accents' form."""

    def __init__(self) -> None:
        self._taken = {"classes"}  # Tools read labels/classes.txt as the class names.
        self._numbers: dict[str, Iterator[int]] = {}
        self._converted = self._renamed = 0

    def add(self, image: PrelabelledImage, folder: Path) -> str:
        """Returns the stem of the copy, which is upright: a reader that ignores EXIF would misplace its labels."""
        if (stem := self._new_stem(image.name)) != image.file.stem:
            self._renamed += 1
        extension = image.file.suffix[1:].lower()
        if extension in _COMMON_EXTENSIONS and image.frame.orientation not in range(2, 9):
            shutil.copyfile(image.file, folder / f"{stem}{image.file.suffix}")  # No link: ultralytics rewrites some.
            return stem
        self._converted += 1
        upright = decode(image.file.read_bytes())
        upright.info.clear()
        if extension in _PHOTO_EXTENSIONS:
            upright.save(folder / f"{stem}.jpg", quality=95, subsampling=0)
        else:
            upright.save(folder / f"{stem}.png")
        return stem

    def notes(self) -> Iterator[str]:
        if self._renamed:
            yield f"Images with a new name in images/, which is one flat folder: {self._renamed:,}."
        if self._converted:
            yield f"{self._converted:,} of the images were saved again, upright and as JPEG or PNG."

    def _new_stem(self, name: str) -> str:
        flat = "_".join(PurePosixPath(name).with_suffix("").parts).replace("\\", "_")
        base = flat.encode(errors="ignore")[-_LONGEST_STEM_BYTES:].decode(errors="ignore").lstrip(".") or "image"
        numbers = self._numbers.setdefault(base, count(1))
        stems = (base if number == 1 else f"{base}-{number}" for number in numbers)
        stem = next(stem for stem in stems if _folded(stem) not in self._taken)
        self._taken.add(_folded(stem))
        return stem


def _folded(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()
