"""Matches an image's predicted segments to its true ones, for panoptic quality (PQ; Kirillov et al., 2019)."""

from typing import NamedTuple

import numpy as np


class Segmentation(NamedTuple):
    """An image divided into N segments."""

    segments: np.ndarray
    """(H, W): each pixel's segment, or -1."""
    labels: np.ndarray
    """(N,)"""


class SegmentMatching(NamedTuple):
    """What became of N predicted segments and M true ones."""

    ious: np.ndarray
    """(N, M), without the void pixels."""
    matches: np.ndarray
    """(N, M) bool"""
    is_false: np.ndarray
    """(N,)"""
    is_missed: np.ndarray
    """(M,)"""


def match_segments(
    predicted: Segmentation, true: Segmentation, is_crowd: np.ndarray, rest_is_void: bool
) -> SegmentMatching:
    """Two segments of one class match if their IoU is over 0.5. `is_crowd` is (M,).

    A predicted segment that lies mostly on void, or on crowds of its class, is not false. Unless the `rest_is_void`,
    the pixels of no true segment are background, and count like any other.
    """
    rows, columns = len(predicted.labels) + 1, len(true.labels) + 1
    pairs = (predicted.segments + 1) * columns + true.segments + 1
    pixels = np.bincount(pairs.ravel(), minlength=rows * columns).reshape(rows, columns)
    areas, true_areas, shared = pixels[1:].sum(1), pixels[:, 1:].sum(0), pixels[1:, 1:]
    on_void = pixels[1:, 0] if rest_is_void else 0
    ious = shared / ((areas - on_void)[:, None] + true_areas - shared).clip(1)
    same_class = predicted.labels[:, None] == true.labels
    matches = same_class & ~is_crowd & (ious > 0.5)
    is_excused = 2 * (on_void + (shared * (same_class & is_crowd)).sum(1)) > areas
    is_false = ~matches.any(1) & ~is_excused & (areas > 0)
    return SegmentMatching(ious, matches, is_false, ~matches.any(0) & ~is_crowd & (true_areas > 0))
