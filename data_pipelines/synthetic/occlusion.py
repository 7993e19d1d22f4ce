"""Scenes in which shapes cover each other, with the exact mask of what shows of each."""

import math
from collections.abc import Sequence
from itertools import combinations
from random import Random

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from data_pipelines.fields.masks.run_lengths import bounding_box, encode
from data_pipelines.sample import Box
from data_pipelines.synthetic.drawing import OVERSAMPLING, SHAPES, SIDE, Thing

# Darker than any shape.
STUFF = {"sky": (35, 55, 100), "grass": (35, 80, 35), "sand": (100, 80, 45)}
PANOPTIC_CLASSES = [*SHAPES, *STUFF]
_RADII = {1: (16, 26), 2: (14, 22), 3: (13, 19), 4: (12, 17)}
_MIN_VISIBLE = 0.6
_MIN_DISTANCE = 0.5  # Between two centres, as a fraction of the sum of the radii.


def arrange_overlapping(kinds: Sequence[tuple[str, str]], random: Random) -> tuple[list[Thing], NDArray[np.bool_]]:
    """Things from back to front, and (things, SIDE, SIDE) masks. Each stays recognisable, and distinct by colour."""
    while True:
        things = [_placed(kind, len(kinds), random) for kind in kinds]
        pairs = list(combinations(range(len(things)), 2))
        if any(_are_too_close(things[back], things[front]) for back, front in pairs):
            continue
        whole = np.stack([_covered(thing.outline) for thing in things])
        if any(things[a].colour == things[b].colour and (whole[a] & whole[b]).any() for a, b in pairs):
            continue
        visible = whole.copy()
        for back, front in pairs:
            visible[back] &= ~whole[front]
        if (visible.sum((1, 2)) >= _MIN_VISIBLE * whole.sum((1, 2))).all():
            return things, visible


def landscape(random: Random) -> tuple[Image.Image, dict[str, NDArray[np.bool_]]]:
    """A canvas with two kinds of stuff on either side of a slanted line, and their (SIDE, SIDE) masks by name."""
    upper, lower = random.sample(list(STUFF), 2)
    left, right = (random.uniform(0.25, 0.75) * SIDE for _ in "lr")
    outline = [(0, left), (SIDE, right), (SIDE, SIDE), (0, SIDE)]
    tints = [tuple(round(level + random.uniform(-10, 10)) for level in STUFF[name]) for name in (upper, lower)]
    canvas = Image.new("RGB", (SIDE * OVERSAMPLING,) * 2, tints[0])
    ImageDraw.Draw(canvas).polygon(_oversampled(outline), tints[1])
    below = _covered(outline)
    return canvas, {upper: ~below, lower: below}


def with_mask(box: Box, pixels: NDArray[np.bool_]) -> Box:
    """The box shrinks to what shows."""
    mask = encode(pixels)
    return box._replace(xyxy=bounding_box(mask), mask=mask, area=float(pixels.sum()))


def _placed(kind: tuple[str, str], count: int, random: Random) -> Thing:
    radius = random.uniform(*_RADII[count])
    x, y = (random.uniform(radius, SIDE - radius) for _ in "xy")
    return Thing(*kind, x, y, radius, random.uniform(0, math.tau))


def _are_too_close(first: Thing, second: Thing) -> bool:
    return math.hypot(first.x - second.x, first.y - second.y) < _MIN_DISTANCE * (first.radius + second.radius)


def _covered(outline: Sequence[tuple[float, float]]) -> NDArray[np.bool_]:
    """The pixels whose centres the polygon covers, when it is drawn as the image's shapes are."""
    canvas = Image.new("L", (SIDE * OVERSAMPLING,) * 2)
    ImageDraw.Draw(canvas).polygon(_oversampled(outline), 1)
    return np.asarray(canvas.resize((SIDE, SIDE), Image.Resampling.NEAREST)) > 0


def _oversampled(outline: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    return [(x * OVERSAMPLING, y * OVERSAMPLING) for x, y in outline]
