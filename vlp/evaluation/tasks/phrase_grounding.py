"""Referring expressions, and the phrases of whole sentences. A hit has an IoU of at least 0.5, in original pixels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from data_pipelines.dataset.scan import ScannedSample
from data_pipelines.errors import InputError
from data_pipelines.sample import Dataset, Sample
from grounding.boxes import MIN_IOU, enclosing, generalised_iou, iou
from grounding.prompts import LabelledPrompt, Prompt, caption_prompts
from vlp.evaluation.evaluators.grounding import GroundingEvaluator, true_boxes
from vlp.evaluation.intervals import Estimate, proportion
from vlp.evaluation.result import Result
from vlp.evaluation.task import Task, TaskData
from vlp.evaluation.tasks.box_mistakes import WorstMistakes, phrase_mistake
from vlp.evaluation.tasks.phrase_threshold import PhraseCounts, best_f1, distinct_phrases, phrase_counts
from vlp.modeling.abilities import Grounds
from vlp.modeling.predictions import ScoredBoxes
from vlp.registry import TASKS

_RECALL_AT = (1, 5, 10)


class PhraseOutcome(NamedTuple):
    """How the model did on one phrase."""

    best_score: float
    hits: dict[str, bool]
    """The main metric first. Empty for an absent phrase."""


class _ScoredImage(NamedTuple):
    outcomes: list[PhraseOutcome]
    captions_not_asked: int
    counts: PhraseCounts | None


def expression_prompts(sample: Sample) -> list[LabelledPrompt]:
    """Each caption that names one box, whole and alone."""
    expressions = []
    for (text, _), phrase_boxes in caption_prompts(sample):
        named = {number for numbers in phrase_boxes for number in numbers}
        if len(named) == 1:
            expressions.append(LabelledPrompt(Prompt.of([text]), [list(named)]))
    return expressions


def referring_expressions(predictor: Grounds, data: TaskData, workers: int) -> Result:
    def hits(ranked: Tensor, targets: Tensor) -> dict[str, bool]:
        overlaps = {"acc50": iou, "acc50_giou": generalised_iou}
        return {name: bool((overlap(ranked[:1], targets) >= MIN_IOU).any()) for name, overlap in overlaps.items()}

    return _evaluate(
        GroundingEvaluator(predictor, workers),
        data.dataset,
        expression_prompts,
        hits,
        "no caption that names exactly one box",
    )


def sentence_phrases(predictor: Grounds, data: TaskData, workers: int) -> Result:
    """Flickr30k Entities' task. A phrase's boxes count each on its own (any box), or as the one around them all."""

    def hits(ranked: Tensor, targets: Tensor) -> dict[str, bool]:
        protocols = {"any_box": targets, "merged_box": enclosing(targets, torch.ones(len(targets), dtype=torch.bool))}
        overlaps = {name: iou(ranked[:, None], boxes) for name, boxes in protocols.items()}
        return {
            f"{name}_r{k}": bool((ious[:k] >= MIN_IOU).any()) for name, ious in overlaps.items() for k in _RECALL_AT
        }

    evaluator = GroundingEvaluator(predictor, workers)
    return _evaluate(evaluator, data.dataset, caption_prompts, hits, "no phrase with a box", data.picks_threshold)


def _evaluate(
    evaluator: GroundingEvaluator,
    dataset: Dataset,
    labelled_prompts: Callable[[Sample], list[LabelledPrompt]],
    hits: Callable[[Tensor, Tensor], dict[str, bool]],
    lack: str,
    picks_threshold: bool = False,
) -> Result:
    """`hits` takes a phrase's (K, 4) predicted boxes, best first, and its (M, 4) true ones, both in xyxy pixels.

    `lack` says in the error what a data set without any labelled prompt is missing.
    """
    worst = WorstMistakes()

    def scored_prompts(sample: Sample) -> list[LabelledPrompt]:
        return [*labelled_prompts(sample), *(LabelledPrompt(Prompt.of([phrase]), [[]]) for phrase in sample.absent)]

    def asked_prompts(sample: Sample) -> list[LabelledPrompt]:
        return scored_prompts(sample) + (distinct_phrases(sample) if picks_threshold else [])

    def prompts_of(sample: Sample) -> list[Prompt]:
        return [labelled_prompt.prompt for labelled_prompt in asked_prompts(sample)]

    def score(item: ScannedSample, predictions: list[ScoredBoxes]) -> _ScoredImage:
        outcomes, captions = [], len(labelled_prompts(item.sample))
        for ((text, spans), named), (xyxy, scores) in zip(scored_prompts(item.sample), predictions, strict=False):
            for (start, end), numbers, phrase_scores in zip(spans, named, scores.T, strict=True):
                best = phrase_scores.topk(min(max(_RECALL_AT), int((phrase_scores > 0).sum()))).indices
                targets, best_score = true_boxes(item, numbers), float(phrase_scores.max())
                phrase_hits = hits(xyxy[best], targets) if numbers else {}
                outcomes.append(PhraseOutcome(best_score, phrase_hits))
                is_right = next(iter(phrase_hits.values())) if numbers else best_score < evaluator.threshold
                if not is_right:
                    worst.add(best_score, phrase_mistake(item, text[start:end], targets, xyxy[best[:1]], best_score))
        counts = None
        if picks_threshold:
            counts = phrase_counts(item.sample, asked_prompts(item.sample)[captions:], predictions[captions:])
        return _ScoredImage(outcomes, len(item.sample.captions) - captions, counts)

    outputs, counts = evaluator.map_samples(dataset, prompts_of, score)
    phrases = [(image, outcome) for image, scored in enumerate(outputs) for outcome in scored.outcomes]
    present = [(image, outcome) for image, outcome in phrases if outcome.hits]
    absent = [(image, outcome) for image, outcome in phrases if not outcome.hits]
    if not present:
        raise InputError(f"{dataset.name} has {lack}. For classes, the task is detection; for sentences, phrases.")
    metrics = list(present[0][1].hits)
    estimates = {name: _hit_rate([(image, outcome.hits[name]) for image, outcome in present]) for name in metrics}
    threshold, picked = evaluator.threshold, dict[str, Any]()
    if picks_threshold:
        best, estimates["f1"] = best_f1([scored.counts for scored in outputs if scored.counts])
        threshold, picked = threshold if best is None else best, {"best_threshold": best}
    if absent:
        false_boxes = [(image, outcome.best_score >= threshold) for image, outcome in absent]
        estimates["false_boxes"] = _hit_rate(false_boxes)
    protocol = {
        **counts,
        "phrases": len(present),
        "absent_phrases": len(absent),
        "captions_not_asked": sum(scored.captions_not_asked for scored in outputs),
        "phrases_past_the_token_limit": sum(outcome.best_score == 0 for _, outcome in phrases),
        "threshold": threshold,
        **picked,
    }
    return Result(estimates, protocol, worst.of_all_ranks())


def _hit_rate(outcomes: Sequence[tuple[int, bool]]) -> Estimate:
    images, hits = map(torch.tensor, zip(*outcomes, strict=True))
    return proportion(hits, images)


TASKS.add("refexp", Task("boxes", {Grounds: referring_expressions}), __name__)
TASKS.add("phrases", Task("boxes", {Grounds: sentence_phrases}), __name__)
