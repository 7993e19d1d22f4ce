"""`vlp eval --watch`: evaluates each checkpoint of a run from a separate job, which only reads what the run writes."""

import json
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from data_pipelines.errors import InputError, explained
from data_pipelines.hashing import stable_hash
from data_pipelines.storage.folders import check_listable, stat_if_there
from data_pipelines.storage.urls import child, file_name, shown
from data_pipelines.streaming.workers import spare_workers
from vlp import ranks
from vlp.config.run_folder import MODEL_NAME, location_of, newest_checkpoints
from vlp.config.trainer_state import read_state
from vlp.evaluation.checkpoint_scores import CheckpointScores, ScoredCheckpoint, read_scores, scores_file, write_scores
from vlp.evaluation.comparison import Comparison, ModelScores
from vlp.hub.folder import CONFIG_NAME
from vlp.model import Model
from vlp.notes import note

T = TypeVar("T")

_POLL_SECONDS = 10.0
_ATTEMPTS = 3


class Watcher:
    """Evaluates a run's checkpoints once each, oldest first, until the run is finished. All ranks must use it."""

    def __init__(self, run: str, comparison: Comparison, precision: str, load: Callable[[str], Model]) -> None:
        self._run, self._comparison, self._load = run, comparison, load
        title, name = _names(comparison, precision)
        self.file = scores_file(run, name)
        self._scores = ranks.on_first(lambda: self._opened_scores(title))
        self._done: set[int] = set()
        """The steps of listed checkpoints that need no second look."""

    def results(self) -> Iterator[tuple[int, ModelScores]]:
        """Each new checkpoint's step and scores, once those are stored."""
        is_waiting = False
        while True:
            is_finished, checkpoints = ranks.on_first(lambda: _listing(self._run))
            self._done &= checkpoints.keys()  # A deleted step may be trained again.
            if (step := min(checkpoints.keys() - self._done, default=None)) is not None:
                self._done.add(step)
                is_waiting = False
                if scored := self._evaluate(step, checkpoints[step]):
                    yield step, scored
            elif is_finished:
                return
            else:
                if not is_waiting:
                    note(f"Waiting for the next checkpoint of {shown(self._run)}.")
                is_waiting = True
                time.sleep(_POLL_SECONDS)  # On every rank, since a collective would time out.

    def _opened_scores(self, title: str) -> CheckpointScores:
        if scores := read_scores(self.file):
            return scores
        write_scores(self.file, scores := CheckpointScores(title=title))  # Now, in case it cannot be written.
        return scores

    def _evaluate(self, step: int, checkpoint: str) -> ModelScores | None:
        """None if it was evaluated by an earlier job, or cannot be read."""
        if not (training := self._read(step, lambda: _training_hash(checkpoint))):
            return None
        earlier = self._scores.steps.get(step)
        if earlier and earlier.training == training:
            return None
        if not (model := self._read(step, lambda: self._load(checkpoint))):
            return None
        scored = self._comparison.run(shown(checkpoint), model, spare_workers(model.device))
        if earlier:  # The run went back, so its later scores are of steps that it has given up.
            self._scores.steps = {number: kept for number, kept in self._scores.steps.items() if number < step}
        self._scores.main_metric = scored.result.main_metric
        self._scores.steps[step] = ScoredCheckpoint(training=training, **scored.result.to_json())
        ranks.on_first(lambda: write_scores(self.file, self._scores))
        return scored

    def _read(self, step: int, read: Callable[[], T]) -> T | None:
        """None on every rank if the checkpoint was deleted under any. One that stays unreadable is an error."""
        for attempt in range(_ATTEMPTS):
            time.sleep(_POLL_SECONDS if attempt else 0)  # A deletion takes time, and a network can fail for a moment.
            value, failure = None, ""
            try:
                value = read()
            except Exception as error:  # Libraries have many ways to say that a file has gone.
                failure = explained(error)
            if not (failure := max(ranks.collect(failure))):
                return value
            if step not in ranks.on_first(lambda: _listing(self._run))[1]:
                note(f"Step {step:,} was deleted before it could be evaluated. train.keep_checkpoints keeps more.")
                return None
        raise InputError(f"The checkpoint of step {step:,} cannot be read: {failure}")


def watched_run(name: str) -> str:
    """The run's path or URL."""
    check_listable(run := location_of(name))
    if not stat_if_there(child(run, "recipe.yaml")):
        raise InputError(f"--watch takes a run that has started, and {shown(name)} has no recipe.yaml.")
    return run


def _listing(run: str) -> tuple[bool, dict[int, str]]:
    """Whether the run is finished, and its committed checkpoints by step."""
    # Asked first, or the last checkpoint could come between the two.
    is_finished = bool(stat_if_there(child(run, f"{MODEL_NAME}/{CONFIG_NAME}")))
    return is_finished, {int(file_name(found).removeprefix("step-")): found for found in newest_checkpoints(run)}


def _training_hash(checkpoint: str) -> str:
    state = read_state(checkpoint)
    sections = [(state.recipe or {}).get(name) for name in ("optim", "loss")]
    changes = [change for change in state.changes if change.startswith("After step")]
    return f"{stable_hash(json.dumps([state.identity, sections, changes], sort_keys=True)):016x}"


def _names(comparison: Comparison, precision: str) -> tuple[str, str]:
    """A title for the report, and a file's name. Data is known by its contents, so it may move."""
    protocols = [
        (
            evaluation.dataset.fingerprint,
            evaluation.settings.model_dump_json(exclude={"data", "images"}, exclude_defaults=True),
        )
        for evaluation in comparison.evaluations
    ]
    key, first = f"{stable_hash(protocols, precision):016x}"[-8:], comparison.evaluations[0]
    task = "suite" if comparison.suite else first.settings.task_name
    data = comparison.suite or first.dataset.name.rstrip("/").rpartition("/")[2]
    return f"{task} on {data} ({key})", f"{task}-{key}"
