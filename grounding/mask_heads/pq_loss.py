"""MaX-DeepLab's PQ-style loss (Wang et al., 2021): like panoptic quality, a product of recognition and segmentation."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate

from grounding.heads.base import Losses
from grounding.losses import assigned_positive_map, without_autocast
from grounding.mask_heads.targets import MaskLossWeights, MaskTargets
from grounding.matching import match
from grounding.targets import Targets

_MATCHED_WEIGHT = 0.75
"""The paper's alpha. Unmatched queries have the rest."""
_LEAST_PROBABILITY = 1e-5


@without_autocast
def pq_losses(
    log_masks: Tensor, logits: Tensor, targets: Targets, masks: MaskTargets, weights: MaskLossWeights, token: float
) -> Losses:
    """Matches by class probability times Dice. Each factor's loss is then weighed by the other, as a constant.

    `log_masks` is the (B, Q, h, w) log-softmax over masks, `logits` are (B, Q, P), and `token` weighs their loss.
    """
    size = log_masks.shape[2:]
    counted = masks.in_image(*size)[:, None]
    labels = interpolate(masks.masks, size, mode="area").flatten(2) * counted * masks.is_mask[..., None]
    log_masks = log_masks.flatten(2)
    shares = log_masks.exp() * counted
    dice = (2 * shares @ labels.mT + 1) / (shares.sum(2)[:, :, None] + labels.sum(2)[:, None] + 1)
    names = targets.positive_map / targets.positive_map.sum(2, keepdim=True).clamp(min=1)
    probability = logits.detach().sigmoid() @ names.mT  # The mean over a mask's phrases.

    (assigned,) = match([-(probability * dice.detach())[None]], masks.is_mask)
    pairs = (assigned[0, :, :, None] == torch.arange(labels.shape[1], device=labels.device)).float()
    is_matched = assigned[0] >= 0

    positives = assigned_positive_map(assigned, targets)[0].float()
    of_phrases = binary_cross_entropy_with_logits(logits, positives, reduction="none") * targets.phrases.any(2)[:, None]
    of_queries = (_MATCHED_WEIGHT * (dice.detach() * pairs).sum(2)).where(is_matched, 1 - _MATCHED_WEIGHT)
    # Times the number of masks, by which the caller divides.
    mask_id = _mask_id_loss(log_masks, pairs @ labels, is_matched, counted[:, 0]) * masks.is_mask.sum(1)
    return {
        "token": token * (of_queries * of_phrases.sum(2)).sum(),
        "dice": weights.dice * _MATCHED_WEIGHT * (pairs * probability * (1 - dice)).sum(),
        "mask_id": weights.mask_id * mask_id.sum(),
    }


def _mask_id_loss(log_masks: Tensor, labels: Tensor, is_matched: Tensor, counted: Tensor) -> Tensor:
    """(B,) the mean cross-entropy of which query has each pixel. Both are (B, Q, K), and `counted` is (B, K).

    A pixel in no true mask may go to any unmatched query, or to none. One in several is shared among them.
    """
    covered = labels.sum(1)
    inside = (labels * log_masks).sum(1) / covered.clamp(min=1)
    rest = (1 - (log_masks.exp() * is_matched[..., None]).sum(1)).clamp(min=_LEAST_PROBABILITY)
    return -((inside + (1 - covered).clamp(min=0) * rest.log()) * counted).sum(1) / counted.sum(1)
