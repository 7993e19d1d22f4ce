"""Referring expression segmentation: each caption that names one object is asked alone, and its best mask is scored."""

from typing import NamedTuple

import numpy as np
import torch

from data_pipelines.dataset.scan import ScannedSample
from data_pipelines.errors import InputError
from data_pipelines.fields.masks.run_lengths import area, decode, encode
from data_pipelines.sample import Sample
from grounding.average_precision import bootstrap_weights
from grounding.prompts import Prompt
from vlp.evaluation import intervals
from vlp.evaluation.evaluators.segmentation import map_images
from vlp.evaluation.result import Mistake, Result
from vlp.evaluation.task import TaskData
from vlp.evaluation.tasks.box_mistakes import WorstMistakes
from vlp.evaluation.tasks.phrase_grounding import expression_prompts
from vlp.evaluation.tasks.segmentation.masks import encoded_masks
from vlp.modeling.abilities import Segments
from vlp.modeling.predictions import ScoredMasks, finite

_HEADING = "The masks with the lowest IoU"
_SHOWN_BELOW = 0.9


class _ScoredImage(NamedTuple):
    overlaps: list[tuple[int, int]]
    """The pixels in each expression's intersection and union."""
    captions_not_asked: int
    past_the_token_limit: int


def evaluate(predictor: Segments, data: TaskData, workers: int) -> Result:
    worst = WorstMistakes([_HEADING])

    def prompts_of(sample: Sample) -> list[Prompt]:
        return [expression.prompt for expression in expression_prompts(sample)]

    def score(item: ScannedSample, predictions: list[ScoredMasks]) -> _ScoredImage:
        overlaps, unread = [], 0
        for (prompt, [[number]]), scored in zip(expression_prompts(item.sample), predictions, strict=True):
            true = (item.sample.boxes or ())[number].mask
            assert true
            best_score, best = finite(scored.scores)[:, 0].max(0)
            if best_score > 0:
                (predicted,) = encoded_masks([scored], best[None], item.size)
            else:
                predicted, unread = encode(np.zeros(item.size[::-1], bool)), unread + 1
            intersection = int(np.count_nonzero(decode(predicted) & decode(true)))
            union = max(1, area(predicted) + area(true) - intersection)
            overlaps.append((intersection, union))
            if (iou := intersection / union) < _SHOWN_BELOW:
                note = f"“{prompt.text}”\nThe best mask scores {best_score:.2f}, and has an IoU of {iou:.2f}."
                if not best_score:
                    note = f"“{prompt.text}”\nNo mask: the phrase is past the model's token limit."
                worst.add(-iou, Mistake(item.place, note, (), _HEADING, (true, predicted)))
        return _ScoredImage(overlaps, len(item.sample.captions) - len(overlaps), unread)

    images, counts = map_images(
        data.dataset, workers, lambda images, samples: predictor.score_masks(images, [*map(prompts_of, samples)]), score
    )
    rows = [(number, *overlap) for number, image in enumerate(images) for overlap in image.overlaps]
    if not rows:
        raise InputError(
            f"{data.dataset.name} has no caption that names exactly one mask. "
            "For classes, the task is instance-segmentation or semantic-segmentation."
        )
    image_ids, intersections, unions = np.array(rows).T
    miou = intervals.mean(torch.from_numpy(intersections / unions), torch.from_numpy(image_ids))
    asked, image_ids = np.unique(image_ids, return_inverse=True)
    weights = bootstrap_weights(len(asked), intervals.RESAMPLES)
    shared, joint = (np.bincount(image_ids, pixels) @ weights for pixels in (intersections, unions))
    estimates = {"miou": miou._replace(high=min(1.0, miou.high)), "oiou": intervals.from_resamples(shared / joint)}
    protocol = {
        "phrases": len(rows),
        "captions_not_asked": sum(image.captions_not_asked for image in images),
        "phrases_past_the_token_limit": sum(image.past_the_token_limit for image in images),
    }
    return Result(estimates, counts | protocol, worst.of_all_ranks())
