"""Draws masks as translucent fills with solid outlines."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

_OPACITY = 0.45


def draw_masks(
    picture: Image.Image, masks: Iterable[tuple[NDArray[np.bool_], str | tuple[int, int, int]]]
) -> Image.Image:
    """A copy with each (mask, colour) on it, in order. A mask is (H, W) of any size, and spans the whole picture."""
    canvas = np.array(picture.convert("RGB"))
    for mask, colour in masks:
        inside = np.asarray(Image.fromarray(np.asarray(mask, bool)).resize(picture.size, Image.Resampling.NEAREST))
        rgb = np.array(ImageColor.getrgb(colour)[:3] if isinstance(colour, str) else colour)
        canvas[inside] = canvas[inside] * (1 - _OPACITY) + rgb * _OPACITY
        padded = np.pad(inside, 1, "edge")
        interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
        canvas[inside & ~interior] = rgb
    return Image.fromarray(canvas)


def innermost_point(mask: NDArray[np.bool_]) -> tuple[int, int]:
    """The (x, y) that is furthest from the edge of an (H, W) mask."""
    from scipy.ndimage import distance_transform_cdt

    y, x = divmod(int(distance_transform_cdt(np.pad(mask, 1))[1:-1, 1:-1].argmax()), mask.shape[1])
    return x, y
