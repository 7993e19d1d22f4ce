"""Tables on the terminal."""

from collections.abc import Iterable, Sequence

from data_pipelines.progress import one_line


def print_table(rows: Iterable[Sequence[str]]) -> None:
    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
