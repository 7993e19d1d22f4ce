"""Picks a threshold on phrase data, by the F1 of what `ground` gives for each phrase alone.

Alone, because an image's captions are full of synonyms, and MDETR would split a box's score among them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_pipelines.sample import Sample
from grounding.average_precision import bootstrap_weights
from grounding.boxes import MIN_IOU
from grounding.detection_matching import (
    ALL_AREAS,
    FALSE_POSITIVE,
    TRUE_POSITIVE,
    ImageDetections,
    TrueBoxes,
    match_detections,
)
from grounding.nms import surviving
from grounding.precision_recall import THRESHOLDS, DetectionCounts, ThresholdCurves, last_passed, passing_counts
from grounding.prompts import LabelledPrompt, Prompt
from vlp.evaluation.intervals import RESAMPLES, Estimate, from_resamples
from vlp.modeling.predictions import ScoredBoxes, box_phrase_pairs


class PhraseCounts(NamedTuple):
    """One image's counts, over all its phrases."""

    positives: np.ndarray
    """(2, thresholds): the false and the true positives at each."""
    boxes: int


def distinct_phrases(sample: Sample) -> list[LabelledPrompt]:
    """A prompt for each, with the boxes that it names in any caption."""
    named: dict[str, list[int]] = {}
    for index, box in enumerate(sample.boxes or ()):
        for phrase in dict.fromkeys(sample.captions[caption][start:end] for caption, start, end in box.spans):
            named.setdefault(phrase, []).append(index)
    return [LabelledPrompt(Prompt.of([phrase]), [indices]) for phrase, indices in named.items()]


def phrase_counts(
    sample: Sample, prompts: Sequence[LabelledPrompt], predictions: Sequence[ScoredBoxes]
) -> PhraseCounts:
    """Each of the prompts is one phrase."""
    histogram = np.zeros((2, len(THRESHOLDS)), np.int32)
    if not prompts:
        return PhraseCounts(histogram, 0)
    named = [indices for _, (indices,) in prompts]
    boxes = [(sample.boxes or ())[index]._replace(label=label) for label, own in enumerate(named) for index in own]
    xyxy, scores, labels = box_phrase_pairs(predictions)
    kept = surviving(xyxy, scores, labels, float(THRESHOLDS[0]))
    detections = ImageDetections(xyxy[kept].numpy(), scores[kept].numpy(), labels[kept].numpy())
    matching = match_detections(detections, TrueBoxes.of_boxes(boxes), [ALL_AREAS], np.array([MIN_IOU]))
    passed = last_passed(detections.scores, THRESHOLDS)
    for outcome in (FALSE_POSITIVE, TRUE_POSITIVE):
        np.add.at(histogram[outcome], passed[matching.outcomes[0, 0] == outcome], 1)
    return PhraseCounts(passing_counts(histogram), int(matching.counted.sum()))


def best_f1(images: Sequence[PhraseCounts]) -> tuple[float | None, Estimate]:
    """The threshold with the best F1, or None if no box is right at any, and that F1."""
    positives, boxes = map(np.array, zip(*images, strict=True))
    by_image = DetectionCounts(positives[:, TRUE_POSITIVE], positives[:, FALSE_POSITIVE], boxes[:, None])
    curves = ThresholdCurves(THRESHOLDS, by_image)  # Only their sum is read, so images can stand for classes.
    threshold, weights = curves.best_threshold, bootstrap_weights(len(images), RESAMPLES)
    false_positives, true_positives = positives[..., 0 if threshold is None else curves.column(threshold)].T @ weights
    return threshold, from_resamples(DetectionCounts(true_positives, false_positives, boxes @ weights).f1)
