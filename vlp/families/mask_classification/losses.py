"""MaskFormer's set loss (Cheng et al., 2021), as sums over the samples, in fp32."""

from typing import Any

import torch
from torch import Tensor

from grounding.losses import without_autocast
from grounding.mask_heads.losses import embedding_costs, image_mask_losses
from grounding.mask_heads.targets import MaskLossWeights, MaskTargets
from grounding.matching import match
from vlp.families.mask_classification.collator import PADDING, MaskSetBatch
from vlp.modeling.module import Outputs


def set_loss_divisors(labels: Tensor, config: Any) -> Tensor:
    """(3,), one for each term of `set_loss`: the queries' total weight, and twice the number of masks."""
    masks, queries = (labels != PADDING).sum(1).float(), config.decoder_config.num_queries
    matched = masks.clamp(max=queries)
    return torch.stack([(matched + config.no_object_weight * (queries - matched)).sum(), masks.sum(), masks.sum()])


@without_autocast
def set_loss(logits: Tensor, embeddings: Tensor, pixels: Tensor, batch: MaskSetBatch, config: Any) -> Outputs:
    """From D layers' (D, B, Q, classes + 1) `logits` and (D, B, Q, C) mask `embeddings`, and (B, C, h, w) `pixels`."""
    logits, embeddings, pixels = logits.float(), embeddings.float(), pixels.float()
    layers, images, queries, columns = logits.shape
    is_mask, labels = batch.labels != PADDING, batch.labels.clamp(min=0).expand(layers, -1, -1)
    no_boxes, whole = pixels.new_zeros(*is_mask.shape, 4), pixels.new_ones(images, 2)
    targets = MaskTargets(batch.masks.float(), is_mask, no_boxes, whole, [])
    weights = MaskLossWeights(bce=0, focal=config.mask_weight, dice=config.dice_weight, points=0)

    probabilities = logits.detach().softmax(3).gather(3, labels[:, :, None].expand(-1, -1, queries, -1))
    (assigned,) = match([embedding_costs(embeddings, pixels, targets, weights) - probabilities], is_mask)

    wanted = labels.gather(2, assigned.clamp(min=0)).where(assigned >= 0, columns - 1)
    errors = -logits.log_softmax(3).gather(3, wanted[..., None])[..., 0]
    cross_entropy = errors.where(assigned >= 0, config.no_object_weight * errors).sum()

    # (D, B, M, Q). The row of padding, or of a mask that no query was left for, is all false.
    pairs = assigned[:, :, None] == torch.arange(is_mask.shape[1], device=assigned.device)[:, None]
    masks = torch.einsum("dbmc,bchw->dbmhw", pairs.float() @ embeddings, pixels)
    losses, is_matched = image_mask_losses(masks, targets, weights), pairs.any(3)
    return {
        "cross_entropy": config.cross_entropy_weight * cross_entropy,
        **{name: (losses.get(name, 0 * masks[..., 0, 0]) * is_matched).sum() for name in ("focal", "dice")},
    }
