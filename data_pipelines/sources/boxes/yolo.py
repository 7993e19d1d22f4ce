"""YOLO's labels: a text file for each image, with a row of class, centre and size, in fractions, for each box."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from data_pipelines.errors import InputError, UnusableSample, explained
from data_pipelines.progress import console, one_line
from data_pipelines.sample import BadSample
from data_pipelines.sources.boxes.annotated import UNNAMED_MODEL, AnnotatedImage
from data_pipelines.sources.boxes.yolo_layout import YoloLayout, from_folder, from_list, from_settings, labels_folder
from data_pipelines.sources.boxes.yolo_points import are_landmarks, score_column
from data_pipelines.sources.folders.image_names import ImageFolder
from data_pipelines.sources.folders.listing import files_under, image_folder, image_path, is_image
from data_pipelines.sources.record import Options, Record, Source
from data_pipelines.sources.text_files import read_text

_ROW = re.compile(rb"(\xef\xbb\xbf|\xff\xfe)?\s*\d+(\.0*)?([ \t]+-?[\d.][\d.e-]*){4,}[ \t]*([\r\n]|$)")
_YOLO_SUFFIXES = (".txt", ".names", ".labels", ".data", ".cache", ".json", ".yaml", ".yml")
_NOT_LABELS = ("classes", "train", "val", "valid", "test", "readme")


def is_layout(folder: Path) -> bool:
    """By the first label file that is not empty, since captions also lie beside their images as .txt files."""
    for file in filter(None, map(_label_file, islice(filter(is_image, files_under(folder.absolute())), 1000))):
        with file.open("rb") as opened:
            if start := opened.read(1 << 16).replace(b"\0", b"").strip():
                return bool(_ROW.match(start))
    return False


def read(path: Path, options: Options) -> Source:
    if path.is_dir():
        layout = from_folder(path, options)
    else:
        layout = from_list(path, options) if path.suffix.lower() == ".txt" else from_settings(path, options)
    lists = {part: _listed_images(part, layout.root, options) for part in layout.parts if not part.is_dir()}

    others: dict[Path, None] = {}

    def images() -> Iterator[Path]:
        for part in layout.parts:
            for file in lists[part] if part in lists else files_under(part):
                if part in lists or is_image(file):
                    yield file
                elif file.suffix.lower() not in _YOLO_SUFFIXES:
                    others[file] = None

    if not layout.has_keypoints:
        rows = (row for image in islice(images(), 500) for row in _number_rows(_label_file(image), options))
        layout = layout._replace(has_keypoints=are_landmarks(path, islice(rows, 2000)))
    if not layout.has_keypoints:
        rows = (row for image in images() for row in _number_rows(_label_file(image), options) if row)
        if (column := score_column(path, list(islice(rows, 500)))) is not None:
            layout = layout._replace(score_column=column, model=layout.model or UNNAMED_MODEL)

    def records() -> Iterator[Record | BadSample]:
        used = set[Path | None]()
        for image in images():
            used.add(labels := _label_file(image))
            yield from _entries(image, labels, layout, options)
        if others:
            console.print(
                one_line(f"{path}: {len(others):,} of the files, such as {next(iter(others))}, are not images.")
            )
        if used == {None}:
            raise InputError(f"No image of {layout.parts[0]} has a .txt file, beside it or in a `labels` folder.")
        for folder in filter(Path.is_dir, map(labels_folder, layout.parts)):
            for file in files_under(folder):
                is_note = file.name.lower().partition(".")[0] in _NOT_LABELS
                if file.suffix.lower() == ".txt" and file not in used and not is_note:
                    yield BadSample(str(file), "no image")

    return Source(records(), layout.classes.names)


def _listed_images(listing: Path, root: Path, options: Options) -> list[Path]:
    names = list(filter(None, map(str.strip, read_text(listing, options.encoding).splitlines())))
    folders = [ImageFolder(base, listing) for base in (listing.parent, root)]
    if not any(folder.has(name) for name in names[:100] for folder in folders):
        # CVAT starts each line with a `data/` that is not in its export.
        bare = [name.removeprefix("data/") for name in names[:100]]
        if not any(folder.has(name) for name in bare for folder in folders):
            folders = [image_folder(listing, names[:100], options, usual=["images"])]
    images = []
    for name in names:
        tried = ((folder, written) for written in (name, name.removeprefix("data/")) for folder in folders)
        images.append(image_path(*next((pair for pair in tried if pair[0].has(pair[1])), (folders[0], name))))
    return images


def _number_rows(labels: Path | None, options: Options) -> Iterator[list[float]]:
    """Without the class. What cannot be read is reported with its image."""
    with suppress(InputError, OSError, ValueError):
        for line in read_text(labels, options.encoding).splitlines() if labels else ():
            yield [float(cell) for cell in line.split()[1:]]


def _label_file(image: Path) -> Path | None:
    folders = labels_folder(image.parent), image.parent
    files = (folder / (image.stem + suffix) for folder in folders for suffix in (".txt", ".TXT", ".Txt"))
    return next(filter(os.path.isfile, files), None)


def _entries(file: Path, labels: Path | None, layout: YoloLayout, options: Options) -> Iterator[Record | BadSample]:
    try:
        lines = read_text(labels, options.encoding).splitlines() if labels else []
    except (InputError, OSError) as error:
        yield BadSample(str(labels), "unreadable annotation", explained(error))
        return
    key = Path(os.path.relpath(file, layout.root)).as_posix()
    record = Record(key, file, labels=(), in_fractions=True, boxes_by_model=layout.model)
    if labels is None and os.path.isfile(file):
        record = replace(record, warning="an image with no label file is read as holding no objects, as YOLO does.")
    image = AnnotatedImage(str(labels), record, "centre and size")
    for number, line in enumerate(lines, start=1):
        if cells := line.removeprefix("\ufeff").split():
            with image.reading(f"line {number}"):
                label, *numbers = map(float, cells)
                score = None
                if layout.score_column is not None and len(numbers) % 2:
                    score = numbers.pop(layout.score_column)
                    if not 0 <= score <= 1:
                        raise UnusableSample("unreadable box", f"its confidence is {score:g}")
                image.add_of_class(_box(numbers, layout.has_keypoints), layout.classes.number(label), score=score)
                if options.masks and len(numbers) > 4 and not layout.has_keypoints:
                    image.add_mask(partial(list, [numbers]))
    yield from image.entries()


def _box(numbers: list[float], has_keypoints: bool) -> list[float]:
    """A polygon, or the four corners of a turned box, gives the box around it."""
    if len(numbers) == 4 or has_keypoints:
        return numbers[:4]
    if len(numbers) < 6 or len(numbers) % 2 or any(number != number for number in numbers):
        raise UnusableSample("unreadable box", f"{len(numbers)} values follow the class: neither a box nor a polygon")
    left, right, top, bottom = (edge(numbers[axis::2]) for axis in (0, 1) for edge in (min, max))
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
