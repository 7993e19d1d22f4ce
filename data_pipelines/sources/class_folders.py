"""One folder of images for each class."""

from collections.abc import Iterator
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.sample import BadSample
from data_pipelines.sources.folders import files_under, is_image, visible
from data_pipelines.sources.record import Options, Record, Source


def read(root: Path, _options: Options) -> Source:
    folders = [path for path in visible(root) if path.is_dir()]
    if not folders:
        raise InputError(f"{root} has no class folders, .txt captions, metadata table or shards.")

    def records() -> Iterator[Record | BadSample]:
        yield from (BadSample(str(path), "outside any class folder") for path in visible(root) if is_image(path))
        for label, folder in enumerate(folders):
            for path in files_under(folder):
                if is_image(path):
                    yield Record(path.relative_to(root).as_posix(), path, label=label)
                else:
                    yield BadSample(str(path), "not an image file")

    return Source(records(), [folder.name.replace("_", " ") for folder in folders])
