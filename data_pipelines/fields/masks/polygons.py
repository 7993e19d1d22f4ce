"""Polygons to masks, by pycocotools' rule: a pixel is inside if its centre is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_pipelines.errors import UnusableSample
from data_pipelines.fields.masks.run_lengths import check_mask_size, from_coco
from data_pipelines.sample import Mask

Polygons = list[list[float]]
"""The parts of one object, each as x0, y0, x1, y1 and so on."""

MAX_POINTS = 20_000
MAX_PARTS = 500
MAX_OUTLINE = 1_000_000
"""In pixels. pycocotools takes time and memory for each, even outside the image."""
TOO_LARGE = "polygon too large"


def checked_polygons(written: Sequence[Any]) -> Polygons:
    """Without the parts of under three points, which cover nothing."""
    if not all(isinstance(part, list | tuple) for part in written):
        raise UnusableSample("bad mask", "it is not a list of polygons")
    if len(written) > MAX_PARTS:
        raise UnusableSample(TOO_LARGE, f"{len(written):,} parts; the limit is {MAX_PARTS:,}")
    if (points := sum(map(len, written)) // 2) > MAX_POINTS:
        raise UnusableSample(TOO_LARGE, f"{points:,} points; the limit is {MAX_POINTS:,}")
    parts = [np.array(part, float) for part in written if len(part) > 4]
    if not parts or any(part.ndim != 1 or len(part) % 2 or not np.isfinite(part).all() for part in parts):
        raise UnusableSample("bad mask", "a polygon needs an x and a y for each of three or more points")
    _check_outline([part.reshape(-1, 2) for part in parts])
    return [part.tolist() for part in parts]


def rasterised(parts: Sequence[NDArray[np.float64]], width: int, height: int) -> Mask:
    """The union of (points, 2) polygons in pixels."""
    from pycocotools import mask as coco_masks

    check_mask_size(width, height)
    _check_outline(parts)
    union = coco_masks.merge(coco_masks.frPyObjects([part.ravel().tolist() for part in parts], height, width))
    return from_coco({"size": union["size"], "counts": union["counts"].decode()})


def _check_outline(parts: Sequence[NDArray[np.float64]]) -> None:
    if max(np.abs(part).max() for part in parts) > MAX_OUTLINE:
        raise UnusableSample(TOO_LARGE, f"a point is over {MAX_OUTLINE:,} pixels from the image's corner")
    length = sum(np.abs(np.diff(part, axis=0, append=part[:1])).max(1).sum() for part in parts)
    if length > MAX_OUTLINE:
        raise UnusableSample(TOO_LARGE, f"its outline is {length:,.0f} pixels long; the limit is {MAX_OUTLINE:,}")
