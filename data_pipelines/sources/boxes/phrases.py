"""JSON rows of an image, a caption, and boxes with their phrases. We find the spans."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.sample import BadSample
from data_pipelines.sources.boxes.annotated import AnnotatedImage, stated_size
from data_pipelines.sources.faults import MALFORMED, malformed
from data_pipelines.sources.folders.image_names import ImageFolder
from data_pipelines.sources.folders.listing import image_folder, image_path
from data_pipelines.sources.record import Options, Record, Source
from data_pipelines.sources.splits import choose_rows, split_cell
from data_pipelines.sources.tables.cells import IMAGE_NAMES, by_plain_name, plain
from data_pipelines.sources.tables.columns import caption_columns
from data_pipelines.sources.tables.json_rows import Rows, first_rows, readable_rows


def is_layout(rows: Rows) -> bool:
    """A table of captions may have a `boxes` column of some other kind."""
    start = list(map(by_plain_name, first_rows(rows)))
    if boxes := [box for row in start for box in _listed(row.get("boxes"))]:
        return any(isinstance(box, dict) and {"phrase", "box"} & by_plain_name(box).keys() for box in boxes)
    return any(isinstance(row.get(key), list) for row in start for key in ("boxes", "absent"))


def read(path: Path, rows: Rows, options: Options) -> Source:
    def plain_rows() -> Iterator[dict[str, Any]]:
        return (by_plain_name(row) for _, row in readable_rows(rows))

    def split_and_image(row: dict[str, Any]) -> tuple[object, object]:
        return split_cell(path, row, options), _image(row, options)

    wanted = choose_rows(path, map(split_and_image, plain_rows()), options)
    start = islice((row for row in plain_rows() if wanted(*split_and_image(row))), 100)
    if not (names := [name for row in start if (name := _image(row, options))]):
        raise InputError(f"{path} names no `image` in its first rows. Name another key with --image-column.")
    folder = image_folder(path, names, options, usual=["images"])

    def records() -> Iterator[Record | BadSample]:
        for entry in rows():
            if isinstance(entry, BadSample):
                yield entry
                continue
            where = entry[0]
            row = by_plain_name(entry[1])
            try:
                if wanted(*split_and_image(row)):
                    yield from _entries(where, row, folder, options)
            except MALFORMED as error:
                yield BadSample(where, "unreadable row", malformed(error))

    return Source(records())


def _entries(where: str, row: Mapping[str, Any], folder: ImageFolder, options: Options) -> Iterator[Record | BadSample]:
    if not (name := _image(row, options)):
        yield BadSample(where, "no image")
        return
    keys = list(map(plain, options.caption_columns)) or caption_columns(row)
    path = image_path(folder, name)
    record = Record(
        folder.relative(path),
        path,
        tuple(text for key in keys for text in _texts(row.get(key))),
        absent=_texts(row.get("absent")),
        stated_size=stated_size(row.get("width"), row.get("height")),
        joins_captions=True,
    )
    if row.get("boxes") is None and not record.absent:
        yield replace(record, stated_size=None)
        return
    image = AnnotatedImage(where, record)
    phrases = []
    for number, entry in enumerate(_listed(row.get("boxes")), start=1):
        with image.reading(place := f"box {number}"):
            box = by_plain_name(entry)
            phrases.append((place, box["phrase"], box["box"]))
    image.add_phrases(phrases)
    yield from image.entries()


def _image(row: Mapping[str, Any], options: Options) -> str:
    keys = [plain(options.image_column)] if options.image_column else IMAGE_NAMES
    return next((row[key].strip() for key in keys if isinstance(row.get(key), str)), "")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _texts(value: Any) -> tuple[str, ...]:
    if not all(isinstance(text, str) for text in _listed(value)):
        raise TypeError(f"{value!r:.100} is not text")
    return tuple(text for text in _listed(value) if text.strip())
