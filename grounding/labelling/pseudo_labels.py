"""Pseudo-labels: boxes for the phrases of plain captions, from a teacher's detections."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from PIL import Image

from data_pipelines.sample import Box, Sample, Span
from grounding.boxes import iou
from grounding.labelling.candidate_phrases import candidate_groups
from grounding.labelling.composing import composed_phrases
from grounding.prompts import Characters

PhraseDetections = Mapping[str, Sequence[tuple[float, tuple[float, ...]]]]
"""Each phrase's (score, xyxy), best first."""

_SAME_OBJECT = 0.7  # The IoU from which two boxes count as one.
_OF_THE_BEST = 0.5  # A phrase keeps the boxes with at least this fraction of its best score.
_PERSON = "person"


def phrases_to_ask(sample: Sample, compose: bool) -> list[str]:
    spans = ((text, span) for text in sample.captions for group in candidate_groups(text) for span in group)
    phrases = [text[start:end].lower() for text, (start, end) in spans]
    if compose:
        phrases.append(_PERSON)
    return list(dict.fromkeys(phrases))


def with_pseudo_labels(sample: Sample, detections: PhraseDetections, teacher: str, image: Image.Image | None) -> Sample:
    """Given the upright `image`, it also composes phrases, each as one more caption."""
    captions = list(sample.captions)
    boxes: list[Box] = []
    named: dict[str, list[int]] = {}
    for index, text in enumerate(captions):
        for group in candidate_groups(text):
            for (start, end), indices in _best_spans(text, group, detections, boxes).items():
                _add_span(boxes, indices, Span(index, start, end))
                if end == group[-1][1]:  # An earlier word is often an adjective: "the leftmost healthy".
                    named[text[start:end].lower()] = indices
    people = [xyxy for _, xyxy in detections.get(_PERSON, ())]
    if image:
        for name, indices in named.items():
            named_boxes = [boxes[n].xyxy for n in indices]
            of_people = any(_overlaps(xyxy, people, min_iou=0.3) for xyxy in named_boxes)
            for phrase, position in composed_phrases(name, named_boxes, image, of_people):
                _add_span(boxes, [indices[position]], Span(len(captions), 0, len(phrase)))
                captions.append(phrase)
    # No `labels`: beside boxes, they would claim that every class was looked for.
    return replace(
        sample, captions=tuple(captions), boxes=tuple(boxes), labels=None, classes=(), absent=(), boxes_by_model=teacher
    )


def _best_spans(
    text: str, group: list[Characters], detections: PhraseDetections, boxes: list[Box]
) -> dict[Characters, list[int]]:
    """The spans that share no word and no object with a better one, with their boxes' indices. Adds to `boxes`."""
    scored = [(hits[0][0], *span) for span in group if (hits := detections.get(text[slice(*span)].lower()))]
    chosen: dict[Characters, list[int]] = {}
    for best, start, end in sorted(scored, reverse=True):
        if any(start < other_end and other_start < end for other_start, other_end in chosen):
            continue
        kept = [xyxy for score, xyxy in detections[text[start:end].lower()] if score >= _OF_THE_BEST * best]
        if not _overlaps(
            kept[0], [boxes[n].xyxy for indices in chosen.values() for n in indices]
        ):  # "red" beside "cup".
            chosen[start, end] = sorted({_index_of(xyxy, boxes) for xyxy in kept})
    return chosen


def _overlaps(xyxy: Sequence[float], others: Sequence[Sequence[float]], min_iou: float = _SAME_OBJECT) -> bool:
    return bool((iou(torch.tensor(xyxy), torch.tensor(others).view(-1, 4)) >= min_iou).any())


def _index_of(xyxy: tuple[float, ...], boxes: list[Box]) -> int:
    """Adds the box, unless another phrase has found it."""
    overlaps = iou(torch.tensor(xyxy), torch.tensor([box.xyxy for box in boxes]).view(-1, 4))
    if boxes and overlaps.max() >= _SAME_OBJECT:
        return int(overlaps.argmax())
    boxes.append(Box(tuple(round(edge, 2) for edge in xyxy)))
    return len(boxes) - 1


def _add_span(boxes: list[Box], indices: Sequence[int], span: Span) -> None:
    for index in indices:
        boxes[index] = boxes[index]._replace(spans=(*boxes[index].spans, span))
