"""A task on a data set, opened once so that mistakes show before any work is done."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from data_pipelines.collection import require_field
from data_pipelines.errors import InputError
from data_pipelines.sample import DEFAULT_TEMPLATE
from data_pipelines.settings import Settings
from data_pipelines.sources.record import Options
from vlp.evaluation import (
    caption_choice,
    classification,
    detection,
    intervals,
    phrase_grounding,
    probes,
    retrieval,
    robustness,
)
from vlp.evaluation.asking import Asker
from vlp.evaluation.embedding import Embedder
from vlp.evaluation.labelled_sets import open_set
from vlp.evaluation.result import Result
from vlp.model import Model
from vlp.prompts import expanded_templates

_PROBES = ("linear-probe", "knn", "few-shot")
_USUAL_SHOTS = 5
GROUNDING_TASKS = {
    "refexp": phrase_grounding.referring_expressions,
    "phrases": phrase_grounding.sentence_phrases,
    "detection": detection.evaluate,
}


class EvalSettings(Settings):
    task: Literal[
        "classification",
        "retrieval",
        "linear-probe",
        "knn",
        "few-shot",
        "caption-choice",
        "robustness",
        "refexp",
        "phrases",
        "detection",
    ]
    data: str
    images: Path | None = None
    split: str | None = None
    templates: list[str] | None = None
    """By default the data's own, or else the usual one."""
    train_data: str | None = None
    """By default, the training split of `data`."""
    shots: PositiveInt | None = None

    @model_validator(mode="after")
    def _apply_to_the_task(self) -> Self:
        tasks = {"templates": ("classification", "robustness"), "train_data": _PROBES, "shots": ("few-shot",)}
        if self.split and self.task == "caption-choice":
            raise ValueError("caption-choice has no splits")
        for key, fitting in tasks.items():
            if getattr(self, key) and self.task not in fitting:
                raise ValueError(f"{key} applies to {' and '.join(fitting)}, not to {self.task}")
        return self


class Evaluation:
    def __init__(self, settings: EvalSettings) -> None:
        self.settings, task = settings, settings.task
        options = Options(images=settings.images, split=settings.split, usual_split="test")
        if task == "caption-choice":
            self.collection, self._choices = caption_choice.read(settings.data, options)
            return
        self.collection, own_templates, self._caption_on_each_line = open_set(settings.data, options)
        if task in GROUNDING_TASKS:
            require_field(self.collection, "boxes", task)
            return
        require_field(self.collection, "captions" if task == "retrieval" else "label", task)
        if task == "retrieval":
            retrieval.require_own_captions(self.collection)
        self._templates = expanded_templates(settings.templates or own_templates or DEFAULT_TEMPLATE)
        if task in _PROBES:
            self._train = open_set(settings.train_data or settings.data, Options(images=settings.images)).collection
            require_field(self._train, "label", task)
            if self._train.fingerprint == self.collection.fingerprint:
                raise InputError(f"{task} would be fitted on its own test set. Name other images with --train-data.")

    def check(self, model: Model) -> None:
        """Raises if the model lacks the ability."""
        _ = model._locator if self.settings.task in GROUNDING_TASKS else model._dual

    def run(self, model: Model, workers: int) -> Result:
        self.check(model)
        if evaluate := GROUNDING_TASKS.get(self.settings.task):
            result = evaluate(Asker(model._locator, workers), self.collection)
        else:
            result = self._score(Embedder(model, workers))
        protocol = {
            "task": self.settings.task,
            "data": self.collection.name,
            "data_fingerprint": f"{self.collection.fingerprint:016x}",
            **result.protocol,
            "preprocess": model._preprocess.model_dump(mode="json", exclude_none=True),
            "precision": model._precision,
            "intervals": intervals.METHOD,
        }
        return replace(result, protocol=protocol)

    def _score(self, embedder: Embedder) -> Result:
        match self.settings.task:
            case "classification":
                return classification.evaluate(embedder, self.collection, self._templates)
            case "robustness":
                return robustness.evaluate(embedder, self.collection, self._templates)
            case "retrieval":
                return retrieval.evaluate(embedder, self.collection, self._caption_on_each_line)
            case "caption-choice":
                return caption_choice.evaluate(embedder, self.collection, self._choices)
        problem = probes.pose(embedder, self._train, self.collection)
        if self.settings.task == "few-shot":
            return probes.few_shot(problem, self.settings.shots or _USUAL_SHOTS, embedder.model.device)
        if self.settings.task == "knn":
            return probes.nearest_neighbours(problem)
        return probes.linear_probe(problem, embedder.model.device)
