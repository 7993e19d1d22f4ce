"""COCO's caption files: `images` with file names, and `annotations` that point at them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.sample import BadSample
from data_pipelines.sources.record import Record, Source


def read(path: Path, images: Path | None) -> Source:
    try:
        content = json.loads(path.read_bytes())
        names = {image["id"]: str(image["file_name"]) for image in content["images"]}
        captions = defaultdict(list)
        for annotation in content["annotations"]:
            captions[annotation["image_id"]].append(str(annotation["caption"] or ""))
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not a COCO captions file: it lacks {error}.") from error
    folder = images or _image_folder(path, list(names.values())[:100])

    def records() -> Iterator[Record | BadSample]:
        for image_id, name in names.items():
            yield Record(name, folder / name, tuple(captions.pop(image_id, ())))
        for image_id in captions:
            yield BadSample(f"{path}: image_id {image_id}", "captions of an unlisted image")

    return Source(records())


def _image_folder(path: Path, names: list[str]) -> Path:
    split = path.stem.rpartition("_")[2]  # COCO keeps annotations/captions_val2017.json beside val2017/.
    here = path.absolute().parent
    for folder in (here / "images", here, here / split, here.parent / split, here.parent / "images" / split):
        if any((folder / name).exists() for name in names):
            return folder
    raise InputError(f"Cannot find the images that {path} lists. Name their folder with --images.")
