"""Phrases that tell like things apart by position, size and colour, after Pseudo-Q (Jiang et al., 2022).

The paper takes attributes from a classifier trained on Visual Genome. Ours are colours, read from the pixels.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image

from grounding.boxes import intersection_area

Xyxy = Sequence[float]

_CLEAR_LEAD = 0.1  # The fraction of the image by which "the leftmost" must be ahead of the next box.
_CLEARLY_LARGER = 2.0  # The ratio of areas that makes "the largest".
_CLEAR_COLOUR = 0.6  # The fraction of a box's pixels that give it a colour.
_INSIDE = 0.8  # The fraction of a box's area that another must cover to hold it.
_PLURAL = re.compile(r"(?:[^su]s|men|people|children)$", re.IGNORECASE)
_PEOPLE = re.compile(
    r"\b(?:(?:wo)?m[ae]n|person|people|child(?:ren)?|(?:boy|girl|kid|guy|player|skier|surfer)s?|(?:lad|bab)(?:y|ies))\b",
    re.IGNORECASE,
)
_HUES = {"red": 15, "orange": 42, "yellow": 70, "green": 170, "blue": 255, "purple": 300, "pink": 345}
"""The degree at which each ends."""
_COLOURS = (*_HUES, "brown", "black", "white", "grey")
_HAS_COLOUR = re.compile(rf"\b(?:{'|'.join(_COLOURS)}|gray)\b", re.IGNORECASE)


def composed_phrases(
    name: str, boxes: Sequence[Xyxy], image: Image.Image, of_people: bool
) -> Iterator[tuple[str, int]]:
    """Yields referring expressions, each with the index of the one box that it fits. `boxes` are all of `name`."""
    if _are_nested(boxes):
        return
    plural = bool(_PLURAL.search(name))
    # A person's pixels are skin and clothes.
    colours = () if of_people or _PEOPLE.search(name) or _HAS_COLOUR.search(name) else _by_colour(boxes, image)
    for word, index in [*_by_position(np.array(boxes) / (image.size * 2)), *colours]:
        if len(boxes) > 1 or not plural:
            yield f"the {word} one of the {name}" if plural else f"the {word} {name}", index


def _are_nested(boxes: Sequence[Xyxy]) -> bool:
    """A box inside another is a part of the thing, or the other is around a group. Neither can be counted."""
    xyxy = torch.tensor(boxes, dtype=torch.float64)
    intersection = intersection_area(xyxy[:, None], xyxy)
    return bool((intersection > _INSIDE * intersection.diagonal()).sum() > len(boxes))


def _by_position(normalised_xyxy: np.ndarray) -> Iterator[tuple[str, int]]:
    if len(normalised_xyxy) < 2:
        return
    x, y = (normalised_xyxy[:, :2] + normalised_xyxy[:, 2:]).T / 2
    areas = (normalised_xyxy[:, 2:] - normalised_xyxy[:, :2]).prod(1)
    size = np.log(areas) / np.log(_CLEARLY_LARGER) * _CLEAR_LEAD
    leads = {"leftmost": -x, "rightmost": x, "topmost": -y, "lowest": y, "largest": size, "smallest": -size}
    for word, values in leads.items():
        second, first = np.sort(values)[-2:]
        if first - second > _CLEAR_LEAD:
            yield word, int(values.argmax())
    if len(x) == 3 and np.diff(np.sort(x)).min() > _CLEAR_LEAD:
        yield "middle", int(x.argsort()[1])


def _by_colour(boxes: Sequence[Xyxy], image: Image.Image) -> Iterator[tuple[str, int]]:
    fractions = np.stack([_colour_fractions(image, box) for box in boxes])
    for index, colour in zip(*np.nonzero(fractions > _CLEAR_COLOUR), strict=True):
        if (fractions[:, colour] > _CLEAR_COLOUR / 2).sum() == 1:
            yield _COLOURS[colour], int(index)


def _colour_fractions(image: Image.Image, box: Xyxy) -> np.ndarray:
    """The fraction of the box's central pixels that have each of `_COLOURS`. Dull mid-tones count for none."""
    left, top, right, bottom = box
    across, down = (right - left) / 5, (bottom - top) / 5
    middle = image.resize(
        (16, 16), Image.Resampling.NEAREST, (left + across, top + down, right - across, bottom - down)
    )
    hue, saturation, value = np.asarray(middle.convert("HSV")).reshape(-1, 3).T / 255
    names = np.array([*_HUES, "red"])[np.searchsorted(list(_HUES.values()), hue * 360)]
    rules = {
        "black": value < 0.15,
        "white": (saturation < 0.15) & (value > 0.8),
        "grey": (saturation < 0.08) & (value > 0.35) & (value < 0.65),
        "": saturation < 0.4,
        "brown": (names == "orange") & (value < 0.75),
    }
    return (np.select(list(rules.values()), list(rules), names)[:, None] == np.array(_COLOURS)).mean(0)
