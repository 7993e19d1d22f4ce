"""Chooses the charts of a page. Each has a line for every run."""

from collections.abc import Iterable, Iterator, Sequence

from vlp.config.metrics import is_fraction
from vlp.modeling.family import family_of
from vlp.report.chart import Chart, Series
from vlp.report.history import History
from vlp.report.losses import chance_loss
from vlp.report.scores import ScoreCurve, main_scores

_MAX_BANDS = 4  # More would hide each other, and the lines.
_MIN_LOGIT_SCALE = 1e-30
_TITLES = {
    "lr": "learning rate",
    "scale": "temperature",
    "grad_norm": "gradient norm, before clipping",
    "samples_per_s": "samples a second",
}


def result_charts(runs: Sequence[History]) -> Iterator[Chart]:
    """Each evaluation's main metric, then the training loss."""
    by_run = [{curve.name: curve for curve in main_scores(run) if curve.points} for run in runs]
    for name in dict.fromkeys(name for curves in by_run for name in curves):
        scored = [curves[name] for curves in by_run if name in curves]
        series = [_score_series(curves.get(name), with_band=len(scored) <= _MAX_BANDS) for curves in by_run]
        chance = _shared(curve.chance.value if curve.chance else None for curve in scored)
        yield Chart(scored[0].title, series, is_fraction(name), chance)
    if trained := [run for run in runs if "loss" in run.curves]:
        chance = _shared(loss[0] if (loss := chance_loss(run)) else None for run in trained)
        yield Chart("training loss", [Series(run.curves.get("loss", [])) for run in runs], chance=chance)


def training_charts(runs: Sequence[History]) -> Iterator[Chart]:
    """The loss's terms, the family's own metrics, and those of the optimiser."""
    loss_terms = {name: name.replace("/", ": ") for run in runs for name in run.curves if name.startswith("loss/")}
    titles = loss_terms if len(loss_terms) > 1 else {}
    for run in runs:
        titles.update(family_of(run.recipe.model).curves)
    for name, title in (titles | _TITLES).items():
        curves = [run.curves.get(name, []) for run in runs]
        if name == "scale":  # The temperature is the inverse of the logit scale.
            curves = [[(step, 1 / scale) for step, scale in curve if scale > _MIN_LOGIT_SCALE] for curve in curves]
        if any(curves):
            yield Chart(title, list(map(Series, curves)))


def _score_series(curve: ScoreCurve | None, with_band: bool) -> Series:
    scores = curve.points if curve else []
    intervals = [(score.step, *score.interval) for score in scores if score.interval and with_band]
    return Series([(score.step, score.value) for score in scores], intervals)


def _shared(chances: Iterable[float | None]) -> float | None:
    """A chart has a chance line only if it holds for all its runs."""
    distinct = set(chances)
    return distinct.pop() if len(distinct) == 1 else None
