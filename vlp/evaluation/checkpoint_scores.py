"""The files in a run's evaluations/ folder, in which `vlp eval --watch` keeps each checkpoint's scores."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from data_pipelines.errors import InputError
from data_pipelines.files import parse_versioned_json, versioned_json, versioned_json_pattern
from data_pipelines.outputs import FileKind, writing_file
from data_pipelines.storage import buckets
from data_pipelines.storage.folders import files_under, read_whole, stat_if_there
from data_pipelines.storage.urls import child, is_remote, shown

WATCHED = "checkpoints/"
"""The prefix of their curves in a run's history."""
_FOLDER_NAME, _FORMAT, _VERSION = "evaluations", "vlp-checkpoint-scores", 1
_OPENING = versioned_json_pattern(_FORMAT)
_SCORES_FILE = FileKind.opening_with("a file of checkpoints' scores", _OPENING)


class ScoredCheckpoint(BaseModel):
    """One checkpoint's result, as `vlp eval --json` prints it."""

    training: str
    """A hash of how it was trained, which tells it from another checkpoint of the same step."""
    metrics: dict[str, float | None]
    intervals: dict[str, list[float | None]]
    chance: dict[str, float] = {}
    protocol: dict[str, Any]


class CheckpointScores(BaseModel):
    """One evaluation of a run's checkpoints. Only its own job writes its file, so it needs no lock."""

    title: str
    main_metric: str = ""
    steps: dict[int, ScoredCheckpoint] = {}


def scores_file(run: str, name: str) -> str:
    """Like `run`, it is a path or a URL."""
    return child(run, f"{_FOLDER_NAME}/{name}.json")


def read_scores(file: str) -> CheckpointScores | None:
    """None if there is no such file, or vlp did not write it."""
    if not stat_if_there(file) or not re.match(_OPENING, content := read_whole(file)):
        return None
    try:
        return CheckpointScores.model_validate(parse_versioned_json(content, shown(file), _FORMAT, _VERSION))
    except ValidationError as error:
        raise InputError(f"{shown(file)} is damaged. Delete it to evaluate the checkpoints again.") from error


def write_scores(file: str, scores: CheckpointScores) -> None:
    text = versioned_json(_FORMAT, _VERSION, scores.model_dump(mode="json"))
    try:
        if stat_if_there(file) and not read_scores(file):
            raise InputError(f"{shown(file)} exists, and is not {_SCORES_FILE.name} that vlp wrote. Move it.")
        if is_remote(file):
            buckets.write(file, text.encode())
        else:
            with writing_file(Path(file), _SCORES_FILE) as scratch:
                scratch.write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {shown(file)}, which keeps the scores: {error.strerror or error}.") from error


def all_checkpoint_scores(run: str) -> list[CheckpointScores]:
    """Those of each of the run's evaluations, in the order of their files' names."""
    folder = child(run, _FOLDER_NAME)
    files = [child(folder, name) for name in sorted(files_under(folder)) if name.endswith(".json")]
    return list(filter(None, map(read_scores, files)))
