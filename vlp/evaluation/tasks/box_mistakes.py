"""The worst mistakes of a model that predicts boxes, each with the boxes that show it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from data_pipelines.dataset.scan import ScannedSample
from data_pipelines.fields.box_drawing import predicted_box, true_box
from grounding.boxes import MIN_IOU, intersection_area, iou
from vlp.evaluation.result import Mistake
from vlp.evaluation.sharing import from_all_ranks

WRONG, MISSED, FALSE = "The most confident wrong boxes", "The largest missed boxes", "The most confident false boxes"
"""The headings under which a report shows them."""
_SHOWN_PER_HEADING = 12
_NEARBY_IOU = 0.1


class WorstMistakes:
    """Keeps only the worst few mistakes of each heading, however large the data set is."""

    def __init__(self) -> None:
        self._worst: dict[str, list[tuple[float, Mistake]]] = {WRONG: [], MISSED: [], FALSE: []}

    def add(self, severity: float, mistake: Mistake) -> None:
        self._worst[mistake.heading] = _worst_of([*self._worst[mistake.heading], (severity, mistake)])

    def of_all_ranks(self) -> list[Mistake]:
        """Every rank must call it. The result does not depend on their number."""
        return [mistake for worst in self._worst.values() for _, mistake in _worst_of(from_all_ranks(worst))]


def _worst_of(mistakes: list[tuple[float, Mistake]]) -> list[tuple[float, Mistake]]:
    """Of equals, the first in stored order."""
    return sorted(mistakes, key=lambda entry: -entry[0])[:_SHOWN_PER_HEADING]


def phrase_mistake(item: ScannedSample, phrase: str, targets: Tensor, best: Tensor, score: float) -> Mistake:
    """From the phrase's (M, 4) true boxes, and its best predicted one as (1, 4), or (0, 4) if there is none.

    With no true box, the phrase is an absent one.
    """
    boxes = [predicted_box("", xyxy, score) for xyxy in best.tolist()]
    boxes += [true_box("true", xyxy) for xyxy in targets.tolist()]
    if not len(best):
        outcome = "No box: the phrase is past the model's token limit."
    elif not len(targets):
        outcome = f"It is absent, but a box scores {score:.2f}."
    else:
        outcome = f"The best box scores {score:.2f}, and has an IoU of {iou(best, targets).max():.3g}."
    return Mistake(item.place, f"“{phrase}”\n{outcome}", boxes, WRONG if len(targets) else FALSE)


class DetectionMistakes:
    """One image's missed and false boxes at a threshold, matched as COCO does for AP50."""

    def __init__(self, item: ScannedSample, names: Sequence[str], detections: Tensor, threshold: float) -> None:
        """`detections` is (N, 6), best first: xyxy, score and class."""
        targets = item.sample.boxes or ()
        self._item, self._names, self._threshold = item, names, threshold
        self._xyxy, self._scores, self._labels = detections[:, :4], detections[:, 4], detections[:, 5].long()
        self._true_xyxy = torch.tensor([box.xyxy for box in targets]).float().view(-1, 4)
        self._true_labels = torch.tensor([box.label for box in targets]).long()
        self._is_crowd = torch.tensor([box.crowd for box in targets]).bool()
        self._ious = iou(self._xyxy[:, None], self._true_xyxy) * ~self._is_crowd
        self._same_class = self._labels[:, None] == self._true_labels
        self._missed, self._false = self._unmatched()

    def worst(self) -> Iterator[tuple[float, Mistake]]:
        """The largest missed box with its fraction of the image, and the most confident false box with its score."""
        if self._missed:
            areas = (self._true_xyxy[:, 2:] - self._true_xyxy[:, :2]).prod(1).tolist()
            target = max(self._missed, key=areas.__getitem__)
            yield areas[target] / (self._item.size[0] * self._item.size[1]), self._missed_box(target)
        if self._false:
            yield float(self._scores[self._false[0]]), self._false_box(self._false[0])

    def _unmatched(self) -> tuple[list[int], list[int]]:
        """The true boxes and the detections that are left when each detection, best first, takes a true box."""
        areas = intersection_area(self._xyxy, self._xyxy)[:, None]
        is_inside = intersection_area(self._xyxy[:, None], self._true_xyxy) >= MIN_IOU * areas
        on_crowd = (is_inside & self._same_class & self._is_crowd).any(1).tolist()
        passing = (self._ious * self._same_class)[self._scores >= self._threshold].tolist()
        missed, false = (~self._is_crowd).nonzero()[:, 0].tolist(), []
        for detection, ious in enumerate(passing):
            target = max(missed, key=ious.__getitem__, default=None)
            if target is not None and ious[target] >= MIN_IOU:
                missed.remove(target)
            elif not on_crowd[detection]:
                false.append(detection)
        return missed, false

    def _missed_box(self, target: int) -> Mistake:
        ious, same_class = self._ious[:, target], self._same_class[:, target]
        passes, fits = self._scores >= self._threshold, ious >= MIN_IOU
        causes = [
            (same_class & fits & ~passes, "Its box scores {score:.3g}, under the threshold."),
            (~same_class & fits & passes, "Taken for: {name}."),
            (same_class & fits & passes, "The box on it counts for another one."),
            (same_class & (ious >= _NEARBY_IOU), "The best box near it has an IoU of only {iou:.3g}."),
        ]
        for candidates, cause in causes:
            if candidates.any():
                detection = int(candidates.nonzero()[0])
                name, score = self._name(self._labels[detection]), self._scores[detection]
                cause = cause.format(name=name, score=score, iou=ious[detection])
                return self._mistake(MISSED, self._true_labels[target], cause, detection, target)
        return self._mistake(MISSED, self._true_labels[target], "No box of this class is near it.", None, target)

    def _false_box(self, detection: int) -> Mistake:
        ious, same_class = self._ious[detection], self._same_class[detection]
        causes = [
            (same_class & (ious >= MIN_IOU), "It is a second box on the same object."),
            (~same_class & (ious >= MIN_IOU), "The true class is: {name}."),
            (same_class & (ious >= _NEARBY_IOU), "Its IoU with the true box is only {iou:.3g}."),
        ]
        for candidates, cause in causes:
            if candidates.any():
                target = int((ious * candidates).argmax())
                cause = cause.format(name=self._name(self._true_labels[target]), iou=ious[target])
                return self._mistake(FALSE, self._labels[detection], cause, detection, target)
        return self._mistake(FALSE, self._labels[detection], "No true box of this class is near it.", detection, None)

    def _mistake(self, heading: str, label: Tensor, cause: str, detection: int | None, target: int | None) -> Mistake:
        boxes = []
        if detection is not None:
            name, score = self._name(self._labels[detection]), float(self._scores[detection])
            boxes.append(predicted_box(name, self._xyxy[detection].tolist(), score))
        if target is not None:
            boxes.append(true_box(self._name(self._true_labels[target]), self._true_xyxy[target].tolist()))
        title = f"{'Missed' if heading == MISSED else 'False'}: {self._name(label)}"
        totals = f"{len(self._missed)} of {int((~self._is_crowd).sum())} missed, {len(self._false)} false"
        return Mistake(self._item.place, f"{title}. {cause}\nIn the whole image: {totals}.", boxes, heading)

    def _name(self, label: Tensor) -> str:
        return self._names[int(label)]
