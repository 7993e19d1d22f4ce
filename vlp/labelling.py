"""Pseudo-labels for `vlp label`: a model predicts the boxes of captions' phrases while samples are packed."""

from collections import defaultdict
from collections.abc import Sequence
from threading import Lock

import torch
from PIL import Image

from data_pipelines.errors import UnusableSample
from data_pipelines.files import user_path
from data_pipelines.hashing import stable_hash
from data_pipelines.images.decoding import decode
from data_pipelines.sample import Sample
from grounding.labelling.pseudo_labels import phrases_to_ask, with_pseudo_labels
from vlp.encoders.tower import weight_peaks
from vlp.modeling.abilities import Grounds
from vlp.modeling.predictions import Detection


class PseudoLabeller:
    """Adds a teacher model's boxes to samples. A sample in which it finds none becomes unusable."""

    def __init__(self, grounder: Grounds, model_name: str, threshold: float | None, compose: bool) -> None:
        self._grounder, self._threshold, self._compose = grounder, threshold, compose
        self._lock = Lock()
        self._teacher = shareable_name(model_name)
        self.fingerprint = stable_hash(self._teacher, weight_peaks(grounder.module), threshold, compose)

    def __call__(self, samples: Sequence[Sample]) -> list[Sample | UnusableSample]:
        """Many threads decode at once, and one at a time uses the model."""
        images = list(map(_decoded, samples))
        usable = [
            (sample, image) for sample, image in zip(samples, images, strict=True) if isinstance(image, Image.Image)
        ]
        pixels = [self._grounder.module.preprocess(image) for _, image in usable]
        predictions = []
        if usable:
            with self._lock:
                phrases = [self._grounder.fitting(phrases_to_ask(sample, self._compose)) for sample, _ in usable]
                sizes = [image.size for _, image in usable]
                predictions = self._grounder.ground(torch.stack(pixels), sizes, phrases, self._threshold)
        labelled = (self._labelled(*pair, detections) for pair, detections in zip(usable, predictions, strict=True))
        return [next(labelled) if isinstance(image, Image.Image) else image for image in images]

    def _labelled(self, sample: Sample, image: Image.Image, detections: list[Detection]) -> Sample | UnusableSample:
        boxes_by_phrase = defaultdict(list)
        for detection in detections:
            left, top, right, bottom = detection.box
            if min(right - left, bottom - top) >= 1:
                boxes_by_phrase[detection.phrase].append((detection.score, detection.box))
        sample = with_pseudo_labels(sample, boxes_by_phrase, self._teacher, image if self._compose else None)
        return sample if sample.boxes else UnusableSample("no box found")


def shareable_name(model_name: str) -> str:
    """Shards get shared; paths should not."""
    local = user_path(model_name)
    return local.resolve().name if local.exists() else model_name


def _decoded(sample: Sample) -> Image.Image | UnusableSample:
    try:
        sample.require("captions")
        return decode(sample.image)
    except UnusableSample as error:
        return error
