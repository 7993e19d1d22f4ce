"""Runs a model that predicts boxes over a data set, each sample once, however many ranks share the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from data_pipelines.dataset.scan import ScannedSample, scan
from data_pipelines.fields.boxes import clipped
from data_pipelines.progress import track_runs
from data_pipelines.sample import Dataset, Sample
from grounding.prompts import Prompt
from vlp import ranks
from vlp.evaluation.sharing import counts_of, from_all_ranks, local_runs
from vlp.modeling.abilities import Grounds
from vlp.modeling.predictions import ScoredBoxes

T = TypeVar("T")


@dataclass(frozen=True)
class GroundingEvaluator:
    """Scores a data set's candidate boxes, with the work shared among the ranks."""

    predictor: Grounds
    workers: int

    @property
    def threshold(self) -> float:
        return self.predictor.threshold

    def map_samples(
        self,
        dataset: Dataset,
        prompts_of: Callable[[Sample], Sequence[Prompt]],
        score: Callable[[ScannedSample, list[ScoredBoxes]], T],
    ) -> tuple[list[T], dict[str, Any]]:
        """Calls `score` on each sample with its prompts' predictions.

        Returns its outputs from all ranks, in stored order, and the protocol's counts.
        """
        runs = local_runs(dataset, length=16)
        scanned_runs = scan(dataset, runs, "boxes", self.workers, self.predictor.module.preprocess)
        outputs: list[T] = []
        skipped, model_labelled = [], []
        for run in track_runs(scanned_runs, "Finding boxes", runs, ranks.is_first()):
            sizes = [item.size for item in run.seen]
            prompts = [prompts_of(item.sample) for item in run.seen]
            outputs += map(score, run.seen, self.predictor.score_boxes(run.pixels, sizes, prompts))
            skipped += run.bad
            model_labelled += [item.place for item in run.seen if item.sample.boxes_by_model]
        outputs = from_all_ranks(outputs)
        model_labelled = from_all_ranks(model_labelled)
        counts = counts_of(dataset, len(outputs), from_all_ranks(skipped))
        if model_labelled:
            counts["model_labelled_images"] = len(model_labelled)
        return outputs, counts


def true_boxes(item: ScannedSample, numbers: Sequence[int]) -> Tensor:
    """(M, 4) in xyxy pixels: the sample's boxes with these M numbers, clipped to the image."""
    return torch.tensor([clipped((item.sample.boxes or ())[number].xyxy, *item.size) for number in numbers]).float()
