"""The files that come with Open Images' table of boxes: its class names, and the classes checked in each image."""

import csv
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.progress import console, one_line
from data_pipelines.sources.record import Options
from data_pipelines.sources.splits import split_word
from data_pipelines.sources.text_files import open_text


def is_layout(label_column: str | None, labels: Collection[str]) -> bool:
    """Its classes are ids of Google's Knowledge Graph."""
    return label_column == "labelname" and bool(labels) and all(label.startswith(("/m/", "/g/")) for label in labels)


def class_names(table: Path, options: Options) -> dict[str, str]:
    """By id. Empty if no file of them lies near."""
    if not (path := _beside(table, "*class*.csv")):
        return {}
    console.print(one_line(f"Reading class names from {path}."))
    return {row[0]: row[1] for row in _rows(path, options) if len(row) > 1 and row[1].strip()}


def negatives(table: Path, labels: Collection[str], options: Options) -> dict[str, list[str]]:
    """By image id, those of `labels` that people confirmed to be absent."""
    split = split_word(table.name) or split_word(table.parent.name) or ""
    if not (path := _beside(table, f"*{split}*human-imagelabels*.csv") or _beside(table, "classifications.csv")):
        console.print(
            f"Warning: {table} is Open Images, where a class with no box may still be there, so no class is taken as "
            "absent. For negatives, put its split's `annotations-human-imagelabels` file beside it."
        )
        return {}
    console.print(one_line(f"Reading the classes that are absent from {path}."))
    absent = defaultdict[str, list[str]](list)
    for row in _rows(path, options):
        if len(row) == 4 and row[3] in ("0", "0.0") and row[2] in labels:  # ImageID, Source, LabelName, Confidence.
            absent[row[0]].append(row[2])
    return absent


def _beside(table: Path, pattern: str) -> Path | None:
    """The smallest, which is the one for the classes that have boxes. FiftyOne keeps names in `metadata`."""
    files = [path for folder in (table.parent, table.parent.parent / "metadata") for path in folder.glob(pattern)]
    files = [path for path in files if pattern == path.name or path.name != "classifications.csv"]
    return min(files, key=lambda path: path.stat().st_size, default=None)


def _rows(path: Path, options: Options) -> Iterator[list[str]]:
    with open_text(path, options.encoding) as file:
        try:
            yield from csv.reader(file)
        except csv.Error as error:
            raise InputError(f"{path} cannot be read as CSV: {error}.") from error
