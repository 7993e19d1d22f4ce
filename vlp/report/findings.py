"""Warnings about a run: a stuck, rising or spiking loss, falling scores, skipped steps, bad data and a slow rank."""

import re
from collections.abc import Iterator
from statistics import median

from vlp.config.advice import change, lower_lr
from vlp.config.metrics import higher_is_better
from vlp.modeling.family import family_of
from vlp.report.history import EVAL, History
from vlp.report.losses import MIN_POINTS, can_judge, loss_fault
from vlp.report.scores import main_scores
from vlp.report.spikes import find_spikes

SLOWEST_RANK = "The slowest rank is"
"""Opens the line of the throughput's summary that is also a warning."""
# fp16 finds its loss scale by overflowing, and keeps trying larger ones.
_SKIPS_AT_THE_START_OF_FP16, _STEPS_TO_A_SKIP_IN_FP16 = 20, 500
_MAX_BAD_FRACTION = 0.01
_NAMED_SPIKES, _STABLE_BETA2 = 5, 0.95
_CHANGE_OF_TASK = re.compile(r"After step ([\d,]+): (loss\.|data\.|train\.reduced\.)")


def findings(run: History) -> list[str]:
    checks = _loss_warnings, _spike_warnings, _family_warnings, _score_warnings, _skip_warnings, _rank_warnings
    return [warning for check in checks for warning in check(run)]


def all_warnings(run: History) -> list[str]:
    """With those that the trainer printed as it went."""
    return [*findings(run), *run.state.cautions]


def _loss_warnings(run: History) -> Iterator[str]:
    if not (fault := loss_fault(run)):
        return
    if fault.kind == "risen":
        yield f"{fault.sentence} The run may be diverging. Try {lower_lr(run.recipe)}."
    else:
        yield (
            f"{fault.sentence} Check with `vlp inspect DATA --sheet samples.png` that the images fit their "
            f"annotations. If they do, try {lower_lr(run.recipe)}."
        )


def _spike_warnings(run: History) -> Iterator[str]:
    changes = filter(None, map(_CHANGE_OF_TASK.match, run.state.changes))
    breaks = {run.recipe.reduced_steps, *(int(match[1].replace(",", "")) for match in changes)}
    if not (spikes := find_spikes(run.curves.get("loss", []), breaks)):
        return
    largest = sorted(sorted(spikes, key=lambda spike: spike.before - spike.peak)[:_NAMED_SPIKES])
    named = ", ".join(f"step {spike.step:,} (from {spike.before:.3g} to {spike.peak:.3g})" for spike in largest)
    count = f"{len(spikes):,} times, most of all " if len(spikes) > len(largest) else ""
    remedy, betas = lower_lr(run.recipe), run.recipe.optim.betas
    if betas[1] > _STABLE_BETA2:
        remedy += f" or {change('optim.betas', (betas[0], _STABLE_BETA2), betas)}"
    yield (
        f"The loss spiked {count}at {named}. If it has not come back down, or this keeps happening, go on from an "
        f"earlier checkpoint (train.branch_from) with {remedy}."
    )


def _rank_warnings(run: History) -> Iterator[str]:
    return (line for line in (run.state.pace or "").splitlines() if line.startswith(SLOWEST_RANK))


def _family_warnings(run: History) -> Iterator[str]:
    recent = {name: median(run.values(name)[-MIN_POINTS:]) for name in run.curves if can_judge(run, name)}
    return family_of(run.recipe.model).warnings(run.recipe, recent | run.state.counts)


def _score_warnings(run: History) -> Iterator[str]:
    recipe, scores = run.recipe, [curve for curve in main_scores(run) if curve.has_direction]
    for curve in scores:
        now, start = curve.result, curve.start
        if recipe.init and start and now.signed < start.signed and str(now) != str(start):
            verb = "may be" if now.interval and not start.clearly_beats(now) else "is"
            fraction = recipe.result.start_fraction
            yield (
                f"On {curve.evaluation}, the model {verb} worse than its start: {curve.metric} went from {start} to "
                f"{now}. Try {lower_lr(recipe)}, or keep more of the starting weights with "
                f"{change('result.start_fraction', (1 + fraction) / 2, fraction)}."
            )
        elif (peak := curve.peak) and recipe.result.keep != "best":
            moved = "fell" if higher_is_better(curve.metric) else "rose"
            remedy = change("train.steps", peak.step, recipe.train.steps)
            if curve is scores[0] and curve.name.startswith(EVAL):  # The one that result.keep=best goes by.
                remedy = change("result.keep", "best", recipe.result.keep)
            yield (
                f"On {curve.evaluation}, {curve.metric} {moved} from {peak} at step {peak.step:,} to {now}. The "
                f"model may be overfitting. Train on more data, or try {remedy}."
            )


def _skip_warnings(run: History) -> Iterator[str]:
    """About steps that were skipped and samples that were replaced."""
    state, recipe = run.state, run.recipe
    expected_skips = _SKIPS_AT_THE_START_OF_FP16 + state.step / _STEPS_TO_A_SKIP_IN_FP16 if state.loss_scale else 0
    not_finite = run.last_steps_without("grad_norm")
    if (skipped := state.step - state.updates) > expected_skips:
        yield (
            f"{skipped:,} of {state.step:,} steps were skipped, as their gradient was not finite. "
            f"Try {lower_lr(recipe)}."
        )
    elif not_finite and not_finite[-1] > state.step:  # A run that diverges saves no checkpoint to say so.
        yield (
            f"The gradient was not finite at step {not_finite[-1]:,}, the last one logged. The run may have "
            f"diverged. Try {lower_lr(recipe)}."
        )
    if (fraction := state.bad_samples / max(1, state.step * recipe.train.batch_size)) > _MAX_BAD_FRACTION:
        yield (
            f"{fraction:.1%} of the samples were bad, and others took their place. `vlp inspect DATA` names the "
            "causes. To stop a run at this rate, set "
            f"{change('data.max_bad_fraction', _MAX_BAD_FRACTION, recipe.data.max_bad_fraction)}."
        )
