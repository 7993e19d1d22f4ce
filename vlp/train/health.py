"""Stops a run that is going wrong. Every rank reads the same sums, so all stop at the same step."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from itertools import islice

from data_pipelines.progress import console, one_line
from data_pipelines.sample import BadSample, count_by_cause
from vlp import ranks
from vlp.config.advice import change, lower_lr
from vlp.config.schema import Recipe
from vlp.config.trainer_state import TrainerState
from vlp.train.logs.reporting import say

_RECENT_STEPS, _MIN_SAMPLES = 100, 1000
_REMEMBERED_NAMES, _EXAMPLES = 10_000, 5
# fp16 finds its loss scale by overflowing, up to some 20 times.
_MAX_SKIPS, _MAX_SKIPS_IN_FP16 = 10, 40


class BadSamples:
    """Counts the unreadable samples that the loader replaced, and says when they pass data.max_bad_fraction."""

    def __init__(self, recipe: Recipe, state: TrainerState) -> None:
        self._state = state
        self._limit, self._batch_size = recipe.data.max_bad_fraction, recipe.train.batch_size
        self._recent: deque[int] = deque(maxlen=max(_RECENT_STEPS, -(-_MIN_SAMPLES // self._batch_size)))
        self._causes = Counter[str]()
        self._named: dict[BadSample, None] = {}

    def name(self, replaced: Sequence[BadSample]) -> None:
        """Prints the samples that this rank replaced. One that was printed not long ago is only counted."""
        for bad in replaced:
            self._causes[bad.cause] += 1
            if bad not in self._named:
                console.print(one_line(f"Replaced {bad}"))
                self._named[bad] = None
                if len(self._named) > _REMEMBERED_NAMES:
                    del self._named[next(iter(self._named))]

    def problem_after(self, count: int) -> str | None:
        """A reason to stop, or None. `count` is the step's bad samples, over all ranks."""
        self._recent.append(count)
        bad = sum(self._recent)
        total = len(self._recent) * self._batch_size
        if bad <= self._limit * max(total, _MIN_SAMPLES):
            return None
        higher_limit = min(1.0, float(f"{2 * bad / total:.1g}"))
        return (
            f"{bad:,} of the last {total:,} samples were bad (so far: {self.summary()}). Mend the data (`vlp inspect` "
            f"helps), or allow them with {change('data.max_bad_fraction', higher_limit, self._limit)}, and run again."
        )

    def summary(self) -> str:
        """All ranks must call this."""
        self.note_in_state()
        return count_by_cause(Counter(self._state.bad_causes))

    def note_in_state(self) -> None:
        """Adds every rank's causes and examples to the trainer's state. All ranks must call this."""
        causes = Counter(self._state.bad_causes)
        examples = self._state.bad_examples
        for rank_causes, rank_examples in ranks.collect((self._causes, list(map(str, islice(self._named, _EXAMPLES))))):
            causes += rank_causes
            examples = [*examples, *rank_examples]
        self._causes.clear()
        self._state.bad_causes = dict(causes)
        self._state.bad_examples = list(dict.fromkeys(examples))[:_EXAMPLES]


class SkippedSteps:
    """Counts consecutive steps with a non-finite gradient, and says when the run has diverged."""

    def __init__(self, recipe: Recipe, fp16: bool) -> None:
        self._last_step = recipe.train.steps
        self._remedy = lower_lr(recipe)
        if fp16:
            self._remedy += f" or {change('train.precision', 'fp32', 'fp16')}"
        self._fp16 = fp16
        self._limit = _MAX_SKIPS_IN_FP16 if fp16 else _MAX_SKIPS
        self.in_a_row = 0

    def problem_after(self, step: int, loss: float, gradient_norm: float) -> str | None:
        self.in_a_row = 0 if math.isfinite(gradient_norm) else self.in_a_row + 1
        culprit = "gradient" if math.isfinite(loss) else "loss"
        remedy = f" If that keeps happening, try {self._remedy}." if self.in_a_row == 1 else ""
        if self.in_a_row and self._fp16 and culprit == "gradient":  # Routine: that is how the scale is found.
            say(f"Step {step:,} was skipped to lower fp16's loss scale.{remedy}")
        elif self.in_a_row:
            say(f"Warning: step {step:,} was skipped, because its {culprit} is not finite.{remedy}")
        if self.in_a_row < self._limit and not (step == self._last_step and self.in_a_row > 1 and culprit == "loss"):
            return None
        return f"The {culprit} was not finite for {self.in_a_row} steps in a row, up to step {step:,}."

    @property
    def advice(self) -> str:
        """For a run that has diverged."""
        return (
            f"Run again with {self._remedy}. If its first step fails too, the newest checkpoint had already diverged: "
            "delete that one."
        )
