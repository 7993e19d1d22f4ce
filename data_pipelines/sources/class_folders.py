"""One folder of images for each class."""

from collections.abc import Iterator
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.sample import BadSample
from data_pipelines.sources.folders import files_under, is_image, subfolders, visible
from data_pipelines.sources.record import Options, Record, Source


def read(root: Path, options: Options) -> Source:
    folders = list(subfolders(root))
    if not folders and not options.bare_images:
        raise InputError(
            f"{root} has no class folders, .txt captions, metadata table or shards. "
            "Images alone serve only self-supervision; to pack or inspect them, add --bare-images."
        )

    def records() -> Iterator[Record | BadSample]:
        for path in filter(is_image, visible(root)):
            yield Record(path.name, path) if options.bare_images else BadSample(str(path), "outside any class folder")
        for label, folder in enumerate(folders):
            for path in files_under(folder):
                if is_image(path):
                    yield Record(path.relative_to(root).as_posix(), path, label=label)
                else:
                    yield BadSample(str(path), "not an image file")

    return Source(records(), [folder.name.replace("_", " ") for folder in folders])
