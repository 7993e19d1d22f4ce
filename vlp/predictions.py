"""Labels or answers with their scores."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from data_pipelines.errors import InputError


@dataclass(frozen=True)
class Prediction:
    label: str
    score: float


def best_first(labels: Sequence[str], logits: Tensor, scores: Tensor, top_k: int | None) -> list[list[Prediction]]:
    """From two (N, labels). The logits decide, because scores can round to equal values."""
    order = logits.argsort(descending=True, stable=True)[:, :top_k]
    return [
        [Prediction(labels[index], score) for index, score in zip(*row, strict=True)]
        for row in zip(order.tolist(), scores.gather(1, order).tolist(), strict=True)
    ]


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise InputError("The model gives numbers that are not finite. Its training may have diverged.")
    return values
