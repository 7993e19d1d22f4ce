"""Asks a grounding model about a whole collection, each sample once, however many ranks share the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from data_pipelines.boxes import clipped
from data_pipelines.progress import track
from data_pipelines.sample import Collection, Sample
from data_pipelines.survey import Seen, survey
from data_pipelines.wording import Wording
from vlp import ranks
from vlp.evaluation.sharing import counts_of, from_all_ranks, own_runs
from vlp.locator import Answer, Locator

T = TypeVar("T")


@dataclass(frozen=True)
class Asker:
    locator: Locator
    workers: int

    @property
    def threshold(self) -> float:
        return self.locator.method.settings.threshold

    def judged(
        self,
        collection: Collection,
        ask: Callable[[Sample], Sequence[Wording]],
        judge: Callable[[Seen, list[Answer]], T],
    ) -> tuple[list[T], dict[str, Any]]:
        """What `judge` makes of the answers to each sample's texts, in stored order, and the protocol's counts."""
        own = own_runs(collection, length=16)
        surveyed = survey(collection, own, "boxes", self.workers, self.locator.method.preprocess)
        verdicts, skipped, by_model = list[T](), [], []
        for run in track(surveyed, "Finding boxes", len(own), ranks.is_first()):
            answers = self.locator.answer(run.pixels, [s.size for s in run.seen], [ask(s.sample) for s in run.seen])
            verdicts += map(judge, run.seen, answers)
            skipped += run.bad
            by_model += [seen.place for seen in run.seen if seen.sample.boxes_by_model]
        verdicts, by_model = from_all_ranks(verdicts), from_all_ranks(by_model)
        counts = counts_of(collection, len(verdicts), from_all_ranks(skipped))
        return verdicts, counts | ({"model_labelled_images": len(by_model)} if by_model else {})


def true_corners(seen: Seen, numbers: Sequence[int]) -> Tensor:
    """(M, 4), of the sample's boxes with these numbers."""
    return torch.tensor([clipped((seen.sample.boxes or ())[number].corners, *seen.size) for number in numbers]).float()
