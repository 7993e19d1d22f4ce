"""Pseudo-labels for `vlp label`: a model finds boxes for captions or classes while samples are packed."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from threading import Lock

import torch
from PIL import Image

from data_pipelines.dataset.mapped import MappedDataset
from data_pipelines.errors import UnusableSample
from data_pipelines.files import user_path
from data_pipelines.hashing import stable_hash
from data_pipelines.images.decoding import decode
from data_pipelines.progress import track
from data_pipelines.sample import Dataset, Sample, label_captions
from grounding.labelling.absent_phrases import ABSENT_BELOW, PhrasePool
from grounding.labelling.pseudo_labels import phrases_to_ask, with_class_boxes, with_pseudo_labels, without_boxes
from vlp.encoders.tower import weight_peaks
from vlp.modeling.abilities import Grounds
from vlp.modeling.predictions import Detection

_POOL_SAMPLES = 1000
_RULES = 3  # Raise it when the same input gets other labels, so that a stopped command never mixes the two.


@dataclass
class LabelCounts:
    """Of the images that a labeller has kept."""

    images: int = 0
    empty_images: int = 0
    absent_phrases: int = 0
    boxes: Counter[int | None] = field(default_factory=Counter)
    """By class. None stands for a caption's phrase."""


class PseudoLabeller:
    """Replaces samples' boxes with a teacher's. Pack the data that `for_captions` or `for_classes` returns."""

    fingerprint: int

    def __init__(self, grounder: Grounds, model_name: str, threshold: float | None, precision: str) -> None:
        self._grounder, self._precision = grounder, precision
        self._teacher = shareable_name(model_name)
        self._lock = Lock()
        self._pool = PhrasePool(())
        self._compose = self._keep_empty = False
        self.threshold = self._least_score = grounder.threshold if threshold is None else threshold
        self.classes: Sequence[str] = ()
        self.counts = LabelCounts()

    def for_captions(self, dataset: Dataset, compose: bool) -> Dataset:
        places = islice(dataset.shuffled(), _POOL_SAMPLES)
        total = min(_POOL_SAMPLES, sum(dataset.counts))
        entries = (dataset.read(part, n, n + 1)[0] for part, n in track(places, "Reading captions", total))
        self._pool = PhrasePool(text for entry in entries if isinstance(entry, Sample) for text in entry.captions)
        self._compose = compose
        # A high --threshold makes boxes surer. It must not make absences less sure.
        self._least_score = ABSENT_BELOW * min(self.threshold, self._grounder.threshold)
        self._set_fingerprint()
        return dataset

    def for_classes(self, dataset: Dataset, classes: Sequence[str], keep_empty: bool) -> Dataset:
        self._grounder.split(classes)  # Refuses a name that is too long.
        self.classes, self._keep_empty = classes, keep_empty
        self._set_fingerprint()
        return _WithNewClasses(dataset, classes)

    def _set_fingerprint(self) -> None:
        teacher = self._teacher, weight_peaks(self._grounder.module), self._precision
        options = self.threshold, self._least_score, self._compose, self._keep_empty, list(self.classes)
        self.fingerprint = stable_hash(_RULES, *teacher, *options)

    def __call__(self, samples: Sequence[Sample]) -> list[Sample | UnusableSample]:
        """Many threads decode at once, and one at a time uses the model."""
        prepared = list(map(self._prepared, samples))
        usable = [item for item in prepared if isinstance(item, _Prepared)]
        pixels = [self._grounder.module.preprocess(item.image) for item in usable]
        predictions = []
        if usable:
            with self._lock:
                if not self.classes:
                    for item in usable:
                        item.phrases = self._grounder.fitting(item.phrases)
                sizes, phrases = [item.image.size for item in usable], [item.phrases for item in usable]
                predictions = self._grounder.ground(torch.stack(pixels), sizes, phrases, self._least_score)
        labelled = map(self._labelled, usable, predictions)
        return [next(labelled) if isinstance(item, _Prepared) else item for item in prepared]

    def _prepared(self, sample: Sample) -> "_Prepared | UnusableSample":
        try:
            if self.classes:
                return _Prepared(sample, decode(sample.image), self.classes, ())
            sample.require("captions")
            if not (phrases := phrases_to_ask(sample, self._compose)):
                raise UnusableSample("no object named", sample.captions[0][:200])
            unmentioned = self._pool.unmentioned(sample) if self._least_score else []
            return _Prepared(sample, decode(sample.image), list(dict.fromkeys(phrases + unmentioned)), unmentioned)
        except UnusableSample as error:
            return error

    def _labelled(self, item: "_Prepared", detections: list[Detection]) -> Sample | UnusableSample:
        boxes_by_phrase = defaultdict(list)
        for detection in detections:
            left, top, right, bottom = detection.box
            if detection.score >= self.threshold and min(right - left, bottom - top) >= 1:
                boxes_by_phrase[detection.phrase].append((detection.score, detection.box))
        if self.classes:
            sample = with_class_boxes(item.sample, boxes_by_phrase, self.classes, self._teacher)
        else:
            image = item.image if self._compose else None
            sample = with_pseudo_labels(item.sample, boxes_by_phrase, self._teacher, image)
            not_found = set(item.phrases) - {detection.phrase for detection in detections}
            sample = replace(sample, absent=tuple(phrase for phrase in item.unmentioned if phrase in not_found))
        if not (sample.boxes or self._keep_empty):
            return UnusableSample("no box found", f"none scores {self.threshold:g} or more; try a lower --threshold")
        with self._lock:
            self.counts.images += 1
            self.counts.empty_images += not sample.boxes
            self.counts.absent_phrases += len(sample.absent)
            self.counts.boxes.update(box.label for box in sample.boxes or ())
        return sample


@dataclass
class _Prepared:
    sample: Sample
    image: Image.Image
    phrases: Sequence[str]
    """All that the teacher is asked."""
    unmentioned: Sequence[str]
    """Those that are absent, unless the teacher finds a trace of them."""


class _WithNewClasses(MappedDataset):
    """Without the old classes' labels and boxes, and the captions that were made of their names."""

    def __init__(self, dataset: Dataset, classes: Sequence[str]) -> None:
        super().__init__(dataset)
        self.classes = classes

    def _map(self, sample: Sample, part: int, place: int) -> Sample:
        from_labels = sample.captions == label_captions(sample.label, sample.labels, self._dataset.classes)
        return replace(without_boxes(sample), label=None, captions=() if from_labels else sample.captions)


def shareable_name(model_name: str) -> str:
    """Shards get shared; paths should not."""
    local = user_path(model_name)
    return local.resolve().name if local.exists() else model_name
