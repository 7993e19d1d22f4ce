"""COCO's and LVIS's detection files: each annotation has a `category_id`, and a `bbox` of [x, y, width, height]."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError, UnusableSample
from data_pipelines.progress import console
from data_pipelines.sample import BadSample
from data_pipelines.sources.boxes.annotated import UNNAMED_MODEL, AnnotatedImage, score_of
from data_pipelines.sources.boxes.coco_index import CocoIndex, ListedImage, first_entries, is_crowd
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
    index = CocoIndex(path, content)
    try:
        categories = _categories(content)
        classes = ClassNames((category["id"], category["name"]) for category in categories)
    except MALFORMED as error:
        raise InputError(f"Cannot read the `categories` of {path}: {malformed(error)}.") from error
    images = index.of_split(options)
    names = [image.name for image in islice(images.values(), 100)]
    is_federated = any(image.negative_ids is not None for image in index.images.values())
    # LVIS's names start with COCO's folders, which may lie beside the file's own.
    folder = image_folder(path, names, options, usual=["images", ".", "coco"] if is_federated else ["images"])

    if captions := index.key_counts["caption"]:
        console.print(f"Warning: {path} is read as boxes with classes. Its {captions:,} `caption` values are not read.")

    model = _model_name(content) if index.key_counts["score"] else None
    frequencies = {
        classes.number(category["id"]): category["frequency"]
        for category in categories
        if category.get("frequency") in ("r", "c", "f")
    }

    def records() -> Iterator[Record | BadSample]:
        for image_id, listed in images.items():
            where = f"{path}: {listed.name}"
            record = Record(*folder.find(listed.name), labels=(), stated_size=listed.size, boxes_by_model=model)
            try:
                record = _federated(record, listed, classes) if is_federated else record
            except (UnusableSample, *MALFORMED) as error:
                yield BadSample(where, "unreadable annotation", f"in its lists of category ids: {malformed(error)}")
                continue
            image = AnnotatedImage(where, record, "corner and size")
            for place, entry in index.annotations(image_id):
                with image.reading(place):
                    label = classes.number(entry["category_id"])
                    notes = {"area": _area(entry), "frequency": frequencies.get(label)}
                    image.add_of_class(
                        entry["bbox"], label, is_crowd(entry), **notes, score=score_of(entry.get("score"))
                    )
                    if options.masks:
                        image.add_mask(partial(entry.get, "segmentation"))
            yield from image.entries()
        yield from index.unlisted()

    return Source(records(), classes.names)


def _federated(record: Record, image: ListedImage, classes: ClassNames) -> Record:
    """LVIS checks each image for a few classes only."""
    return replace(
        record,
        negative_labels=tuple(map(classes.number, image.negative_ids or ())),
        not_exhaustive_labels=tuple(map(classes.number, image.not_exhaustive_ids)),
    )


def _model_name(content: Any) -> str:
    name = info.get("model") if isinstance(info := content.get("info"), dict) else None
    return name if name and isinstance(name, str) else UNNAMED_MODEL


def _area(annotation: dict[str, Any]) -> float | None:
    """Some converters write 0 or nothing."""
    with suppress(*MALFORMED):
        if 0 < (area := float(annotation["area"])) < math.inf:
            return area
    return None


def _categories(content: Any) -> list[Any]:
    """Roboflow lists the classes' parent first, with no box. As a class, "pets" would be absent from a cat photo."""
    categories = list(content["categories"])
    if len(categories) > 1 and all(other.get("supercategory") == categories[0]["name"] for other in categories[1:]):
        parent = id_text(categories[0]["id"])
        unused = all(id_text(entry.get("category_id")) != parent for entry in content["annotations"])
        if unused and categories[0].get("supercategory") == "none":
            return categories[1:]
    return categories
