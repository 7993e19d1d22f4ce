"""The split files of Karpathy and Fei-Fei (2015): `images`, each with its `sentences` and its `split`."""

from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.sources.folders import image_folder, image_path
from data_pipelines.sources.record import Options, Record, Source, choose_split, split_name


def read(path: Path, content: Any, options: Options) -> Source:
    splits: dict[str, list[tuple[str, str, tuple[str, ...]]]] = {}
    try:
        for image in content["images"]:
            captions = tuple(str(sentence["raw"]) for sentence in image["sentences"])
            split = split_name(image["split"])
            splits.setdefault(split, []).append((str(image.get("filepath", "")), str(image["filename"]), captions))
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not a Karpathy split file: it lacks {error}.") from error
    images = splits[choose_split(path, splits, options)]
    names = [name for within, file, _ in images[:100] for name in (str(Path(within, file)), file)]
    folder = image_folder(path, names, options)
    return Source(
        Record(file, image_path(folder / within if (folder / within).is_dir() else folder, file), captions)
        for within, file, captions in images
    )
