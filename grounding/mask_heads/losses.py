"""The cross-entropy, focal and dice losses on masks, and their matching costs, in fp32.

They are taken on every pixel, as in DETR and MaskFormer, or on sampled points, as in Mask2Former (Cheng et al., 2022).
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import interpolate, softplus

from grounding.heads.base import Losses
from grounding.losses import without_autocast
from grounding.mask_heads.sampling import at_points, random_points
from grounding.mask_heads.targets import MaskLossWeights, MaskTargets
from grounding.scoring import focal_terms

_OVERSAMPLING, _UNCERTAIN_FRACTION = 3, 0.75
_FOR_MATCHING, _FOR_LOSSES = 1, 2


@without_autocast
def image_mask_losses(logits: Tensor, targets: MaskTargets, weights: MaskLossWeights) -> Losses:
    """The (D, B, M) losses of (D, B, M, h, w) logits that span the whole input."""
    layers = len(logits)
    maps = logits.float().transpose(0, 1).flatten(1, 2)

    def by_layer(values: Tensor) -> Tensor:
        return values.unflatten(1, (layers, -1)).transpose(0, 1)

    if not weights.points:
        size = targets.masks.shape[2:]
        if maps.shape[2:] != size:
            maps = interpolate(maps, size, mode="bilinear")
        return mask_losses(
            by_layer(maps.flatten(2)), targets.masks.flatten(2), weights, targets.in_image(*size)[:, None]
        )

    # PointRend's rule: the most uncertain of many candidate points, and some uniform ones.
    candidates, uncertain = _OVERSAMPLING * weights.points, int(_UNCERTAIN_FRACTION * weights.points)
    points = random_points(targets.seeds, _FOR_LOSSES, candidates + weights.points - uncertain, targets.extent)
    values = by_layer(at_points(maps, points))
    labels = at_points(targets.masks, points).expand_as(values)
    chosen = values.detach()[..., :candidates].abs().topk(uncertain, largest=False, sorted=False).indices
    values, labels = (torch.cat([part.gather(-1, chosen), part[..., candidates:]], -1) for part in (values, labels))
    return mask_losses(values, labels, weights)


def mask_losses(logits: Tensor, labels: Tensor, weights: MaskLossWeights, counted: Tensor | None = None) -> Losses:
    """The weighted (...) losses of (..., K) fp32 logits. Only the places that a bool `counted` marks take part."""
    if counted is None:
        counted = torch.ones(logits.shape[-1], dtype=torch.bool, device=logits.device)
    losses = {
        name: ((inside * labels + outside * (1 - labels)) * counted).sum(-1) / counted.sum(-1)
        for name, inside, outside in _pointwise_terms(logits, weights)
    }
    if weights.dice:
        losses["dice"] = weights.dice * dice_loss(logits.sigmoid() * counted, labels * counted)
    return losses


def dice_loss(probabilities: Tensor, labels: Tensor) -> Tensor:
    """(..., K) to (...)."""
    return 1 - (2 * (probabilities * labels).sum(-1) + 1) / (probabilities.sum(-1) + labels.sum(-1) + 1)


@without_autocast
@torch.no_grad()
def embedding_costs(embeddings: Tensor, pixels: Tensor, targets: MaskTargets, weights: MaskLossWeights) -> Tensor:
    """The (D, B, Q, M) costs of the masks that are (D, B, Q, C) `embeddings` times (B, C, h, w) `pixels`.

    Sampling is linear, so the pixel embeddings are sampled first, and no query's whole mask is made.
    """
    if weights.points:
        points = random_points(targets.seeds, _FOR_MATCHING, weights.points, targets.extent)
        pixels, labels = at_points(pixels, points), at_points(targets.masks, points)
        counted = torch.ones_like(labels[:, :1])
    else:
        size = pixels.shape[2:]
        pixels, labels = pixels.float().flatten(2), interpolate(targets.masks, size).flatten(2)
        counted = targets.in_image(*size)[:, None].float()
    return torch.stack(
        [_costs(of_layer.float() @ pixels, labels * counted, counted, weights) for of_layer in embeddings]
    )


def _costs(logits: Tensor, labels: Tensor, counted: Tensor, weights: MaskLossWeights) -> Tensor:
    """`mask_losses`, summed, for each pair of (B, Q, K) logits and (B, M, K) labels: (B, Q, M)."""
    probabilities = logits.sigmoid() * counted
    sizes = probabilities.sum(2)[:, :, None] + labels.sum(2)[:, None]
    cost = weights.dice * (1 - (2 * probabilities @ labels.mT + 1) / (sizes + 1))
    for _, inside, outside in _pointwise_terms(logits, weights):
        cost += (inside @ labels.mT + outside @ (counted - labels).mT) / counted.sum(2, keepdim=True)
    return cost


def _pointwise_terms(logits: Tensor, weights: MaskLossWeights) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each weighted loss's name, and its value for every logit if that point is inside the mask, and if outside."""
    if weights.bce:
        outside = softplus(logits)
        yield "bce", weights.bce * (outside - logits), weights.bce * outside
    if weights.focal:
        inside, outside = focal_terms(logits)
        yield "focal", weights.focal * inside, weights.focal * outside
