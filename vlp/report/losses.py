"""What a run's training loss says: whether it is stuck at chance, has risen, or has not fallen."""

import math
from statistics import fmean
from typing import Literal, NamedTuple

from vlp.modeling.family import family_of
from vlp.report.history import History

MIN_POINTS = 5
_MIN_STEPS, _SEGMENTS = 50, 5
_RELATIVE_TOLERANCE = 0.02
_RISE_FACTOR, _RISE_MARGIN = 1.5, 0.1


class LossFault(NamedTuple):
    """Something that is wrong with the loss, and a sentence that says what."""

    kind: Literal["stuck", "risen", "flat"]
    sentence: str


def can_judge(run: History, name: str) -> bool:
    """Whether a curve is long enough, and past the warm-up."""
    return len(run.curves.get(name, ())) >= MIN_POINTS and run.step >= max(_MIN_STEPS, run.recipe.warmup_steps)


def chance_loss(run: History) -> tuple[float, str] | None:
    """The loss of a model that guesses, with its formula in words."""
    return None if any(run.recipe.loss.added.values()) else family_of(run.recipe.model).chance_loss(run.recipe)


def loss_fault(run: History) -> LossFault | None:
    if family_of(run.recipe.model).has_moving_targets or not can_judge(run, "loss"):
        return None
    values = run.values("loss")
    means = [fmean(values[n * len(values) // _SEGMENTS : (n + 1) * len(values) // _SEGMENTS]) for n in range(_SEGMENTS)]
    first, lowest, now = values[0], min(means), means[-1]
    if (chance := chance_loss(run)) and math.isclose(now, chance[0], rel_tol=_RELATIVE_TOLERANCE):
        return LossFault("stuck", f"The loss is stuck at {now:.2f}, {chance[1]}: the model is guessing.")
    if lowest > 0 and now > _RISE_FACTOR * lowest + _RISE_MARGIN:
        return LossFault("risen", f"The loss has risen from {lowest:.2f} to {now:.2f}.")
    if now >= max(first, means[0]) - _RELATIVE_TOLERANCE * abs(first) and not run.recipe.init:
        return LossFault("flat", f"The loss has not fallen: it began at {first:.2f}, and is {now:.2f}.")
    return None


def has_fallen_since(run: History, step: int) -> bool:
    before = [value for logged_at, value in run.curves.get("loss", ()) if logged_at <= step]
    after = run.values("loss")[len(before) :]
    return bool(before and after) and fmean(after[-MIN_POINTS:]) < fmean(before[-MIN_POINTS:])
