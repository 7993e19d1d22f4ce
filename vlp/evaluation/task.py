"""An evaluation task: the data that it needs, and how it scores each ability."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from data_pipelines.sample import Dataset, Field
from data_pipelines.sources.record import Options
from vlp.config.evaluation import EvalSettings
from vlp.evaluation.result import Result


@dataclass(frozen=True)
class TaskData:
    """What a task is run on."""

    settings: EvalSettings
    dataset: Dataset
    templates: Sequence[str] = ()
    caption_on_each_line: bool = False
    """As in CLIP_benchmark's retrieval sets."""
    extra: Any = None
    """What the task's own `open` or `prepare` added, such as a probe's training set."""
    picks_threshold: bool = False
    """Whether `detection` or `phrases` is to score at the threshold with the best F1 on this data."""


TaskScorer = Callable[[Any, TaskData, int], Result]
"""Takes a predictor, the data, and the number of loader workers."""


@dataclass(frozen=True)
class Task:
    """An entry of the task registry."""

    needs: Field | None
    scorers: Mapping[type, TaskScorer]
    """By ability. The first that the model has is used."""
    options: Sequence[str] = ()
    """The keys of `EvalSettings` that apply, beside the common ones."""
    joins_repeated_images: bool = False
    """Whether it needs all the captions of an image in one sample."""
    has_splits: bool = True
    open: Callable[[EvalSettings, Options], TaskData] | None = None
    """For data in a format of its own."""
    prepare: Callable[[TaskData, Options], TaskData] | None = None
    """Checks the opened data, and adds what else the task reads."""
    check: Callable[[Any, TaskData], None] | None = None
    """Refuses a predictor that has the ability but does not fit the data."""
