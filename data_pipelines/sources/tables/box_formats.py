"""Tells from the data what the four numbers of a table's boxes are, or asks."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from data_pipelines.errors import InputError
from data_pipelines.sources.boxes.annotated import MAX_FRACTION, BoxFormat

BOX_FORMATS: dict[str, BoxFormat] = {"xyxy": "corners", "xywh": "corner and size", "cxcywh": "centre and size"}
_MAX_MISFIT_FRACTION = 0.1
_SLACK_PIXELS = 2


class WrittenBox(NamedTuple):
    """A box's four numbers as a table has them, with what else bears on their meaning."""

    numbers: Sequence[float]
    image_size: tuple[float, float] | None
    area: float | None


def are_fractions(boxes: Sequence[WrittenBox]) -> bool:
    small = [box for box in boxes if max(box.numbers) <= MAX_FRACTION]
    return 2 * len(small) > len(boxes) and any(number % 1 for box in small for number in box.numbers)


def decide(table: Path, boxes: Sequence[WrittenBox], formats: Sequence[str]) -> str:
    """The one format in which the boxes fit their images, while clearly more of them do not in each other one."""
    if len(formats) == 1 or not boxes:
        return formats[0]
    in_fractions = are_fractions(boxes)
    misfits = {name: sum(not _fits(box, name, in_fractions) for box in boxes) for name in formats}
    fewest = min(misfits.values())
    # A few bad boxes must not decide.
    possible = [name for name in formats if misfits[name] < 3 * fewest + max(1, len(boxes) / 100)]
    if fewest > _MAX_MISFIT_FRACTION * len(boxes):
        problem = f"do not fit their images as {' or '.join(formats)}"
        possible = list(formats)
    elif len(possible := _agreeing_with_areas(boxes, possible)) > 1:
        problem = f"may be {' or '.join(possible)}"
    else:
        return possible[0]
    meanings = "; ".join(f"{name}: {BOX_FORMATS[name]}" for name in possible)
    raise InputError(
        f"The boxes of {table}, such as {list(boxes[0].numbers)}, {problem} ({meanings}). "
        f"Say which they are: vlp pack --box-format {possible[0]}"
    )


def _fits(box: WrittenBox, name: str, in_fractions: bool) -> bool:
    left, top, right, bottom = box.numbers
    if name == "cxcywh":
        left, top = left - right / 2, top - bottom / 2
    if name != "xyxy":
        right, bottom = left + right, top + bottom
    width, height = (1, 1) if in_fractions else box.image_size or (float("inf"), float("inf"))
    slack = 0.005 if in_fractions else _SLACK_PIXELS
    return -slack <= left < right <= width + slack and -slack <= top < bottom <= height + slack


def _agreeing_with_areas(boxes: Sequence[WrittenBox], formats: list[str]) -> list[str]:
    """The formats in which nearly every stated area is the box's own. All of them, if it is so in none."""
    stated = [(box.numbers, box.area) for box in boxes if box.area]

    def agrees(name: str) -> bool:
        areas = [((c - a) * (d - b) if name == "xyxy" else c * d, area) for (a, b, c, d), area in stated]
        return sum(abs(computed - area) <= 0.02 * area for computed, area in areas) > 0.9 * len(areas)

    return list(filter(agrees, formats)) or formats
