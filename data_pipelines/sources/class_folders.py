"""One folder of images for each class."""

from collections.abc import Iterator
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.sample import BadSample
from data_pipelines.sources.record import Record, Source, files_under, is_image, visible

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


def read(root: Path) -> Source:
    folders = [path for path in visible(root) if path.is_dir()]
    if folders and all(folder.name.lower() in _SPLIT_NAMES for folder in folders):
        raise InputError(f"{root} holds splits, not classes. Name one of them, such as {folders[0]}.")

    def records() -> Iterator[Record | BadSample]:
        yield from (BadSample(str(path), "outside any class folder") for path in visible(root) if is_image(path))
        for label, folder in enumerate(folders):
            for path in files_under(folder):
                if is_image(path):
                    yield Record(path.relative_to(root).as_posix(), path, label=label)
                else:
                    yield BadSample(str(path), "not an image file")

    return Source(records(), [folder.name.replace("_", " ") for folder in folders])
