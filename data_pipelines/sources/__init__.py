"""One reader for each layout that users have, and the rules that tell the layouts apart."""

from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.sources import class_folders, coco
from data_pipelines.sources.record import Source, visible

FORMATS = ("class-folders", "coco")


def open_source(name: str, images: Path | None = None, format: str | None = None) -> Source:
    path = Path(name).expanduser()
    if not path.exists():
        raise InputError(f"{name}: no such file or folder.")
    if format not in (None, *FORMATS):
        raise InputError(f"Unknown format {format!r}. Choose from: {', '.join(FORMATS)}.")
    if path.is_dir() and format != "class-folders":
        path = next((file for file in visible(path) if file.name.lower() == "captions.json"), path)
    if path.is_dir():
        return class_folders.read(path)
    return coco.read(path, images)
