"""A sample's masks as tensors, under the crop, flip and resize that its image had."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from data_pipelines.fields.masks.run_lengths import decode
from data_pipelines.sample import Mask, Sample
from data_pipelines.transforms.geometric import GeometricTransform

VOID = -1
"""The label of a pixel that no loss and no metric counts."""


def mask_tensors(sample: Sample, height: int, width: int) -> Tensor:
    """(boxes, height, width) bool. Padding is false, and so is all of a box that has no mask.

    The grid spans the model's input if the sample came from `Augment.with_fields`, and the whole image otherwise.
    """
    masks = [box.mask for box in sample.boxes or ()]
    grids = np.zeros((len(masks), height, width), bool)
    for index, pixels in enumerate(moved_masks(masks, sample.mask_transform, height, width)):
        grids[index] = pixels
    return torch.from_numpy(grids)


def label_map(sample: Sample, height: int, width: int) -> Tensor:
    """(height, width) int64 on the grid of `mask_tensors`: each pixel's class, or `VOID` where no mask has one.

    Where masks overlap, the one with the smaller box wins.
    """
    boxes = [box for box in sample.boxes or () if box.label is not None]
    boxes.sort(key=lambda box: (box.xyxy[0] - box.xyxy[2]) * (box.xyxy[3] - box.xyxy[1]))
    labels = np.full((height, width), VOID, np.int64)
    masks = moved_masks([box.mask for box in boxes], sample.mask_transform, height, width)
    for box, pixels in zip(boxes, masks, strict=True):
        np.putmask(labels, pixels, box.label)
    return torch.from_numpy(labels)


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
