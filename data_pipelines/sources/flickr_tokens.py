"""Flickr8k's and Flickr30k's token files: `NAME.jpg#0`, a tab, then a caption."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from data_pipelines.sample import BadSample
from data_pipelines.sources.folders import image_folder, image_path
from data_pipelines.sources.record import Options, Record, Source
from data_pipelines.sources.text_files import open_text

_LINE = re.compile(r"\s*([^\t]{1,1000}?\.[\w.]{1,10})#\d+(?:\s(.*))?", re.DOTALL)


def is_layout(path: Path, options: Options) -> bool:
    return bool(_first_names(path, options))


def read(path: Path, options: Options) -> Source:
    folder = image_folder(path, _first_names(path, options), options)

    def records() -> Iterator[Record | BadSample]:
        with open_text(path, options.encoding) as file:
            for number, line in enumerate(file, start=1):
                if parsed := _LINE.fullmatch(line.rstrip()):
                    yield Record(parsed[1], image_path(folder, parsed[1]), (_caption(parsed[2] or ""),))
                elif line.strip():
                    yield BadSample(f"{path}: line {number}", "unreadable row", "expected NAME#0, a tab and a caption")

    return Source(records())


def _caption(cells: str) -> str:
    """A spreadsheet may have added columns, and quoted the caption."""
    text = cells.strip().partition("\t")[0]
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', text)
    return quoted[1].replace('""', '"') if quoted else text


def _first_names(path: Path, options: Options) -> list[str]:
    with open_text(path, options.encoding) as file:
        return [parsed[1] for line in islice(file, 100) if (parsed := _LINE.fullmatch(line.rstrip()))]
