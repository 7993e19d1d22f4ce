"""A data set in which the samples that fail a rule read as skipped, so that packing it leaves them out."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from data_pipelines.dataset.mapped import MappedDataset
from data_pipelines.dataset.scan import ScannedRun, ScannedSample, scan
from data_pipelines.hashing import content_hash, stable_hash
from data_pipelines.progress import track_runs
from data_pipelines.sample import BadSample, Dataset, Sample, stored_runs
from data_pipelines.transforms.preprocess import Preprocess

_CAUSES = ("", "small image", "elongated image", "caption length", "low score", "duplicate image")


class Scorer(NamedTuple):
    """The image-text similarity of CLIP-score filtering, and the least score that a caption may have."""

    preprocess: Preprocess
    similarities: Callable[[Tensor, list[tuple[str, ...]]], list[float]]
    """From (n, H, W, 3) pixels and each image's captions, to the cosine of each caption in turn."""
    least: float


@dataclass(frozen=True)
class Rules:
    """The thresholds of `vlp filter`."""

    min_side: int = 0
    max_aspect: float | None = None
    min_characters: int = 0
    max_characters: int | None = None
    unique: bool = False
    scorer: Scorer | None = None

    def apply(self, scanned: ScannedSample, scores: list[float]) -> tuple[str, list[int]]:
        """The cause for dropping the sample, if there is one, and the numbers of the captions that stay."""
        short, long = sorted(scanned.size)
        if short < self.min_side:
            return "small image", []
        if self.max_aspect and long > self.max_aspect * short:
            return "elongated image", []
        if not _has_written_captions(scanned.sample):
            return "", list(range(len(scanned.sample.captions)))
        lengths = enumerate(map(len, scanned.sample.captions))
        fitting = [n for n, length in lengths if self.min_characters <= length <= (self.max_characters or length)]
        kept = [number for number in fitting if not self.scorer or scores[number] >= self.scorer.least]
        if kept or scanned.sample.queries:
            return "", kept
        return ("low score" if fitting else "caption length"), []


class Filtered(MappedDataset):
    """A view of a data set in which samples that fail the rules read as `BadSample`."""

    def __init__(self, dataset: Dataset, rules: Rules, workers: int) -> None:
        super().__init__(dataset)
        self._causes = np.zeros(self._part_starts[-1], np.uint8)
        self._kept_captions: dict[int, list[int]] = {}
        places = array("q")
        hashes = array("q")
        dropped_captions = array("q")
        for place, scanned, scores in self._scored(rules.scorer, workers):
            cause, kept = rules.apply(scanned, scores)
            self._causes[place] = _CAUSES.index(cause)
            if not cause:
                places.append(place)
                hashes.append(scanned.image_hash)
                dropped_captions.append(len(scanned.sample.captions) - len(kept))
                if dropped_captions[-1]:
                    self._kept_captions[place] = kept
        if rules.unique:  # Last, so that of the copies that pass the other rules, one stays.
            _, first_copies = np.unique(hashes, return_index=True)
            self._causes[np.delete(places, first_copies)] = _CAUSES.index("duplicate image")
        self.dropped_captions = int(np.asarray(dropped_captions)[self._causes[np.asarray(places)] == 0].sum())
        """Those of samples that stay."""
        verdicts = content_hash(self._causes.tobytes()), self._kept_captions
        self.fingerprint = stable_hash(dataset.fingerprint, *verdicts)

    def _map(self, sample: Sample, part: int, place: int) -> Sample | BadSample:
        if self._causes[place]:
            return BadSample(self.locate(part, sample.key), _CAUSES[self._causes[place]])
        return _with_only_captions(sample, self._kept_captions[place]) if place in self._kept_captions else sample

    def _scored(self, scorer: Scorer | None, workers: int) -> Iterator[tuple[int, ScannedSample, list[float]]]:
        """Each usable sample, with its place in stored order and a score for each caption."""
        runs = list(stored_runs(self._dataset))
        scanned_runs = scan(self._dataset, runs, "its main field", workers, scorer.preprocess if scorer else None)
        for (part, start, _), run in zip(runs, track_runs(scanned_runs, "Filtering", runs), strict=True):
            scores = iter(_scores(run, scorer))
            for place, entry in enumerate(run.entries, self._part_starts[part] + start):
                if isinstance(entry, ScannedSample):
                    yield place, entry, list(islice(scores, len(entry.sample.captions)))


def _has_written_captions(sample: Sample) -> bool:
    """Those of detection data are made from its class names, and say nothing about the worth of its boxes."""
    return bool(sample.captions) and (sample.boxes is None or sample.labels is None)


def _with_only_captions(sample: Sample, captions: list[int]) -> Sample:
    """Keeps the captions with these indices, and drops any box that then has neither a span nor a label."""
    sample = sample.keeping_captions(captions)
    return replace(sample, boxes=sample.boxes and tuple(b for b in sample.boxes if b.spans or b.label is not None))


def _scores(run: ScannedRun, scorer: Scorer | None) -> list[float]:
    captions = [scanned.sample.captions for scanned in run.seen]
    if not scorer or not any(captions):
        return []
    return scorer.similarities(run.pixels[[bool(texts) for texts in captions]], list(filter(None, captions)))
