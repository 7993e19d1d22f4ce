"""COCO's caption files: `images` with file names, and `annotations` that point at them."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.sample import BadSample
from data_pipelines.sources.coco_index import CocoIndex
from data_pipelines.sources.faults import MALFORMED, as_text, malformed
from data_pipelines.sources.folders import image_folder, image_path
from data_pipelines.sources.record import Options, Record, Source


def read(path: Path, content: Any, options: Options) -> Source:
    index = CocoIndex(path, content)
    captions = {key: tuple(_caption(path, *entry) for entry in own) for key, own in index.annotations.items()}
    folder = image_folder(path, [image.name for image in islice(index.images.values(), 100)], options)

    def records() -> Iterator[Record | BadSample]:
        for image_id, image in index.images.items():
            yield Record(image.name, image_path(folder, image.name), captions.get(image_id, ()))
        yield from index.unlisted("captions")

    return Source(records())


def _caption(path: Path, place: str, annotation: dict[str, Any]) -> str:
    try:
        return as_text(annotation["caption"] or "")
    except MALFORMED as error:
        raise InputError(f"{path} is not a COCO captions file, at {place}: {malformed(error)}.") from error
