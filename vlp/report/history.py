"""Reads a run's folder: its recipe, state, logged curves and scores so far."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.files import parse_json
from data_pipelines.storage.folders import download, stat_if_there
from data_pipelines.storage.scratch import scratch_folder
from data_pipelines.storage.urls import child, file_name, is_remote, shown
from vlp.config.aliases import current_metric
from vlp.config.recipe import load_recipe
from vlp.config.recipe_files import flattened, without_secrets
from vlp.config.run_folder import CHECKPOINT_NAME, RunFolder, location_of, newest_checkpoints, run_of
from vlp.config.schema import Recipe
from vlp.config.trainer_state import STATE_NAME, TrainerState, read_state
from vlp.config.validation import checked
from vlp.evaluation.checkpoint_scores import score_curves
from vlp.hub.folder import CONFIG_NAME, read_provenance

Curve = list[tuple[int, float]]
"""Steps with their values."""
EVAL = "eval/"
_LARGEST = 1e100


@dataclass(frozen=True)
class History:
    """What a run has logged and saved, as its report shows it."""

    name: str
    recipe: Recipe
    state: TrainerState
    curves: dict[str, Curve]
    """By the names in metrics.jsonl. Values that were not finite are left out."""
    result: dict[str, Any]
    """The provenance of the run's model, once it has one."""

    @staticmethod
    def read(name: Path | str) -> "History":
        """By the path or URL of a run, or of one of its checkpoints."""
        run = location_of(str(name))
        if CHECKPOINT_NAME.fullmatch(file_name(run)) and stat_if_there(child(run, STATE_NAME)):
            run = run_of(run) or run
        if not is_remote(run):
            return History._read(RunFolder(Path(run)))
        with scratch_folder() as scratch:
            try:
                history = History._read(_fetched(run, scratch))
                return replace(history, name=shown(run), curves=history.curves | score_curves(run))
            except InputError as error:
                raise InputError(str(error).replace(str(scratch), shown(run))) from error

    @staticmethod
    def _read(folder: RunFolder) -> "History":
        if not folder.recipe.is_file():
            raise InputError(f"{folder.path} is not a run folder: it has no {folder.recipe.name}.")
        state = next(map(read_state, reversed(folder.checkpoints())), TrainerState({}))
        # recipe.yaml may have been edited since.
        recipe = checked(Recipe, state.recipe) if state.recipe else load_recipe(str(folder.recipe))
        return History.of(folder, recipe, state)

    @staticmethod
    def of(folder: RunFolder, recipe: Recipe, state: TrainerState) -> "History":
        changed_at = dict(state.evaluation_changed_at)
        if result := read_provenance(folder.model) if folder.model.exists() else {}:
            # A finished run can be scored again, and then saves no checkpoint.
            evaluations, start_evaluations = result.get("evaluations", {}), state.start_evaluations
            changed_at |= {
                name: state.step for name, settings in evaluations.items() if settings != start_evaluations.get(name)
            }
            state = replace(state, start_scores=result.get("start_scores", {}))
        curves = _curves(folder.metrics, changed_at) if folder.metrics.exists() else {}
        for name, value in logged(state.start_scores).items():
            if _is_drawable(value):
                curves[name] = [(0, value), *(point for point in curves.get(name, ()) if point[0])]
        curves |= score_curves(folder.location(folder.path))
        return History(folder.shown(folder.path), recipe, state, curves, result)

    @property
    def step(self) -> int:
        return max([self.state.step, *(curve[-1][0] for curve in self.curves.values())])

    @property
    def start_scores(self) -> dict[str, float]:
        return logged(self.state.start_scores)

    @property
    def scored_step(self) -> int:
        """The step of the saved result, or else that of the latest evaluation."""
        latest = max((curve[-1][0] for name, curve in self.curves.items() if name.startswith(EVAL)), default=0)
        return self.result.get("step", latest)

    @property
    def scores(self) -> dict[str, float]:
        if self.result:
            return logged(self.result.get("scores", {}))
        last_points = {name: curve[-1] for name, curve in self.curves.items() if name.startswith(EVAL)}
        return {name: value for name, (step, value) in last_points.items() if step == self.scored_step}

    @property
    def main_scores(self) -> list[str]:
        """The name of each evaluation's first metric."""
        firsts: dict[str, str] = {}
        for name in self.scores:
            firsts.setdefault(evaluation_of(name), name)
        return list(firsts.values())

    @property
    def settings(self) -> dict[str, Any]:
        """The recipe's values by dotted key, without the secrets in URLs."""
        return flattened(without_secrets(self.recipe.model_dump(mode="json", exclude={"out"})))

    def values(self, name: str) -> list[float]:
        return [value for _, value in self.curves.get(name, ())]


def logged(scores: dict[str, dict[str, float]]) -> dict[str, float]:
    """Flattens scores by evaluation and metric to their names in metrics.jsonl, such as `eval/val/top1`."""
    return {logged_name(name, metric): value for name, metrics in scores.items() for metric, value in metrics.items()}


def logged_name(evaluation: str, metric: str) -> str:
    return f"{EVAL}{evaluation}/{current_metric(metric)}"


def evaluation_of(logged_name: str) -> str:
    return logged_name.removeprefix(EVAL).rpartition("/")[0]


def _fetched(run: str, scratch: Path) -> RunFolder:
    """A local copy of the small files that a history is read from."""
    folder = RunFolder(scratch)
    files = [folder.recipe, folder.metrics, folder.model / CONFIG_NAME]
    if newest := next(newest_checkpoints(run), None):
        files.append(folder.checkpoint_folder / file_name(newest) / STATE_NAME)
    for file in files:
        if stat_if_there(url := child(run, file.relative_to(scratch).as_posix())):
            download(url, file)
    return folder


def _curves(path: Path, changed_at: dict[str, int]) -> dict[str, Curve]:
    curves = defaultdict[str, Curve](list)
    with path.open("rb") as file:
        # A last line without its end is still being written.
        for number, text in enumerate((text for text in file if text.endswith(b"\n")), start=1):
            line = parse_json(text, f"{path}: line {number}") if text.strip() else {"step": 0}
            if not isinstance(line, dict) or not (_is_drawable(step := line.pop("step", None)) and step >= 0):
                raise InputError(f"{path}: line {number} has no step.")
            for name, value in {current_metric(name): value for name, value in line.items()}.items():
                outdated = name.startswith(EVAL) and step <= changed_at.get(evaluation_of(name), -1)
                if _is_drawable(value) and not outdated:
                    curves[name].append((step, value))
    return dict(curves)


def _is_drawable(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < _LARGEST
