"""A run's scores with their intervals and chance levels, and the rule for when two scores differ."""

from dataclasses import dataclass

from vlp.config.metrics import is_declared, is_fraction, shown_interval, shown_score, signed_score
from vlp.evaluation.checkpoint_scores import WATCHED
from vlp.report.history import EVAL, History

CLEAR_DIFFERENCE = 0.03
"""For scores without an interval, as older runs stored them."""


@dataclass(frozen=True)
class Score:
    """A metric's value at one step, with its 95% interval if the run kept that."""

    metric: str
    step: int
    value: float
    interval: tuple[float, float] | None = None

    def __str__(self) -> str:
        return shown_score(self.metric, self.value)

    @property
    def shown_interval(self) -> str:
        return shown_interval(self.metric, *self.interval) if self.interval else ""

    @property
    def signed(self) -> float:
        return signed_score(self.metric, self.value)

    def clearly_beats(self, other: "Score") -> bool:
        """Whether it is better, and each of the two lies outside the other's interval."""
        if not (self.interval or other.interval):
            return self.signed > other.signed + CLEAR_DIFFERENCE
        return self.signed > other.signed and not (self._allows(other.value) or other._allows(self.value))

    def _allows(self, value: float) -> bool:
        return self.interval is not None and self.interval[0] <= value <= self.interval[1]


@dataclass(frozen=True)
class ScoreCurve:
    """One metric of one evaluation, over a run."""

    name: str
    """As in `History.curves`."""
    points: list[Score]
    result: Score
    """That of the saved model, or else the latest."""
    chance: Score | None

    @property
    def title(self) -> str:
        return self.name.removeprefix(WATCHED if self.name.startswith(WATCHED) else EVAL)

    @property
    def evaluation(self) -> str:
        return self.title.rpartition("/")[0]

    @property
    def metric(self) -> str:
        return self.result.metric

    @property
    def start(self) -> Score | None:
        return next((score for score in self.points if score.step == 0), None)

    @property
    def has_direction(self) -> bool:
        """Not so for the metric of a plugin that is not installed here."""
        return is_declared(self.metric)

    @property
    def is_trivial(self) -> bool:
        """Whether guessing scores 100%, as it does with one class."""
        return self.chance is not None and self.chance.value == 1 and is_fraction(self.metric)

    @property
    def peak(self) -> Score | None:
        """The best score, if it came during training and the result has clearly fallen from it."""
        best = max(self.points, key=lambda score: score.signed, default=self.result)
        has_fallen = best.clearly_beats(self.result) and best.signed > self.result.signed + CLEAR_DIFFERENCE
        return best if has_fallen and 0 < best.step < self.result.step else None


def all_scores(run: History) -> list[ScoreCurve]:
    """Every metric of the run's own evaluations, then the main metric of each `vlp eval --watch`."""
    results = {name: (run.scored_step, value) for name, value in run.scores.items()}
    results |= {name: curve[-1] for name, curve in run.curves.items() if name.startswith(WATCHED)}
    return [_score_curve(run, name, result) for name, result in results.items()]


def main_scores(run: History) -> list[ScoreCurve]:
    """The first metric of each evaluation."""
    firsts: dict[str, ScoreCurve] = {}
    for curve in all_scores(run):
        firsts.setdefault(curve.name.rpartition("/")[0], curve)
    return list(firsts.values())


def _score_curve(run: History, name: str, result: tuple[int, float]) -> ScoreCurve:
    metric = name.rpartition("/")[2]
    # By value too: one step can be scored twice, with averaged weights or on other data.
    intervals = {(step, value): (low, high) for step, value, low, high in run.estimates(name)}

    def score(point: tuple[int, float]) -> Score:
        return Score(metric, *point, intervals.get(point))

    chance = run.chance(name)
    points = list(map(score, run.curves.get(name, ())))
    return ScoreCurve(name, points, score(result), None if chance is None else Score(metric, 0, chance))
