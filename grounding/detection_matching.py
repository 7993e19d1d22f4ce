"""Matches an image's detections to its true boxes, as COCO (Lin et al., 2014) and LVIS (Gupta et al., 2019) do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_pipelines.sample import Box, Sample

FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = 0, 1, 2
ALL_AREAS = (0, 1e10)


class ImageDetections(NamedTuple):
    """One image's N detections, best first."""

    xyxy: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def only(self, chosen: np.ndarray) -> "ImageDetections":
        return ImageDetections(*(values[chosen] for values in self))


class TrueBoxes(NamedTuple):
    """One image's M true boxes."""

    xyxy: np.ndarray
    labels: np.ndarray
    areas: np.ndarray
    is_crowd: np.ndarray
    not_exhaustive_labels: Sequence[int]

    @staticmethod
    def of(sample: Sample) -> "TrueBoxes":
        return TrueBoxes.of_boxes(sample.boxes or (), sample.not_exhaustive_labels)

    @staticmethod
    def of_boxes(boxes: Sequence[Box], not_exhaustive_labels: Sequence[int] = ()) -> "TrueBoxes":
        xyxy = np.array([box.xyxy for box in boxes], float).reshape(-1, 4)
        areas = [area if box.area is None else box.area for box, area in zip(boxes, box_areas(xyxy), strict=True)]
        labels, is_crowd = np.array([box.label for box in boxes], int), np.array([box.crowd for box in boxes], bool)
        return TrueBoxes(xyxy, labels, np.array(areas, float), is_crowd, not_exhaustive_labels)


class Matching(NamedTuple):
    """What became of N detections and M true boxes, in each of A ranges of area and at each of T IoU thresholds."""

    outcomes: np.ndarray
    """(A, T, N): `FALSE_POSITIVE`, `TRUE_POSITIVE` or `IGNORED`."""
    counted: np.ndarray
    """(A, M): whether the box is one to be found."""
    matched_by: np.ndarray
    """(A, T, M): the index of the detection that took the box, or -1."""


def match_detections(
    detections: ImageDetections,
    targets: TrueBoxes,
    area_ranges: Sequence[tuple[float, float]],
    min_ious: np.ndarray,
    mask_ious: np.ndarray | None = None,
) -> Matching:
    """Each detection, best first, takes the free true box of its class that it overlaps most.

    It is ignored if it can take only a crowd or a box outside the range. One that takes nothing is ignored if it is
    outside the range itself, or if its class is not exhaustively labelled. (N, M) `mask_ious` take the place of the
    boxes' own, but the ranges of area still go by the boxes.
    """
    low, high = np.array(area_ranges).T[..., None]
    counted = (low <= targets.areas) & (targets.areas <= high) & ~targets.is_crowd
    areas = box_areas(detections.xyxy)
    is_excused = (areas < low) | (high < areas) | np.isin(detections.labels, targets.not_exhaustive_labels)
    outcomes = np.where(is_excused, IGNORED, FALSE_POSITIVE).astype(np.int8)[:, None].repeat(len(min_ious), 1)
    matched_by = np.full((len(area_ranges), len(min_ious), len(targets.labels)), -1)
    for label in np.intersect1d(targets.labels, detections.labels):
        rows, columns = np.flatnonzero(detections.labels == label), np.flatnonzero(targets.labels == label)
        if mask_ious is not None:
            ious = mask_ious[np.ix_(rows, columns)]
        else:
            ious = box_ious(detections.xyxy[rows], targets.xyxy[columns], targets.is_crowd[columns])
        for row in np.flatnonzero(ious.max(1) >= min_ious.min()):
            order = ious[row].argsort(kind="stable")[::-1]  # Of equals, pycocotools takes the last.
            order = order[ious[row, order] >= min_ious.min()]
            near = columns[order]
            fits = (ious[row, order] >= min_ious[:, None]) & ((matched_by[..., near] < 0) | targets.is_crowd[near])
            preference = fits * (1 + counted[:, None, near])
            area, level = preference.any(2).nonzero()
            taken = near[preference.argmax(2)[area, level]]
            matched_by[area, level, taken] = rows[row]
            outcomes[area, level, rows[row]] = np.where(counted[area, taken], TRUE_POSITIVE, IGNORED)
    return Matching(outcomes, counted, matched_by)


def box_ious(detected: np.ndarray, true: np.ndarray, is_crowd: np.ndarray | None = None) -> np.ndarray:
    """(N, M), of xyxy boxes. With a crowd, it is the fraction of the detection that lies inside."""
    from pycocotools.mask import iou

    first, second = (np.hstack([xyxy[:, :2], xyxy[:, 2:].astype(float) - xyxy[:, :2]]) for xyxy in (detected, true))
    crowds = [False] * len(true) if is_crowd is None else is_crowd.tolist()
    return np.reshape(iou(first, second, crowds), (len(detected), len(true)))


def box_areas(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[:, 2:].astype(float) - xyxy[:, :2]).prod(1)
