"""Tells what the long rows of YOLO labels are: polygons, a box and its landmarks, or either with a confidence."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from data_pipelines.progress import console

_MARGIN = 0.1
"""How far a landmark may lie outside its box, as a fraction of the box's size."""


def are_landmarks(source: Path, rows: Iterable[Sequence[float]]) -> bool:
    """`rows` are without their class. Says what it takes them for, unless they can only be polygons."""
    long_rows = [row for row in rows if len(row) >= 6]
    fitting = [row for row in long_rows if _fits_landmarks(row)]
    if not fitting or len(fitting) < 0.9 * len(long_rows):
        return False
    # As a polygon's second vertex, the box's size would lie near the other vertices.
    is_clear = 2 * sum(_is_no_polygon(row) for row in fitting) >= len(fitting)
    if is_clear:
        console.print(
            f"Warning: the rows of {source} seem to be a box and its landmarks, so only the box is read. "
            "To confirm that, add `kpt_shape` to its data.yaml."
        )
    elif len(set(map(len, long_rows))) == 1:
        console.print(
            f"Warning: the rows of {source} are read as polygons, but each could also be a box and its landmarks. "
            "If they are, add `kpt_shape: [POINTS, 2]` to its data.yaml."
        )
    return is_clear


def score_column(source: Path, rows: Sequence[Sequence[float]]) -> int | None:
    """-1 if the rows end in a confidence, as ultralytics writes them, and 0 if they start with one."""
    odd = [row for row in rows if len(row) >= 5 and len(row) % 2]
    if 2 * len(odd) <= len(rows) or 2 * sum(0 <= row[-1] <= 1 for row in odd) <= len(odd):
        return None
    with_last, with_first = (sum(_is_in_image(row[n : n + 4]) for row in odd if len(row) == 5) for n in (0, 1))
    column = 0 if with_first - with_last > len(odd) / 4 else -1
    place = "end in" if column else "have, after the class,"
    console.print(f"The rows of {source} {place} a confidence, so the boxes count as model-labelled.")
    return column


def _is_in_image(box: Sequence[float]) -> bool:
    x, y, width, height = box
    return all(
        -_MARGIN <= centre - side / 2 < centre + side / 2 <= 1 + _MARGIN for centre, side in ((x, width), (y, height))
    )


def _fits_landmarks(row: Sequence[float]) -> bool:
    """Each point is inside the box or is marked as missing, by (-1, -1) or (0, 0)."""
    if not _is_in_image(row[:4]):
        return False
    step = 3 if _has_visibility(row) else 2
    if (len(row) - 4) % step:
        return False
    return all(max(point) <= 0 or _is_inside(point, row) for point in zip(row[4::step], row[5::step], strict=True))


def _is_no_polygon(row: Sequence[float]) -> bool:
    return _has_visibility(row) or -1 in row[4:] or not _is_inside(row[2:4], row)


def _has_visibility(row: Sequence[float]) -> bool:
    return len(row) > 6 and (len(row) - 4) % 3 == 0 and all(flag in (-1, 0, 1, 2) for flag in row[6::3])


def _is_inside(point: Sequence[float], row: Sequence[float]) -> bool:
    return all(abs(point[axis] - row[axis]) <= row[2 + axis] * (0.5 + _MARGIN) for axis in (0, 1))
