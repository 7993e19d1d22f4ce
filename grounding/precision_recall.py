"""A detector's precision, recall and F1 as functions of its score threshold."""

from typing import NamedTuple

import numpy as np

THRESHOLDS = np.concatenate([np.arange(1, 10), np.arange(10, 1000, 5)]) / 1000
"""Those that are tried. They are closer near 0, where the scores of a model that was not fine-tuned lie."""


class DetectionCounts(NamedTuple):
    """True and false positives, and the number of true boxes. They broadcast. A ratio of nothing is 0."""

    true_positives: np.ndarray
    false_positives: np.ndarray
    boxes: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return self.true_positives / (self.true_positives + self.false_positives).clip(1)

    @property
    def recall(self) -> np.ndarray:
        return self.true_positives / self.boxes.clip(1)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.true_positives / (self.true_positives + self.false_positives + self.boxes).clip(1)


class ThresholdCurves(NamedTuple):
    """Each class's counts at each of K rising thresholds."""

    thresholds: np.ndarray
    """(K,)"""
    by_class: DetectionCounts
    """(classes, K), (classes, K) and (classes, 1)."""

    @property
    def overall(self) -> DetectionCounts:
        """The boxes of all classes together, which gives the micro-average."""
        return DetectionCounts(*(counts.sum(0) for counts in self.by_class))

    def column(self, threshold: float) -> int:
        return self.thresholds.tolist().index(threshold)

    @property
    def best_threshold(self) -> float | None:
        """That of the highest F1: of equals, the middle one. None if no box is right at any."""
        f1 = self.overall.f1
        best = self.thresholds[f1 == f1.max()]
        return float(best[len(best) // 2]) if f1.any() else None


def last_passed(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """The index of the highest threshold that each score passes, or -1. Compared in the scores' type, as torch does."""
    return thresholds.astype(scores.dtype).searchsorted(scores, "right") - 1


def passing_counts(histogram: np.ndarray) -> np.ndarray:
    """From (..., K) counts of `last_passed`, the number that pass each threshold."""
    return histogram[..., ::-1].cumsum(-1, dtype=histogram.dtype)[..., ::-1]
