"""A checkpoint's trainer.json: how far the run has come, and what its report needs."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from data_pipelines.errors import InputError
from data_pipelines.files import parse_versioned_json, versioned_json, versioned_json_pattern
from data_pipelines.outputs import FileKind, writing_file
from data_pipelines.storage.folders import read_whole
from data_pipelines.storage.urls import child, shown
from vlp.config.aliases import with_current_names

STATE_NAME = "trainer.json"
_FORMAT, _VERSION = "vlp-checkpoint", 2
STATE_FILE = FileKind.opening_with("a trainer's state", versioned_json_pattern(_FORMAT))

Count = Annotated[int, Field(ge=0, lt=2**63)]


@dataclass
class TrainerState:
    """All of a run's progress but its weights and its optimiser."""

    identity: dict[str, Any]
    """What a resumed run must share with this one, by recipe key."""
    step: Count = 0
    updates: Count = 0
    """Steps on which the weights moved."""
    bad_samples: Count = 0
    counts: dict[str, Count] = field(default_factory=dict)
    """The sums of the batches' `counts`."""
    loss_scale: float | None = None
    start_scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """At step 0, by evaluation and metric."""
    start_evaluations: dict[str, Any] = field(default_factory=dict)
    awaits_evaluation: bool = False
    """Saved before this step's evaluation, which has not ended."""
    recipe: dict[str, Any] | None = None
    """That of the latest steps, without the secrets in URLs."""
    changes: list[str] = field(default_factory=list)
    """How the recipe of earlier steps differed."""
    wandb_id: str | None = None
    # The rest is only for the report.
    evaluation_changed_at: dict[str, int] = field(default_factory=dict)
    """Scores up to that step were made under other settings."""
    estimates: dict[str, list[tuple[Count, float, float, float]]] = field(default_factory=dict)
    """The step, the value and the ends of the 95% interval of each score, by its name in metrics.jsonl."""
    chance: dict[str, float] = field(default_factory=dict)
    """The score of random guessing, by the same names."""
    bad_causes: dict[str, int] = field(default_factory=dict)
    bad_examples: list[str] = field(default_factory=list)
    skipped_in_evaluations: dict[str, dict[str, int]] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    """Warnings that the trainer printed."""
    pace: str | None = None
    """The latest summary of the throughput and its bottleneck."""


def write_state(path: Path, state: TrainerState) -> None:
    """A checkpoint that has a state already keeps its version, which is that of all its files."""
    file, version = path / STATE_NAME, _VERSION
    if STATE_FILE.owns(file):
        version = parse_versioned_json(file.read_bytes(), file, _FORMAT, _VERSION)["version"]
    with writing_file(file, STATE_FILE) as scratch:
        scratch.write_text(versioned_json(_FORMAT, version, {"state": asdict(state)}), "utf-8")


def read_state(checkpoint: Path | str) -> TrainerState:
    """By its path or URL."""
    file = shown(url := child(str(checkpoint), STATE_NAME))
    try:
        stored = parse_versioned_json(read_whole(url), file, _FORMAT, _VERSION)
        state = TypeAdapter(TrainerState).validate_python(stored["state"])
    except (FileNotFoundError, KeyError, ValidationError) as error:
        raise InputError(f"{file} is missing or damaged.") from error
    if isinstance(lost_spans := stored["state"].get("lost_spans"), int) and lost_spans > 0:  # The first release's.
        state.counts["lost_spans"] = lost_spans
    state.identity = with_current_names(state.identity)
    return state
