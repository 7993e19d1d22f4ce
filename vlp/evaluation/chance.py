"""Chance levels: the expected scores of a model that ranks the candidates at random."""

import math
from collections import Counter
from collections.abc import Sequence

TWO_CHOICES = 0.5


def recall_at(k: int, candidates: int, right: Sequence[int] = (1,)) -> float:
    """The probability that a right candidate is in the top `k`. `right` is each query's number of right ones."""
    k = min(k, candidates)
    misses = sum(queries * math.comb(candidates - count, k) for count, queries in Counter(right).items())
    draws = len(right) * math.comb(candidates, k)
    return (draws - misses) / draws


def mean_average_precision(images: int, positives: Sequence[int]) -> float:
    """`positives` is each class's number of images. On a small set this is well above their fraction."""
    if images == 1:
        return 1.0
    harmonic = sum(1 / rank for rank in range(1, images + 1))
    count = sum(positives) / len(positives)
    return (count - 1 + (images - count) * harmonic / images) / (images - 1)
