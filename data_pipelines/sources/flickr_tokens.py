"""Flickr8k's and Flickr30k's token files: `NAME.jpg#0`, a tab, then a caption."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from data_pipelines.sample import BadSample
from data_pipelines.sources.folders import by_lower_name, image_folder, image_path
from data_pipelines.sources.record import Options, Record, Source, choose_split, refuse_split
from data_pipelines.sources.text_files import open_text, read_text

_LINE = re.compile(r"\s*+([^\t]{1,1000}?\.[\w.]{1,10})#\d+(?:\s(.*))?", re.DOTALL)
_USUAL_FOLDERS = ("Flicker8k_Dataset", "Flickr8k_Dataset", "flickr30k-images")  # The first is as published.


def is_layout(path: Path, options: Options) -> bool:
    return bool(_first_names(path, options))


def read(path: Path, options: Options) -> Source:
    wanted = _images_of_split(path, options)
    names = sorted(wanted)[:100] if wanted else _first_names(path, options)
    folder = image_folder(path, names, options, _USUAL_FOLDERS)

    def records() -> Iterator[Record | BadSample]:
        with open_text(path, options.encoding) as file:
            for number, line in enumerate(file, start=1):
                if parsed := _LINE.fullmatch(line.rstrip()):
                    if wanted is None or parsed[1] in wanted:
                        yield Record(parsed[1], image_path(folder, parsed[1]), (_caption(parsed[2] or ""),))
                elif line.strip():
                    yield BadSample(f"{path}: line {number}", "unreadable row", "expected NAME#0, a tab and a caption")

    return Source(records())


def _images_of_split(path: Path, options: Options) -> set[str] | None:
    """Flickr8k's captions are all in one file, with a list of each split's images beside it."""
    beside = by_lower_name(path.absolute().parent) if "8k" in path.name.lower() else {}
    lists = {split: file for split in ("train", "dev", "test") if (file := beside.get(f"flickr_8k.{split}images.txt"))}
    if not lists:
        refuse_split(path, options)
        return None
    return set(read_text(lists[choose_split(path, lists, options)], options.encoding).split())


def _caption(cells: str) -> str:
    """A spreadsheet may have added columns, and quoted the caption."""
    text = cells.strip().partition("\t")[0]
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', text)
    return quoted[1].replace('""', '"') if quoted else text


def _first_names(path: Path, options: Options) -> list[str]:
    with open_text(path, options.encoding) as file:
        return [parsed[1] for line in islice(file, 100) if (parsed := _LINE.fullmatch(line.rstrip()))]
