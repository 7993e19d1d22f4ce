"""Semantic and panoptic maps from scored masks, by the inference rules of MaskFormer (Cheng et al., 2021).

Sizes are the image's (width, height). Classes are the phrases, counted across the prompts. The masks are brought to
the image's size a band of rows at a time, so memory grows with neither the number of classes nor that of masks.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vlp.modeling.predictions import ScoredMasks, bounded_parts, finite

MAX_MASKS = 100
MIN_VISIBLE_FRACTION = 0.8
_LOGITS_KEPT, _VALUES_IN_A_BAND = 1 << 25, 1 << 20


class PanopticMap(NamedTuple):
    """An image divided into S segments that do not overlap."""

    segments: Tensor
    """(H, W) int64: each pixel's segment, or -1."""
    labels: Tensor
    """(S,)"""
    scores: Tensor
    """(S,), highest first."""


def semantic_map(scored: Sequence[ScoredMasks], size: tuple[int, int]) -> Tensor:
    """(H, W) int64: the class with the largest sum of class score times mask probability, over the best masks."""
    scores, logits = _best_masks(scored, size, threshold=0)
    # Filled in place: small results that lie between the bands would keep the allocator from reusing those.
    labels = torch.empty(size[::-1], dtype=torch.int64, device=logits.device)
    for rows, band in _bands(logits, size, depth=max(scores.shape)):
        labels[rows] = (band @ scores).argmax(2)
    return labels.cpu()


def panoptic_map(
    scored: Sequence[ScoredMasks], size: tuple[int, int], threshold: float, stuff: Collection[int] = ()
) -> PanopticMap:
    """Among the masks that pass the threshold, a pixel goes to the one with the highest score times probability.

    A mask that keeps under 80% of its area is dropped, and those of a `stuff` class are joined. As in Mask2Former, a
    pixel that lies outside its winner's mask has no segment. Here it does not count towards the 80% either.
    """
    class_scores, logits = _best_masks(scored, size, threshold)
    scores, labels = class_scores.max(1)
    if not len(scores):
        return PanopticMap(torch.full(size[::-1], -1), labels.cpu(), scores.cpu())
    masks, areas = labels.new_empty(size[::-1]), torch.zeros_like(labels)
    for rows, band in _bands(logits, size, depth=len(scores)):
        winner, inside = (band * scores).argmax(2, keepdim=True), band >= 0.5
        masks[rows] = winner.where(inside.gather(2, winner), len(scores))[..., 0]
        areas += inside.sum((0, 1))
    masks, scores, labels = masks.cpu(), scores.cpu(), labels.cpu()
    visible = masks.flatten().bincount(minlength=len(scores) + 1)[:-1]
    is_kept = (visible > 0) & (visible / areas.cpu().double() >= MIN_VISIBLE_FRACTION)

    segment_of_mask, firsts = torch.full((len(scores) + 1,), -1), list[int]()
    stuff_segments: dict[int, int] = {}
    for mask in is_kept.nonzero()[:, 0].tolist():
        label = int(labels[mask])
        segment_of_mask[mask] = stuff_segments.setdefault(label, len(firsts)) if label in stuff else len(firsts)
        if segment_of_mask[mask] == len(firsts):
            firsts.append(mask)
    return PanopticMap(segment_of_mask[masks], labels[firsts], scores[firsts])


def numbered_candidates(scored: Sequence[ScoredMasks], chosen: Tensor) -> Iterator[tuple[ScoredMasks, Tensor, int]]:
    """Sorts (K,) candidates that are counted across the prompts by their prompt.

    Gives each prompt's masks, the distinct candidates that are its own, and the number that its first one had.
    """
    first = 0
    for masks in scored:
        candidates = chosen.unique() - first
        yield masks, candidates[(candidates >= 0) & (candidates < len(masks.scores))], first
        first += len(masks.scores)


def _best_masks(scored: Sequence[ScoredMasks], size: tuple[int, int], threshold: float) -> tuple[Tensor, Tensor]:
    """(K, classes) scores and (h, w, K) logits, best first. Logits that would take over 128 MiB are shrunk."""
    scores = finite(torch.block_diag(*(masks.scores.float() for masks in scored)))
    best = scores.amax(1)
    chosen = best.argsort(descending=True, stable=True)[: min(MAX_MASKS, int((best >= threshold).sum()))]
    rank_of = dict(zip(chosen.tolist(), range(len(chosen)), strict=True))
    kept = None
    for masks, candidates, first in numbered_candidates(scored, chosen):
        for part in bounded_parts(candidates, size):
            logits = finite(masks.logits(part)).float()
            if kept is None:
                zoom = min(1, (_LOGITS_KEPT / (len(chosen) * logits[0].numel())) ** 0.5)
                kept = logits.new_empty(*(max(1, int(side * zoom)) for side in logits.shape[1:]), len(chosen))
            if logits.shape[1:] != kept.shape[:2]:
                logits = F.interpolate(logits[None], kept.shape[:2], mode="bilinear")[0]
            kept[..., [rank_of[first + candidate] for candidate in part.tolist()]] = logits.permute(1, 2, 0)
    kept = torch.zeros(1, 1, 0) if kept is None else kept
    return scores[chosen].to(kept.device), kept


def _bands(logits: Tensor, size: tuple[int, int], depth: int) -> Iterator[tuple[Tensor, Tensor]]:
    """From (h, w, K) logits, (R,) rows with their (R, W, K) probabilities. The caller makes `depth` values a pixel."""
    width, height = size
    above, below, down = _neighbours(logits.shape[0], height, logits.device)
    left, right, across = _neighbours(logits.shape[1], width, logits.device)
    for rows in torch.arange(height, device=logits.device).split(max(1, _VALUES_IN_A_BAND // (width * depth))):
        band = logits[above[rows]].lerp_(logits[below[rows]], down[rows, None, None])
        yield rows, band.index_select(1, left).lerp_(band.index_select(1, right), across[:, None]).sigmoid_()


def _neighbours(source: int, target: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Bilinear resizing along one axis: each target pixel's two source pixels, and the weight of the second."""
    centres = ((torch.arange(target, device=device) + 0.5) * (source / target) - 0.5).clamp(min=0)
    before = centres.long()
    return before, (before + 1).clamp(max=source - 1), centres - before
