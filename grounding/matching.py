"""DETR's Hungarian matcher: gives each ground-truth box to one query, at the least cost (Carion et al., 2020)."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from data_pipelines.streaming.transfer import to_device
from grounding.boxes import cxcywh_to_xyxy, generalised_iou, xyxy_to_cxcywh
from grounding.settings import LossWeights


def matching_cost(boxes: Tensor, xyxy: Tensor, token_cost: Tensor, weights: LossWeights) -> Tensor:
    """The (D, B, Q, M) cost, from (D, B, Q, 4) cxcywh `boxes`, (B, M, 4) true `xyxy` and the classification cost."""
    boxes, xyxy = boxes[..., None, :], xyxy[:, None]
    distance = (boxes - xyxy_to_cxcywh(xyxy)).abs().sum(-1)
    return (
        weights.token * token_cost + weights.l1 * distance - weights.giou * generalised_iou(cxcywh_to_xyxy(boxes), xyxy)
    )


def match(costs: Sequence[Tensor], is_box: Tensor) -> list[Tensor]:
    """Each (D, B, Q, M) cost to the (D, B, Q) index of each query's box, or -1. `is_box` (B, M) is false for padding.

    The costs go to the host in one copy: the one wait for the device that matching needs.
    """
    from scipy.optimize import linear_sum_assignment  # Slow to import, and runs of other families never need it.

    # A step that is not finite is skipped later. It must not fail here, on one rank alone.
    flat = torch.cat([is_box.flatten(), *(cost.flatten() for cost in costs)]).nan_to_num(0, 1e9, -1e9).cpu()
    host_is_box, *parts = flat.split([is_box.numel(), *(cost.numel() for cost in costs)])
    columns = [np.flatnonzero(row) for row in host_is_box.view_as(is_box).numpy()]
    assignments = []
    for cost, part in zip(costs, parts, strict=True):
        matrices = part.view_as(cost).numpy()
        assigned = np.full(cost.shape[:3], -1)
        for layer, sample in np.ndindex(*cost.shape[:2]):
            queries, boxes = linear_sum_assignment(matrices[layer, sample][:, columns[sample]])
            assigned[layer, sample, queries] = columns[sample][boxes]
        assignments.append(to_device(torch.from_numpy(assigned), is_box.device))
    return assignments
