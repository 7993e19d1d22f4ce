"""Pre-labels as a YOLO data set: data.yaml, images/, labels/, and the same rows with their scores in predictions/."""

import shutil
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path, PurePosixPath

import yaml

from data_pipelines.fields.box_frames import Frame
from data_pipelines.images.decoding import HEIF_EXTENSIONS, decode
from data_pipelines.outputs import FolderKind, writing_folder
from data_pipelines.prelabels.checksum import BLANK, fill_checksum, unedited_folder
from data_pipelines.prelabels.writer import Prelabel, PrelabelledImage, PrelabelWriter

_COMMON_EXTENSIONS = {"bmp", "jpeg", "jpg", "png", "tif", "tiff", "webp"}  # Both ultralytics and supervision read them.
_PHOTO_EXTENSIONS = {"jfif", "jpeg", "jpg", *HEIF_EXTENSIONS}
_LONGEST_STEM_BYTES = 200


class YoloWriter(PrelabelWriter):
    """Writes a folder that ultralytics trains on. It refuses a label with a sixth column, so the scores lie apart."""

    kind: FolderKind = unedited_folder("an unedited folder of pre-labels", "data.yaml")
    _converted_images = _renamed_images = 0

    def notes(self) -> Iterator[str]:
        yield "labels/ has the boxes, and predictions/ the same rows with their scores."
        if self._renamed_images:
            yield f"Images with a new name in images/, which is one flat folder: {self._renamed_images:,}."
        if self._converted_images:
            yield f"{self._converted_images:,} of the images were saved again, upright and as JPEG or PNG."

    def _write(self, images: Iterable[PrelabelledImage], classes: Sequence[str], model: str) -> None:
        stems = _UniqueStems()
        with writing_folder(self.out.resolve(), self.kind) as folder:
            for name in ("images", "labels", "predictions"):
                (folder / name).mkdir(parents=True)
            for image in images:
                if (stem := stems.new(image.name)) != image.file.stem:
                    self._renamed_images += 1
                self._copy(image, folder / "images", stem)
                rows = [(_row(box, image.frame), box.score) for box in image.boxes]
                (folder / "labels" / f"{stem}.txt").write_text("".join(f"{row}\n" for row, _ in rows))
                (folder / "predictions" / f"{stem}.txt").write_text("".join(f"{row} {p:.6f}\n" for row, p in rows))
            settings = {"model_labelled": model, "train": "images", "val": "images", "names": dict(enumerate(classes))}
            (folder / "data.yaml").write_text(
                f"# Model-labelled. {BLANK}\n# Before you train, give `val` images of its own.\n"
                + yaml.safe_dump(settings, sort_keys=False),
                encoding="ascii",
            )
            fill_checksum(folder / "data.yaml", folder)

    def _copy(self, image: PrelabelledImage, folder: Path, stem: str) -> None:
        """A row states no image size, so a reader that ignores EXIF would misplace it on a rotated file, unawares."""
        extension = image.file.suffix[1:].lower()
        if extension in _COMMON_EXTENSIONS and image.frame.orientation not in range(2, 9):
            shutil.copyfile(image.file, folder / f"{stem}{image.file.suffix}")  # No link: ultralytics rewrites some.
            return
        self._converted_images += 1
        upright = decode(image.file.read_bytes())
        upright.info.clear()
        if extension in _PHOTO_EXTENSIONS:
            upright.save(folder / f"{stem}.jpg", quality=95, subsampling=0)
        else:
            upright.save(folder / f"{stem}.png")


class _UniqueStems:
    """Flat file names, as supervision needs. They differ even where a file system ignores case and accents' form."""

    def __init__(self) -> None:
        self._taken = {"classes"}  # Tools read labels/classes.txt as the class names.
        self._numbers: dict[str, Iterator[int]] = {}

    def new(self, name: str) -> str:
        flat = "_".join(PurePosixPath(name).with_suffix("").parts).replace("\\", "_")
        base = flat.encode(errors="ignore")[-_LONGEST_STEM_BYTES:].decode(errors="ignore").lstrip(".") or "image"
        numbers = self._numbers.setdefault(base, count(1))
        stems = (base if number == 1 else f"{base}-{number}" for number in numbers)
        stem = next(stem for stem in stems if _folded(stem) not in self._taken)
        self._taken.add(_folded(stem))
        return stem


def _folded(stem: str) -> str:
    return unicodedata.normalize("NFC", stem).casefold()


def _row(box: Prelabel, frame: Frame) -> str:
    left, top, right, bottom = box.xyxy
    centre = (left + right) / 2 / frame.width, (top + bottom) / 2 / frame.height
    size = (right - left) / frame.width, (bottom - top) / frame.height
    return " ".join([str(box.label), *(f"{fraction:.8f}" for fraction in (*centre, *size))])
