"""What predictors give: labels or answers with their scores, and boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from data_pipelines.errors import InputError


@dataclass(frozen=True)
class Prediction:
    """A label or an answer, with its score from 0 to 1."""

    label: str
    score: float


def best_first(labels: Sequence[str], logits: Tensor, scores: Tensor, top_k: int | None) -> list[list[Prediction]]:
    """Ranks the labels, from (N, labels) logits and scores. The logits decide, as scores can round to a tie."""
    order = logits.argsort(descending=True, stable=True)[:, :top_k]
    return [
        [Prediction(labels[index], score) for index, score in zip(*row, strict=True)]
        for row in zip(order.tolist(), scores.gather(1, order).tolist(), strict=True)
    ]


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise InputError("The model gives numbers that are not finite. Its training may have diverged.")
    return values


@dataclass(frozen=True)
class Detection:
    """A box that a phrase names, with its score from 0 to 1."""

    phrase: str
    score: float
    box: tuple[float, float, float, float]
    """(x0, y0, x1, y1), in pixels of the image as a viewer shows it."""


class ScoredBoxes(NamedTuple):
    """A grounding model's Q candidate boxes for one image, scored against the P phrases of one prompt."""

    xyxy: Tensor
    """(Q, 4) in pixels."""
    scores: Tensor
    """(Q, P). All 0 for a phrase that the token limit cuts."""


def best_class_only(answers: Sequence[ScoredBoxes], share_boxes: bool) -> list[ScoredBoxes]:
    """Zeroes all but the best score of each box. If the prompts `share_boxes`, that is the best in any of them."""
    if share_boxes:
        answers = [ScoredBoxes(answers[0].xyxy, torch.cat([scores for _, scores in answers], 1))]
    return [
        ScoredBoxes(xyxy, scores * (scores.argmax(1, keepdim=True) == torch.arange(scores.shape[1])))
        for xyxy, scores in answers
    ]


def box_phrase_pairs(answers: Sequence[ScoredBoxes]) -> tuple[Tensor, Tensor, Tensor]:
    """Every box with every phrase: (N, 4) xyxy, (N,) scores, and (N,) phrase indices, counted across the prompts."""
    xyxy = torch.cat([boxes.repeat(scores.shape[1], 1) for boxes, scores in answers])
    counts = torch.tensor([len(scores) for _, scores in answers for _ in range(scores.shape[1])])
    return xyxy, torch.cat([scores.T.flatten() for _, scores in answers]), torch.repeat_interleave(counts)
