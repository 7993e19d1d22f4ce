"""JSON Lines, and JSON files that hold one list of rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data_pipelines.sample import BadSample
from data_pipelines.sources.columns import Row, read_rows
from data_pipelines.sources.record import Options, Source
from data_pipelines.sources.text_files import open_text


def is_lines(path: Path, options: Options) -> bool:
    """Whatever its name: a whole object on the first line, and more below it."""
    with open_text(path, options.encoding) as file:
        lines = filter(None, map(str.strip, file))
        first, second = next(lines, ""), next(lines, "")
    return first.startswith("{") and first.endswith("}") and second.startswith("{")


def read_lines(path: Path, options: Options) -> Source:
    def rows() -> Iterator[Row | BadSample]:
        with open_text(path, options.encoding) as file:
            for number, line in enumerate(file, start=1):
                if text := line.strip().removeprefix("\ufeff"):
                    try:
                        yield _row(f"{path}: line {number}", json.loads(text))
                    except (ValueError, RecursionError) as error:
                        yield BadSample(f"{path}: line {number}", "unreadable row", f"not valid JSON: {error}")

    return read_rows(path, rows, options)


def read_list(path: Path, content: list[Any], options: Options) -> Source:
    return read_rows(
        path, lambda: (_row(f"{path}: entry {n}", entry) for n, entry in enumerate(content, start=1)), options
    )


def _row(where: str, entry: object) -> Row | BadSample:
    return (where, entry) if isinstance(entry, dict) else BadSample(where, "unreadable row", "not a JSON object")
