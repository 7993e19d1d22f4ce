"""Samples masks on a grid, under the crop, flip and resize that their image had."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from data_pipelines.fields.masks.run_lengths import decode
from data_pipelines.sample import Mask
from data_pipelines.transforms.geometric import GeometricTransform


def moved_masks(
    masks: Sequence[Mask | None], transform: GeometricTransform | None, height: int, width: int
) -> Iterator[NDArray[np.bool_]]:
    """(height, width) each, decoded one at a time. A cell takes the value under its centre."""
    for mask in masks:
        grid = np.zeros((height, width), bool)
        if mask is not None:
            size = mask.width, mask.height
            left, top, crop_width, crop_height = transform.crop if transform else (0, 0, *size)
            across, down = transform.extent if transform else size
            columns = _under_centres(left, crop_width, across, width, bool(transform and transform.flipped))
            rows = _under_centres(top, crop_height, down, height, False)
            # Columns first, since they are contiguous.
            pixels = decode(mask).T.take(columns, 0, mode="clip").take(rows, 1, mode="clip").T
            grid[: len(rows), : len(columns)] = pixels
        yield grid


def _under_centres(start: float, length: float, extent: float, cells: int, flipped: bool) -> NDArray[np.int64]:
    """Along one side, the image's pixel under each cell. The cells of the padding, which come last, are left out."""
    offsets = (np.arange(cells) + 0.5) * extent / cells
    offsets = offsets[offsets < length]
    return (start + (length - offsets if flipped else offsets)).astype(np.int64)
