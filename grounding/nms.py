"""Non-maximum suppression (NMS): which of a model's candidate boxes count as its detections."""

import torch
from torch import Tensor

NMS_IOU = 0.6


def surviving(xyxy: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> Tensor:
    """The indices, best first, of the (N, 4) boxes that pass the threshold and NMS within each of their (N,) labels.

    A higher threshold only cuts off the end of the list, so that one call serves every threshold above its own.
    """
    from torchvision.ops import nms  # Slow to import, and only this needs it.

    passing = ((scores >= threshold) & (scores > 0) & (xyxy[:, 2:] > xyxy[:, :2]).all(1)).nonzero()[:, 0]
    if not len(passing):
        return passing
    # Not `batched_nms`: it scans all the boxes for each label, and its offsets round the boxes of high labels.
    sorted_labels, order = labels[passing].sort(stable=True)
    groups = passing[order].split(sorted_labels.unique_consecutive(return_counts=True)[1].tolist())
    kept = torch.cat([group[nms(xyxy[group], scores[group], NMS_IOU)] for group in groups])
    return kept[scores[kept].argsort(descending=True, stable=True)]
