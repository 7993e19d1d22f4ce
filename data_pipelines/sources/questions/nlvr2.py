"""NLVR2's JSON Lines: a sentence that is true or false of two images, which its identifier names."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.sample import BadSample, Query
from data_pipelines.sources.faults import MALFORMED, malformed
from data_pipelines.sources.folders.image_names import ImageFolder
from data_pipelines.sources.folders.listing import image_folder, image_path
from data_pipelines.sources.record import Options, Record, Source
from data_pipelines.sources.splits import refuse_split
from data_pipelines.sources.tables.cells import IMAGE_NAMES, by_plain_name
from data_pipelines.sources.tables.json_rows import Rows, first_rows


def is_layout(rows: Rows) -> bool:
    return any(_is_example(row) and not row.keys() & IMAGE_NAMES for row in map(by_plain_name, first_rows(rows)))


def image_stems(identifier: str) -> list[str]:
    """`dev-850-0-1` is sentence 1 about pair 0 of set 850."""
    return [f"{identifier.rpartition('-')[0]}-img{side}" for side in (0, 1)]


def read(path: Path, rows: Rows, options: Options) -> Source:
    refuse_split(path, options)
    if not (start := list(filter(_is_example, map(by_plain_name, first_rows(rows))))):
        raise InputError(f"{path} has no `identifier` like dev-850-0-0, with a `sentence`, in its first rows.")
    names = [name for row in start for name in _places(row, image_stems(row["identifier"])[0])]
    split = start[0]["identifier"].strip().partition("-")[0]
    folder = image_folder(path, names, options, usual=[split, f"images/{split}"])

    def records() -> Iterator[Record | BadSample]:
        for entry in rows():
            try:
                yield entry if isinstance(entry, BadSample) else _record(by_plain_name(entry[1]), folder)
            except MALFORMED as error:
                yield BadSample(entry[0], "unreadable row", malformed(error))

    return Source(records())


def _is_example(row: Mapping[str, Any]) -> bool:
    return "sentence" in row and bool(re.fullmatch(r"\s*[^-]+(-\d+){3}\s*", str(row.get("identifier"))))


def _places(row: Mapping[str, Any], stem: str) -> list[str]:
    """The training images come in numbered folders, unless they were fetched one by one."""
    name = f"{stem}.png"
    return [name, f"{row['directory']}/{name}"] if "directory" in row else [name]


def _record(row: Mapping[str, Any], folder: ImageFolder) -> Record:
    identifier = row["identifier"].strip()
    label = str(row["label"]).strip().lower()
    sentence = row["sentence"].strip()
    if label not in ("true", "false") or not sentence:
        raise ValueError(
            f"the label {row['label']!r:.100} is not True or False" if sentence else "the sentence is empty"
        )
    dataset, _, number = identifier.rsplit("-", 2)
    paths = ([image_path(folder, name) for name in _places(row, stem)] for stem in image_stems(identifier))
    left, right = (next(filter(os.path.exists, candidates), candidates[-1]) for candidates in paths)
    return Record(identifier, left, queries=(Query(sentence, (label,), f"{dataset}-{number}"),), second=right)
