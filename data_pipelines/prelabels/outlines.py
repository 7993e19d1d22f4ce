"""A mask as one polygon, which is all that a row of YOLO holds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_pipelines.fields.masks.run_lengths import bounding_box, decode
from data_pipelines.sample import Mask

MAX_OUTLINE_POINTS, MAX_PARTS = 4000, 100


class Outline(NamedTuple):
    """A polygon along the edges of a mask's pixels, and how it departs from the mask."""

    points: NDArray[np.int64]
    """(N, 2) x and y."""
    holes: int
    """They are filled."""
    parts: int
    """The largest `MAX_PARTS` are joined by lines of no width. The others are left out."""
    is_thinned: bool
    """Whether corners were dropped, to keep to `MAX_OUTLINE_POINTS`."""


def outline(mask: Mask) -> Outline | None:
    """None for an empty mask."""
    from scipy import ndimage

    left, top, right, bottom = map(int, bounding_box(mask))
    if left == right:
        return None
    background, regions = ndimage.label(~np.pad(decode(mask)[top:bottom, left:right], 1))
    parts, count = ndimage.label(background != background[0, 0])
    windows = ndimage.find_objects(parts)
    polygons = []
    for index in np.argsort(-np.bincount(parts.ravel())[1:], kind="stable")[:MAX_PARTS]:
        rows, columns = windows[index]
        origin = np.array([left + columns.start - 1, top + rows.start - 1])
        polygons.append(_corners(parts[rows, columns] == index + 1) + origin)
    is_thinned = sum(len(polygon) + 2 for polygon in polygons) > MAX_OUTLINE_POINTS  # A joining line takes two.
    return Outline(_joined(_thinned(polygons) if is_thinned else polygons), regions - 1, count, is_thinned)


def _thinned(polygons: list[NDArray[np.int64]]) -> list[NDArray[np.int64]]:
    """Cuts the outlines into stretches of one length, at least four to a part, and keeps the end corners of each."""
    edges = [np.abs(np.roll(polygon, -1, 0) - polygon).sum(1) for polygon in polygons]
    length = 2 * sum(own.sum() for own in edges) / (MAX_OUTLINE_POINTS - 10 * len(polygons))
    thinned = []
    for polygon, own in zip(polygons, edges, strict=True):
        stretch = (own.cumsum() - own) // min(length, own.sum() / 4)
        thinned.append(polygon[(stretch != np.roll(stretch, 1)) | (stretch != np.roll(stretch, -1))])
    return thinned


def _corners(part: NDArray[np.bool_]) -> NDArray[np.int64]:
    """(N, 2) in order around a connected region with no hole. Such a region never touches itself at a corner."""
    padded = np.pad(part, 1)
    ys, xs = np.nonzero(padded[:-1, :-1] ^ padded[:-1, 1:] ^ padded[1:, :-1] ^ padded[1:, 1:])
    # Along a row, each edge joins corners 2n and 2n + 1. So it does down a column.
    by_column = np.lexsort((ys, xs))
    vertical = np.empty_like(by_column)
    vertical[by_column] = by_column[np.arange(len(xs)) ^ 1]
    partners, order = vertical.tolist(), [0, 1]
    while corner := partners[order[-1]]:
        order += corner, corner ^ 1
    return np.stack([xs[order], ys[order]], 1)


def _joined(polygons: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Goes out to each further part from the nearest corner, around it, and back along the same line."""
    from scipy.spatial import KDTree

    joined = polygons[0]
    for polygon in polygons[1:]:
        distances, nearest = KDTree(joined).query(polygon)
        start = int(distances.argmin())
        corner = nearest[start]
        joined = np.concatenate([joined[: corner + 1], polygon[start:], polygon[: start + 1], joined[corner:]])
    return joined
