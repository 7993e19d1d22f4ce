"""COCO's detection files: each annotation has a `category_id`, and a `bbox` of [x, y, width, height]."""

import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.progress import console
from data_pipelines.sample import BadSample
from data_pipelines.sources.boxes.annotated import AnnotatedImage
from data_pipelines.sources.boxes.coco_index import CocoIndex, first_entries, is_crowd
from data_pipelines.sources.class_names import ClassNames
from data_pipelines.sources.faults import MALFORMED, id_text, malformed
from data_pipelines.sources.folders.listing import image_folder
from data_pipelines.sources.record import Options, Record, Source


def is_layout(content: Any) -> bool:
    if annotations := first_entries(content, "annotations"):
        captioned = all("caption" in entry for entry in annotations)
        return not captioned and any("bbox" in entry or "category_id" in entry for entry in annotations)
    return bool(first_entries(content, "categories"))


def read(path: Path, content: Any, options: Options) -> Source:
    if any("neg_category_ids" in image for image in first_entries(content, "images")):
        raise InputError(
            f"{path} is in LVIS's format, where a class with no box may still be there. vlp cannot use it."
        )
    index = CocoIndex(path, content)
    try:
        classes = ClassNames((category["id"], category["name"]) for category in _categories(content))
    except MALFORMED as error:
        raise InputError(f"Cannot read the `categories` of {path}: {malformed(error)}.") from error
    images = index.of_split(options)
    names = [image.name for image in islice(images.values(), 100)]
    folder = image_folder(path, names, options, usual=["images"])

    if captions := index.key_counts["caption"]:
        console.print(f"Warning: {path} is read as boxes with classes. Its {captions:,} `caption` values are not read.")

    def records() -> Iterator[Record | BadSample]:
        for image_id, (name, size, *_) in images.items():
            record = Record(*folder.find(name), labels=(), stated_size=size)
            image = AnnotatedImage(f"{path}: {name}", record, "corner and size")
            for place, entry in index.annotations(image_id):
                with image.reading(place):
                    label = classes.number(entry["category_id"])
                    image.add_of_class(entry["bbox"], label, is_crowd(entry), area=_area(entry))
            yield from image.entries()
        yield from index.unlisted()

    return Source(records(), classes.names)


def _area(annotation: dict[str, Any]) -> float | None:
    """Some converters write 0 or nothing."""
    area = annotation.get("area")
    return float(area) if isinstance(area, int | float) and 0 < area < math.inf else None


def _categories(content: Any) -> list[Any]:
    """Roboflow lists the classes' parent first, with no box. As a class, "pets" would be absent from a cat photo."""
    categories = list(content["categories"])
    if len(categories) > 1 and all(other.get("supercategory") == categories[0]["name"] for other in categories[1:]):
        parent = id_text(categories[0]["id"])
        unused = all(id_text(entry.get("category_id")) != parent for entry in content["annotations"])
        if unused and categories[0].get("supercategory") == "none":
            return categories[1:]
    return categories
