"""A sample's masks as tensors, under the crop, flip and resize that its image had."""

import numpy as np
import torch
from torch import Tensor

from data_pipelines.fields.masks.moving import moved_masks
from data_pipelines.sample import Sample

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
        assert box.label is not None
        labels[pixels] = box.label
    return torch.from_numpy(labels)
