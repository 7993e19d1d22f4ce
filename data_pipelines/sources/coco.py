"""COCO's caption files: `images` with file names, and `annotations` that point at them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.sample import BadSample
from data_pipelines.sources.folders import image_folder, image_path
from data_pipelines.sources.record import Options, Record, Source


def read(path: Path, content: Any, options: Options) -> Source:
    try:
        names = [(str(image["id"]), str(image["file_name"])) for image in content["images"]]
        captions = defaultdict(list)
        for annotation in content["annotations"]:
            captions[str(annotation["image_id"])].append(str(annotation["caption"] or ""))
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not a COCO captions file: it lacks {error}.") from error
    if len(dict(names)) < len(set(names)):
        raise InputError(f"{path} gives one id to several images, so their captions cannot be told apart.")
    folder = image_folder(path, [name for _, name in names[:100]], options)

    def records() -> Iterator[Record | BadSample]:
        for image_id, name in names:
            yield Record(name, image_path(folder, name), tuple(captions.pop(image_id, ())))
        for image_id in captions:
            yield BadSample(f"{path}: image_id {image_id}", "captions of an unlisted image")

    return Source(records())
