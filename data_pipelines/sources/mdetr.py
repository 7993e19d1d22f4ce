"""MDETR's files: COCO's layout, in which each entry of `images` is one caption and each box has spans in it."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_pipelines.sample import BadSample
from data_pipelines.sources.annotated import Annotated
from data_pipelines.sources.coco_index import CocoIndex, ListedImage, first_entries, is_crowd
from data_pipelines.sources.folders import image_folder, image_path
from data_pipelines.sources.record import Options, Record, Source

_USUAL_FOLDERS = ("images", "train2014", "coco/train2014", "gqa/images", "flickr30k-images")


def is_layout(content: Any) -> bool:
    annotations = first_entries(content, "annotations")
    with_spans = any("tokens_positive" in entry or "tokens" in entry for entry in annotations)
    return any("caption" in entry for entry in first_entries(content, "images")) and (with_spans or not annotations)


def read(path: Path, content: Any, options: Options) -> Source:
    index = CocoIndex(path, content)
    folders = _folders(path, index, options)
    # Two origins may use one file name, so a key holds what tells their folders apart.
    shared = os.path.commonpath(list(folders.values())) if folders else ""

    def records() -> Iterator[Record | BadSample]:
        prefixes = {origin: folder.relative_to(shared) for origin, folder in folders.items()}
        for image_id, listed in index.images.items():
            where, origin, caption = f"{path}: image id {image_id}", _origin(listed), listed.entry.get("caption")
            if not isinstance(caption, str):
                yield BadSample(where, "no captions")
                continue
            key, file = (prefixes[origin] / listed.name).as_posix(), image_path(folders[origin], listed.name)
            image = Annotated(where, Record(key, file, (caption,), stated_size=listed.size), "corner and size")
            for place, entry in index.annotations.get(image_id, ()):
                with image.reading(place):
                    ranges = entry["tokens" if "tokens" in entry else "tokens_positive"]
                    image.add_with_words(entry["bbox"], ranges, is_crowd(entry))
            yield from image.entries()
        yield from index.unlisted()

    return Source(records())


def _origin(image: ListedImage) -> str:
    return str(image.entry.get("data_source") or image.entry.get("dataset_name") or "")


def _folders(path: Path, index: CocoIndex, options: Options) -> dict[str, Path]:
    """One file may draw on the images of COCO, Visual Genome and Flickr30k."""
    names = defaultdict[str, list[str]](list)
    for image in index.images.values():
        names[_origin(image)].append(image.name)
    folders = {}
    for origin, own in names.items():
        named = [origin, f"{origin}/images", f"{origin}/train2014"] if origin else []
        folders[origin] = image_folder(path, own[:100], options, [*named, *_USUAL_FOLDERS], origin)
    return folders
