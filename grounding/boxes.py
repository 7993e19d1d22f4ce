"""Operations on (..., 4) boxes in xyxy (x0, y0, x1, y1) or cxcywh (centre, width, height). All broadcast."""

import torch
from torch import Tensor

MIN_IOU = 0.5
"""The least IoU with a true box at which a predicted one counts as right."""
_TINY = 1e-12


def cxcywh_to_xyxy(cxcywh: Tensor) -> Tensor:
    centre, size = cxcywh.chunk(2, -1)
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def xyxy_to_cxcywh(xyxy: Tensor) -> Tensor:
    low, high = xyxy.chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low], -1)


def inverse_sigmoid(fractions: Tensor) -> Tensor:
    return fractions.logit(1e-4)


def intersection_area(first: Tensor, second: Tensor) -> Tensor:
    """The (...) area in which two sets of xyxy boxes overlap."""
    return _area(first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:]))


def iou(first: Tensor, second: Tensor) -> Tensor:
    """The (...) intersection over union of xyxy boxes."""
    intersection, union = _overlap(first, second)
    return intersection / union


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """The (...) GIoU of xyxy boxes (Rezatofighi et al., 2019). Unlike IoU, it has a gradient for disjoint boxes."""
    intersection, union = _overlap(first, second)
    hull = _area(first[..., :2].minimum(second[..., :2]), first[..., 2:].maximum(second[..., 2:])).clamp(min=_TINY)
    return intersection / union - (hull - union) / hull


def enclosing(xyxy: Tensor, chosen: Tensor) -> Tensor:
    """(..., M, 4) and a (..., M) bool to the (..., 4) box around the chosen ones. Meaningless if there is none."""
    largest = xyxy.max()
    low = xyxy[..., :2].where(chosen[..., None], largest)
    high = xyxy[..., 2:].where(chosen[..., None], -largest)
    return torch.cat([low.amin(-2), high.amax(-2)], -1)


def _overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    intersection = intersection_area(first, second)
    union = _area(*first.chunk(2, -1)) + _area(*second.chunk(2, -1)) - intersection
    return intersection, union.clamp(min=_TINY)


def _area(low: Tensor, high: Tensor) -> Tensor:
    width, height = (high - low).clamp(min=0).unbind(-1)
    return width * height
