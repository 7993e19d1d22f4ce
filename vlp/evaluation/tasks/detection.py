"""COCO's detection AP, with the class names as prompts: each image's best 100 (box, class) pairs, with no threshold."""

import numpy as np
import torch

from data_pipelines.dataset.scan import ScannedSample
from data_pipelines.errors import InputError
from grounding.average_precision import MOST_DETECTIONS, ImageDetections, average_precision
from vlp.evaluation.evaluators.grounding import GroundingEvaluator
from vlp.evaluation.intervals import Estimate, proportion
from vlp.evaluation.result import Result
from vlp.evaluation.task import Task, TaskData
from vlp.evaluation.tasks.box_mistakes import DetectionMistakes, WorstMistakes
from vlp.modeling.abilities import Grounds
from vlp.modeling.predictions import ScoredBoxes, box_phrase_pairs
from vlp.registry import TASKS

_RESAMPLES = 200


def evaluate(predictor: Grounds, data: TaskData, workers: int) -> Result:
    dataset = data.dataset
    no_classes = InputError(f"{dataset.name} has no boxes with classes. For phrases, the task is refexp or phrases.")
    if not dataset.classes:
        raise no_classes
    prompts = predictor.split(dataset.classes)
    worst = WorstMistakes()

    def score(item: ScannedSample, predictions: list[ScoredBoxes]) -> tuple[ImageDetections, list[bool]]:
        """The image's detections and, for each class that is absent from it, whether one passes the threshold."""
        targets = item.sample.boxes or ()
        xyxy, scores, labels = box_phrase_pairs(predictions)
        if any(box.label is None for box in targets):
            raise no_classes
        best = scores.topk(min(MOST_DETECTIONS, int((scores > 0).sum()))).indices
        detections = torch.column_stack([xyxy[best], scores[best], labels[best]])
        for severity, mistake in DetectionMistakes(item, dataset.classes, detections, predictor.threshold).worst():
            worst.add(severity, mistake)
        predicted = set(labels[scores >= predictor.threshold].tolist())
        present = {box.label for box in targets}
        false_positives = [label in predicted for label in range(len(dataset.classes)) if label not in present]
        return ImageDetections(targets, detections.numpy()), false_positives

    outputs, counts = GroundingEvaluator(predictor, workers).map_samples(dataset, lambda _: prompts, score)
    per_image = [detected for detected, _ in outputs]
    boxes = sum(not box.crowd for detected in per_image for box in detected.targets)
    if not boxes:
        raise no_classes
    precision, resampled = average_precision(per_image, _RESAMPLES)
    estimates = {
        "ap": _bootstrap_interval(precision.mean(), resampled.mean(1)),
        "ap50": _bootstrap_interval(precision[0], resampled[:, 0]),
    }
    if absent := [(image, flag) for image, (_, flags) in enumerate(outputs) for flag in flags]:
        images, is_false_positive = torch.tensor(absent).T
        estimates["false_boxes"] = proportion(is_false_positive, images)
    protocol = {
        "classes": len(dataset.classes),
        "boxes": boxes,
        "texts": len(prompts),
        "threshold": predictor.threshold,
    }
    return Result(estimates, counts | protocol, worst.of_all_ranks())


def _bootstrap_interval(value: float, resampled: np.ndarray) -> Estimate:
    """Centred on the value: resampling loses rare classes, which shifts the mean."""
    low, high = value + np.quantile(resampled, [0.025, 0.975]) - np.median(resampled)
    return Estimate(float(value), max(0.0, float(low)), min(1.0, float(high)))


TASKS.add("detection", Task("boxes", {Grounds: evaluate}, ("class_names",)), __name__)
