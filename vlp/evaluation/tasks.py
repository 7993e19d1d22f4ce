"""A task on a data set, opened once so that mistakes show before any work is done."""

from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from data_pipelines.collection import open_collection, require_field
from data_pipelines.sample import DEFAULT_TEMPLATE
from data_pipelines.sample import Field as SampleField
from data_pipelines.settings import Settings
from data_pipelines.sources.record import Options
from vlp.evaluation import classification, retrieval
from vlp.evaluation.result import Result
from vlp.model import Model

_NEEDS: dict[str, SampleField] = {"classification": "label", "retrieval": "captions"}


class EvalSettings(Settings):
    task: Literal["classification", "retrieval"]
    data: str
    images: Path | None = None
    split: str | None = None
    templates: list[str] = Field([DEFAULT_TEMPLATE], min_length=1)

    @field_validator("templates")
    @classmethod
    def _have_a_gap(cls, templates: list[str]) -> list[str]:
        if not all("{}" in template for template in templates):
            raise ValueError("each template needs a {} to put the label in")
        return templates


class Evaluation:
    def __init__(self, settings: EvalSettings) -> None:
        self.settings = settings
        self.collection = open_collection(
            settings.data, Options(images=settings.images, split=settings.split, usual_split="test")
        )
        require_field(self.collection, _NEEDS[settings.task], settings.task)

    def run(self, model: Model, workers: int) -> Result:
        if self.settings.task == "classification":
            result = classification.evaluate(model, self.collection, self.settings.templates, workers)
        else:
            result = retrieval.evaluate(model, self.collection, workers)
        return Result(result.metrics, {"task": self.settings.task, "data": self.collection.name, **result.protocol})
