"""Predicted masks as run lengths, and their overlaps with true ones."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from data_pipelines.fields.masks.run_lengths import encode, to_coco
from data_pipelines.sample import Mask
from vlp.modeling.predictions import ScoredMasks
from vlp.modeling.segmentation.maps import numbered_candidates


def encoded_masks(scored: Sequence[ScoredMasks], chosen: Tensor, size: tuple[int, int]) -> list[Mask]:
    """Of (K,) candidates, counted across the prompts, at the image's (width, height). Few are decoded at a time."""
    encoded = {}
    for masks, candidates, first in numbered_candidates(scored, chosen):
        for part, logits in masks.at_size(candidates, size):
            for candidate, pixels in zip(part.tolist(), (logits > 0).cpu().numpy(), strict=True):
                encoded[first + candidate] = encode(pixels)
    return [encoded[candidate] for candidate in chosen.tolist()]


def mask_ious(predicted: Sequence[Mask], true: Sequence[Mask], is_crowd: Sequence[bool]) -> np.ndarray:
    """(N, M). With a crowd, it is the fraction of the predicted mask that lies inside."""
    from pycocotools.mask import iou

    ious = iou(list(map(to_coco, predicted)), list(map(to_coco, true)), list(is_crowd))
    return np.reshape(ious, (len(predicted), len(true)))
