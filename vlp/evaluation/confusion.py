"""Which classes a classifier or a detector takes for which."""

from collections import Counter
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


class BoxConfusion(NamedTuple):
    """A detector's confusion matrix, which is sparse. The class after the last is the background."""

    names: Sequence[str]
    counts: Counter[tuple[int, int]]
    """Boxes by (true class, predicted class). A missed box is predicted as background, and a false one is that."""

    def largest_pairs(self) -> list[tuple[int, int]]:
        """The pairs of two classes with the most boxes, largest first. The background would crowd them out."""
        wrong = (pair for pair in self.counts if pair[0] != pair[1] and len(self.names) not in pair)
        return sorted(wrong, key=lambda pair: (-self.counts[pair], pair))[:_PAIRS_SHOWN]

    def most_confused(self, max_classes: int) -> list[int]:
        """Of the classes that occur, those that take part in the most errors, in their order. Then the background."""
        background, errors = len(self.names), Counter[int]()
        for pair, count in self.counts.items():
            for label in set(pair) - {background}:
                errors[label] += count if pair[0] != pair[1] else 0
        return [*sorted(sorted(errors, key=lambda label: (-errors[label], label))[:max_classes]), background]
