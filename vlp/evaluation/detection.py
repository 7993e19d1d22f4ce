"""Detection, with the bare class names as the text: each image's best 100 (box, class) pairs, with no threshold."""

import numpy as np
import torch

from data_pipelines.errors import InputError
from data_pipelines.sample import Collection
from data_pipelines.survey import Seen
from grounding.average_precision import MOST_DETECTIONS, Detected, average_precision
from vlp.evaluation.asking import Asker
from vlp.evaluation.intervals import Estimate, share
from vlp.evaluation.result import Result
from vlp.locator import Answer, pairs

_RESAMPLES = 200


def evaluate(asker: Asker, collection: Collection) -> Result:
    unfit = InputError(f"{collection.name} has no boxes with classes. For phrases, the task is refexp or phrases.")
    if not collection.classes:
        raise unfit
    wordings = asker.locator.split(collection.classes)

    def judge(seen: Seen, answers: list[Answer]) -> tuple[Detected, list[bool]]:
        truth, (corners, scores, labels) = seen.sample.boxes or (), pairs(answers)
        if any(box.label is None for box in truth):
            raise unfit
        best = scores.topk(min(MOST_DETECTIONS, int((scores > 0).sum()))).indices
        found = torch.column_stack([corners[best], scores[best], labels[best]]).numpy()
        claimed, present = set(labels[scores >= asker.threshold].tolist()), {box.label for box in truth}
        return Detected(truth, found), [n in claimed for n in range(len(collection.classes)) if n not in present]

    judged, counts = asker.judged(collection, lambda _: wordings, judge)
    if not (boxes := sum(not box.crowd for one, _ in judged for box in one.truth)):
        raise unfit
    precision, resampled = average_precision([one for one, _ in judged], _RESAMPLES)
    estimates = {"ap": _spread(precision.mean(), resampled.mean(1)), "ap50": _spread(precision[0], resampled[:, 0])}
    if absent := [(image, claimed) for image, (_, own) in enumerate(judged) for claimed in own]:
        images, claims = torch.tensor(absent).T
        estimates["false_boxes"] = share(claims, images)
    protocol = {
        "classes": len(collection.classes),
        "boxes": boxes,
        "texts": len(wordings),
        "threshold": asker.threshold,
    }
    return Result(estimates, counts | protocol)


def _spread(value: float, resampled: np.ndarray) -> Estimate:
    """Centred on the value: resampling loses rare classes, which shifts the mean."""
    low, high = value + np.quantile(resampled, [0.025, 0.975]) - np.median(resampled)
    return Estimate(float(value), max(0.0, float(low)), min(1.0, float(high)))
