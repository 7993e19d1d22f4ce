"""Pre-labels as label maps: images/, a PNG of class numbers for each in masks/, and classes.txt."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor

from data_pipelines.errors import InputError
from data_pipelines.fields.masks.run_lengths import decode
from data_pipelines.outputs import FolderKind, writing_folder
from data_pipelines.prelabels.checksum import BLANK, fill_checksum, unedited_folder
from data_pipelines.prelabels.image_copies import ImageCopies
from data_pipelines.prelabels.writer import PrelabelledImage, PrelabelWriter

MAX_LABEL_MAP_CLASSES = 254  # With the background, that leaves 255, which most readers take as void.
_GOLDEN_ANGLE = 137.5
_BACKGROUND, _MARKED_FILE = "background", "model-labelled.json"


class LabelMapWriter(PrelabelWriter):
    """Writes palette PNGs, as Pascal VOC has. A pixel's value is the line of its class in classes.txt, from 0."""

    kind: FolderKind = unedited_folder("an unedited folder of label maps", _MARKED_FILE)
    has_background = True
    """False where the masks label every pixel, so that the classes keep their own numbers."""

    def __init__(self, out: Path, inputs: Sequence[str], files: Sequence[str]) -> None:
        super().__init__(out, inputs, files)
        self._copies = ImageCopies()
        self._covered_masks = 0

    def notes(self) -> Iterator[str]:
        yield "masks/ has a label map for each image. A pixel's value is its class's line in classes.txt, from 0."
        if self.has_background:
            yield "A label map does not tell the objects of a class apart. --format coco does."
        if self._covered_masks:
            yield f"Masks that lose pixels to another class with a higher score: {self._covered_masks:,}."
        yield from self._copies.notes()

    def _check_classes(self, classes: Sequence[str]) -> None:
        super()._check_classes(classes)
        if len(classes) > MAX_LABEL_MAP_CLASSES:
            raise InputError(
                f"A label map holds {MAX_LABEL_MAP_CLASSES} classes, not {len(classes):,}. Use --format coco."
            )

    def _write(self, images: Iterable[PrelabelledImage], classes: Sequence[str], model: str) -> None:
        names = list(classes)
        colours = [ImageColor.getrgb(f"hsl({(50 + n * _GOLDEN_ANGLE) % 360},100%,60%)") for n in range(len(classes))]
        if self.has_background:
            names.insert(0, "no class" if _BACKGROUND in classes else _BACKGROUND)
            colours.insert(0, (0, 0, 0))
        palette = bytes(channel for colour in colours for channel in colour).ljust(768, b"\0")  # Keeps it at 8 bits.
        with writing_folder(self.out.resolve(), self.kind) as folder:
            for name in ("images", "masks"):
                (folder / name).mkdir(parents=True)
            for image in images:
                picture = Image.fromarray(self._label_map(image))
                picture.putpalette(palette)
                picture.save(folder / "masks" / f"{self._copies.add(image, folder / 'images')}.png")
            (folder / "classes.txt").write_text("".join(f"{name}\n" for name in names), encoding="utf-8")
            (folder / _MARKED_FILE).write_text(json.dumps({"checksum": BLANK, "model_labelled": model}) + "\n")
            fill_checksum(folder / _MARKED_FILE, folder)

    def _label_map(self, image: PrelabelledImage) -> np.ndarray:
        """(H, W) uint8. Where masks overlap, the higher score wins."""
        labels = np.zeros((image.frame.height, image.frame.width), np.uint8, order="F")
        is_taken = np.zeros_like(labels, bool)
        for box in sorted(image.boxes, key=lambda box: -box.score):
            assert box.mask
            pixels, value = decode(box.mask), box.label + int(self.has_background)
            self._covered_masks += bool((pixels & is_taken & (labels != value)).any())
            np.copyto(labels, value, "unsafe", where=pixels & ~is_taken)
            is_taken |= pixels
        return labels
