"""Which classes a classifier takes for which."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_PAIRS_SHOWN = 12


class ConfusedPair(NamedTuple):
    """A true class, a wrong one, and the images of the first that were taken for the second."""

    label: int
    prediction: int
    images: Tensor
    """(M,), their indices."""


class Confusion(NamedTuple):
    """Each image's true and predicted class, for a confusion matrix."""

    names: Sequence[str]
    labels: Tensor
    """(N,)"""
    predictions: Tensor
    """(N,)"""

    def largest_pairs(self) -> list[ConfusedPair]:
        """The pairs with the most images, largest first."""
        pair_ids = self.labels * len(self.names) + self.predictions
        confused, counts = pair_ids[self.labels != self.predictions].unique(return_counts=True)
        largest = confused[counts.argsort(descending=True, stable=True)[:_PAIRS_SHOWN]].tolist()
        classes = len(self.names)
        return [ConfusedPair(pair // classes, pair % classes, (pair_ids == pair).nonzero()[:, 0]) for pair in largest]

    def examples(self, margins: Tensor, count: int) -> list[int]:
        """Up to `count` images, spread evenly over the largest pairs and in their order.

        Of each pair, they are those where the wrong class wins by the largest of the (N,) `margins`.
        """
        pairs = [
            pair.images[margins[pair.images].argsort(descending=True, stable=True)] for pair in self.largest_pairs()
        ]
        turns = sorted((turn, rank) for rank, images in enumerate(pairs) for turn in range(min(count, len(images))))
        return [int(pairs[rank][turn]) for turn, rank in sorted(turns[:count], key=lambda chosen: chosen[1])]

    def matrix(self, max_classes: int) -> tuple[list[int], Tensor]:
        """The C classes that take part in the most errors, and their (C, all classes) counts of predictions."""
        wrong = self.labels != self.predictions
        errors = torch.cat([self.labels[wrong], self.predictions[wrong]]).bincount(minlength=len(self.names))
        shown = errors.argsort(descending=True, stable=True)[:max_classes].sort().values.tolist()
        rows = [self.predictions[self.labels == label].bincount(minlength=len(self.names)) for label in shown]
        return shown, torch.stack(rows)
