"""Places coloured shapes on a noisy background."""

import math
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

SIDE = 64
OVERSAMPLING = 3
COLOURS = {
    "red": (225, 45, 45),
    "green": (45, 190, 65),
    "blue": (55, 95, 240),
    "yellow": (240, 220, 50),
    "purple": (175, 65, 220),
    "white": (240, 240, 240),
}


def _around(*xyxy: tuple[float, float], repeats: int) -> list[tuple[float, float]]:
    """An outline, as (radius, angle) corners, made by repeating some corners evenly around the centre."""
    return [(radius, angle + math.tau * turn / repeats) for turn in range(repeats) for radius, angle in xyxy]


def _loop(radius: float) -> list[tuple[float, float]]:
    return [*_around((radius, 0), repeats=32), (radius, 0)]


# Shapes that stay distinct at the few pixels that a demo on a CPU can afford.
SHAPES = {
    "circle": _loop(1),
    "ring": _loop(1) + _loop(0.6)[::-1],
    "triangle": _around((1, 0), repeats=3),
    "cross": _around((1, -0.22), (1, 0.22), (0.31, math.pi / 4), repeats=4),
    "bar": _around((1, -0.13), (1, 0.13), repeats=2),
}
# The range of an object's radius in pixels, by the number of objects that must fit.
_RADII = {1: (16, 26), 2: (11, 17), 3: (9, 14), 4: (8, 13)}


class Thing(NamedTuple):
    """One coloured shape in a scene."""

    colour: str
    shape: str
    x: float
    y: float
    radius: float
    angle: float

    @property
    def outline(self) -> list[tuple[float, float]]:
        return [
            (
                self.x + self.radius * reach * math.cos(angle + self.angle),
                self.y + self.radius * reach * math.sin(angle + self.angle),
            )
            for reach, angle in SHAPES[self.shape]
        ]

    @property
    def box(self) -> tuple[float, ...]:
        xs, ys = zip(*self.outline, strict=True)
        return tuple(round(edge, 1) for edge in (min(xs), min(ys), max(xs), max(ys)))


def arrange(kinds: Sequence[tuple[str, str]], random: Random) -> list[Thing]:
    """One thing of each (colour, shape), at random places, sizes and angles, wholly in view and not overlapping."""
    things: list[Thing] = []
    misses = 0
    while len(things) < len(kinds):
        radius = random.uniform(*_RADII[len(kinds)])
        x, y = (random.uniform(radius, SIDE - radius) for _ in "xy")
        if all(math.hypot(x - other.x, y - other.y) > radius + other.radius for other in things):
            things.append(Thing(*kinds[len(things)], x, y, radius, random.uniform(0, math.tau)))
        elif (misses := misses + 1) % 20 == 0:  # The first ones may have left no room.
            things.clear()
    return things


def draw(things: Sequence[Thing], random: Random, canvas: Image.Image | None = None) -> Image.Image:
    """`canvas` is an oversampled background to draw on, in the place of a plain one."""
    if canvas is None:
        grey = random.uniform(20, 80)
        background = tuple(round(grey + random.uniform(-12, 12)) for _ in "rgb")
        canvas = Image.new("RGB", (SIDE * OVERSAMPLING, SIDE * OVERSAMPLING), background)
    pen = ImageDraw.Draw(canvas)
    for thing in things:
        fill = tuple(min(255, round(level + random.uniform(-15, 15))) for level in COLOURS[thing.colour])
        pen.polygon([(x * OVERSAMPLING, y * OVERSAMPLING) for x, y in thing.outline], fill)
    noise = np.frombuffer(random.randbytes(SIDE * SIDE * 3), np.int8).reshape(SIDE, SIDE, 3) // 6
    pixels = np.asarray(canvas.reduce(OVERSAMPLING)).astype(np.int16) + noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
