"""One reader for each layout that users have, and the rules that tell the layouts apart."""

import codecs
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.files import user_path
from data_pipelines.sources import (
    caption_files,
    class_folders,
    coco,
    coco_instances,
    columns,
    delimited,
    flickr_entities,
    flickr_tokens,
    hosted,
    json_rows,
    karpathy,
    mdetr,
    nlvr2,
    odvg,
    parquet,
    phrases,
    refcoco,
    vqa,
    yolo,
    yolo_layout,
)
from data_pipelines.sources.faults import reading_source
from data_pipelines.sources.folders import is_image, split_folder, visible
from data_pipelines.sources.record import Options, Source, refuse_split
from data_pipelines.sources.text_files import read_json

_FOLDER_READERS = {
    "class-folders": class_folders.read,
    "caption-files": caption_files.read,
    "flickr-entities": flickr_entities.read,
}
_FILE_READERS = {
    "csv": delimited.read,
    "tsv": delimited.read,
    "parquet": parquet.read,
    "flickr": flickr_tokens.read,
    "refcoco": refcoco.read,
    "yolo": yolo.read,
}
_ROW_READERS: dict[str, Callable[[Path, json_rows.Rows, Options], Source]] = {
    "jsonl": partial(columns.read_rows, ragged=True),
    "nlvr2": nlvr2.read,
    "odvg": odvg.read,
    "phrases": phrases.read,
}
_JSON_READERS = {"coco": coco.read, "karpathy": karpathy.read, "mdetr": mdetr.read, "vqa": vqa.read}
FORMATS = (*_FOLDER_READERS, *_FILE_READERS, *_ROW_READERS, *_JSON_READERS, "datasets")

_LISTING_STEMS = ("metadata", "captions")
_LISTING_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".txt")
_BOX_LISTINGS = ("instances.json", "_annotations.coco.json")


def open_source(name: str, options: Options) -> Source:
    _check(options)
    path = user_path(name)
    if name.startswith(hosted.DATASETS_PREFIX) or options.format == "datasets" or hosted.is_saved(path):
        return hosted.read(str(user_path(name.removeprefix(hosted.DATASETS_PREFIX))), options)
    if not path.exists():
        raise InputError(f"{name}: no such file or folder.")
    with reading_source(name):
        return _open_folder(path, options) if path.is_dir() else _open_file(path, options)


def _check(options: Options) -> None:
    if options.format not in (None, *FORMATS):
        raise InputError(f"Unknown format {options.format!r}. Choose from: {', '.join(FORMATS)}.")
    try:
        codecs.lookup(options.encoding or "utf-8")
    except LookupError as error:
        raise InputError(f"Unknown encoding {options.encoding!r}. Try cp1252, cp1251, shift_jis or gbk.") from error


def _open_folder(folder: Path, options: Options) -> Source:
    if options.format == "flickr-entities" or (not options.format and flickr_entities.is_layout(folder)):
        return flickr_entities.read(folder, options)
    if listings := _listings(folder, options):
        if len(listings) > 1:
            raise InputError(f"{folder} holds both {listings[0].name} and {listings[1].name}. Name the file to read.")
        return _open_file(listings[0], options)
    if split := split_folder(folder, options):
        return _open_folder(split, replace(options, split=None))
    if options.format == "yolo" or (not options.format and not options.bare_images and yolo.is_layout(folder)):
        return yolo.read(folder, options)
    layout = options.format or ("caption-files" if caption_files.is_layout(folder) else None)
    if layout in (None, "parquet") and (tables := parquet.files_in(folder)):
        return parquet.read_split(tables, options)
    if options.format not in (None, *_FOLDER_READERS):
        raise InputError(f"{folder} is a folder. For --format {options.format}, name the file in it.")
    refuse_split(folder, options)
    return _FOLDER_READERS[layout or "class-folders"](folder, options)


def _listings(folder: Path, options: Options) -> list[Path]:
    """The files that describe a folder's images. Captions come before boxes, unless --format asks for boxes."""
    if options.format in _FOLDER_READERS:
        return []
    if options.format == "refcoco":
        return refcoco.files_in(folder)
    files = [] if options.format == "yolo" else list(visible(folder))
    found = [p for p in files if p.stem.lower() in _LISTING_STEMS and p.suffix.lower() in _LISTING_SUFFIXES]
    if not found and options.format in (None, "yolo") and (settings := yolo_layout.settings_in(folder)):
        found = [settings] * yolo_layout.has_splits(settings)
    if not found and not options.format:
        found = refcoco.files_in(folder)
    return found or [path for path in files if path.name.lower() in _BOX_LISTINGS]


def _open_file(path: Path, options: Options) -> Source:
    layout = options.format or _layout(path, options)
    if layout in _FOLDER_READERS:
        raise InputError(f"{path} is a file, and --format {layout} reads a folder.")
    if layout in _FILE_READERS:
        return _FILE_READERS[layout](path, options)
    if layout == "jsonl" or (layout in _ROW_READERS and _layout(path, options) != "json"):
        return _open_rows(path, json_rows.of_lines(path, options), options)
    content = read_json(path, options.encoding)
    if layout == "json" and vqa.is_layout(content):
        return _open_json(path, content, replace(options, format="vqa"))
    if layout in _ROW_READERS or (layout == "json" and not (isinstance(content, dict) and "images" in content)):
        return _open_rows(path, json_rows.of_list(path, content if isinstance(content, list) else [content]), options)
    return _open_json(path, content, options)


def _open_rows(path: Path, rows: json_rows.Rows, options: Options) -> Source:
    layouts = {"odvg": odvg.is_layout, "phrases": phrases.is_layout, "nlvr2": nlvr2.is_layout}
    layout = options.format or next((name for name, fits in layouts.items() if fits(rows)), "jsonl")
    return _ROW_READERS[layout](path, rows, options)


def _open_json(path: Path, content: Any, options: Options) -> Source:
    layout = options.format or (
        "karpathy" if "annotations" not in content else "mdetr" if mdetr.is_layout(content) else "coco"
    )
    if layout != "karpathy":
        refuse_split(path, options)
    if layout == "coco" and coco_instances.is_layout(content):
        return coco_instances.read(path, content, options)
    return _JSON_READERS[layout](path, content, options)


def _layout(path: Path, options: Options) -> str:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook. Save its sheet as CSV UTF-8, and name that file.")
    if suffix in (".zip", ".gz", ".7z", ".rar"):
        raise InputError(f"{path} is compressed. Unpack it first.")
    if is_image(path):
        raise InputError(f"{path} is one image. Name a folder, or a file that lists images with their captions.")
    if suffix in (".parquet", ".pq"):
        return "parquet"
    if suffix in refcoco.SUFFIXES:
        return "refcoco"
    if suffix in yolo_layout.SUFFIXES:
        return "yolo"
    if suffix in (".jsonl", ".ndjson") or json_rows.is_lines(path, options):
        return "jsonl"
    if suffix == ".json":
        return "json"
    return "flickr" if suffix != ".csv" and flickr_tokens.is_layout(path, options) else "csv"
