"""What the writers of pre-labels share: their base class, and the names of the images."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from data_pipelines.errors import InputError
from data_pipelines.fields.box_frames import Frame
from data_pipelines.fields.boxes import clipped
from data_pipelines.files import user_path
from data_pipelines.outputs import FileKind, FolderKind, check_not_input, check_replaceable, local_path
from data_pipelines.sample import Mask


class Prelabel(NamedTuple):
    """A box that a model found."""

    label: int
    """The index of its class."""
    score: float
    xyxy: Sequence[float]
    """In pixels of the upright image."""
    mask: Mask | None = None


class PrelabelledImage(NamedTuple):
    """An image file with its boxes, of which there may be none."""

    file: Path
    name: str
    """Its path below the folder that holds all the images."""
    frame: Frame
    boxes: list[Prelabel]


class PrelabelWriter(ABC):
    """Writes one format. It checks its destination when it is made, before any model runs."""

    kind: FileKind | FolderKind

    def __init__(self, out: Path, inputs: Sequence[str], files: Sequence[str]) -> None:
        """`inputs` are the folders and files that the user named, and `files` the images that they hold."""
        self.out = local_path(out)
        self._files = list(map(_absolute, files))
        folders = (path if path.is_dir() else path.parent for path in map(_absolute, inputs))
        self.root = Path(os.path.commonpath([folder for folder in folders if folder.is_dir()] or [Path.cwd()]))
        """The deepest folder that holds all the inputs."""
        self.images = self.boxes = self.masks = self.empty_images = self.repeated_files = self.second_classes = 0
        if isinstance(self.kind, FileKind) and self.out.suffix.lower() != ".json":
            raise InputError(f"This format is one JSON file. Name it, as in --out {self.out / 'boxes.json'}.")
        check_not_input(self.out, inputs)
        if isinstance(self.kind, FileKind) or not self.out.is_dir() or any(self.out.iterdir()):
            check_unedited(self.out, self.kind)

    def write(self, predictions: Iterable[tuple[int, Sequence[Prelabel]]], classes: Sequence[str], model: str) -> None:
        """Takes each readable file's number and boxes, one image at a time. With no image, it writes nothing."""
        self._check_classes(classes)
        images = self._images(predictions)
        if first := next(images, None):
            self._write(chain([first], images), classes, model)

    @abstractmethod
    def notes(self) -> Iterator[str]:
        """What a user must know to open what was written."""

    @abstractmethod
    def _write(self, images: Iterable[PrelabelledImage], classes: Sequence[str], model: str) -> None: ...

    def _check_classes(self, classes: Sequence[str]) -> None:
        for name in classes:
            if any(character < " " or "\ud800" <= character <= "\udfff" for character in name):
                raise InputError(f"The class name {name[:200]!r} has a control character or a broken one. Remove it.")

    def _images(self, predictions: Iterable[tuple[int, Sequence[Prelabel]]]) -> Iterator[PrelabelledImage]:
        written = set[str]()
        for number, boxes in predictions:
            file = self._files[number]
            if (real := os.path.realpath(file)) in written:  # supervision refuses a file that lists an image twice.
                self.repeated_files += 1
                continue
            written.add(real)
            frame = Frame.of(file.read_bytes())
            distinct = _one_class_a_box(boxes)
            self.second_classes += len(boxes) - len(distinct)
            inside = [box._replace(xyxy=clipped(box.xyxy, frame.width, frame.height)) for box in distinct]
            self.images += 1
            self.boxes += len(inside)
            self.masks += sum(box.mask is not None for box in inside)
            if not inside:
                self.empty_images += 1
            yield PrelabelledImage(file, file.relative_to(self.root).as_posix(), frame, inside)


def check_unedited(path: Path, kind: FileKind | FolderKind) -> None:
    check_replaceable(path, kind, "It may hold your own annotations or corrections. Choose another --out.")


def _one_class_a_box(boxes: Sequence[Prelabel]) -> list[Prelabel]:
    """In an annotation tool, a box hides any other with the same corners and mask. The best class stays."""
    best_labels: dict[tuple[object, ...], int] = {}
    for box in sorted(boxes, key=lambda box: -box.score):
        best_labels.setdefault((*box.xyxy, box.mask), box.label)
    return [box for box in boxes if box.label == best_labels[(*box.xyxy, box.mask)]]


def _absolute(name: str) -> Path:
    """Links keep their own names, except before a `..`, which leads to the parent of their target."""
    parts = user_path(name).absolute().parts
    resolved = max((index for index, part in enumerate(parts) if part == ".."), default=0) + 1
    return Path(*parts[:resolved]).resolve().joinpath(*parts[resolved:])
