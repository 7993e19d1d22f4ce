"""JSON Lines, and JSON files that hold one list of rows."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from data_pipelines.sample import BadSample
from data_pipelines.sources.record import Options
from data_pipelines.sources.tables.cells import Row
from data_pipelines.sources.text_files import open_text

Rows = Callable[[], Iterator[Row | BadSample]]
"""Each call starts at the first row."""
_PIECE_CHARACTERS = 1 << 16


def is_lines(path: Path, options: Options) -> bool:
    """Whatever its name: a whole object on the first line, and more below it."""
    with open_text(path, options.encoding) as file:
        lines = _line_ends(file)
        return next(lines, "") == "{}" and next(lines, "").startswith("{")


def _line_ends(file: TextIO) -> Iterator[str]:
    """The first and last character of each line that is not blank. A JSON file may be one line of gigabytes."""
    first = last = ""
    while piece := file.readline(_PIECE_CHARACTERS):
        if text := piece.strip():
            first, last = first or text[0], text[-1]
        if first and piece.endswith(("\n", "\r")):
            yield first + last
            first = ""
    if first:
        yield first + last


def of_lines(path: Path, options: Options) -> Rows:
    def rows() -> Iterator[Row | BadSample]:
        with open_text(path, options.encoding) as file:
            for number, line in enumerate(file, start=1):
                if text := line.strip().removeprefix("\ufeff"):
                    try:
                        yield _row(f"{path}: line {number}", json.loads(text))
                    except (ValueError, RecursionError) as error:
                        yield BadSample(f"{path}: line {number}", "unreadable row", f"not valid JSON: {error}")

    return rows


def of_list(path: Path, content: Sequence[Any]) -> Rows:
    return lambda: (_row(f"{path}: entry {number}", entry) for number, entry in enumerate(content, start=1))


def readable_rows(rows: Rows) -> Iterator[Row]:
    return (row for row in rows() if not isinstance(row, BadSample))


def first_rows(rows: Rows) -> list[Mapping[str, Any]]:
    """The cells of enough rows to tell what kind of file it is."""
    return [cells for _, cells in islice(readable_rows(rows), 100)]


def _row(where: str, entry: object) -> Row | BadSample:
    return (where, entry) if isinstance(entry, dict) else BadSample(where, "unreadable row", "not a JSON object")
