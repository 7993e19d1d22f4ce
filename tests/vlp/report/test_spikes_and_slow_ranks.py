"""The findings about loss spikes and the slowest rank, on made-up curves and times."""

import math
import random

import pytest

from tests.support import runs
from vlp.config.trainer_state import TrainerState
from vlp.report.findings import findings
from vlp.report.history import History
from vlp.report.spikes import find_spikes
from vlp.train.profiling.slowest_rank import RankTimes, slowest_rank

NOISES = {
    "none": lambda draw: 1,
    "slight": lambda draw: draw.gauss(1, 0.02),
    "strong": lambda draw: draw.gauss(1, 0.2),
    "log-normal": lambda draw: draw.lognormvariate(0, 0.5),
    "exponential": lambda draw: draw.expovariate(1),
    "often zero": lambda draw: max(0, draw.gauss(0.5, 1)),
}


def curve(noise="slight", points=1000, seed=0, added=lambda step: 0):
    draw, steps = random.Random(seed), range(10, 10 * points + 1, 10)
    return [(step, (1 + 8 * math.exp(-step / points)) * NOISES[noise](draw) + added(step)) for step in steps]


def spike_warnings(losses, *overrides, changes=()):
    state = TrainerState({}, step=10_000, updates=10_000, changes=list(changes))
    run = History("run", runs.tiny("train.steps=10000", *overrides), state, {"loss": losses}, {})
    return [warning for warning in findings(run) if "spiked" in warning]


@pytest.mark.parametrize("noise", NOISES)
def test_a_healthy_curve_has_no_spike(noise):
    for seed, points in enumerate([0, 1, 8, 30, 30, 100, 100, 1000, 10_000]):
        assert find_spikes(curve(noise, points, seed)) == []


def test_spikes_are_named_once_each_with_their_steps():
    def added(step):
        return {2000: 1.5, 7000: 1, 7010: 3}.get(step, 0) + (2 * 0.9 ** ((step - 7020) / 10) if step > 7010 else 0)

    (warning,) = spike_warnings(curve("none", added=added))
    assert warning.startswith("The loss spiked at step 2,000 (from 2.13 to 3.58), step 7,000 (from 1.01 to 4.01). ")
    assert [spike.step for spike in find_spikes(curve(added=added))] == [2000, 7000]
    assert [spike.step for spike in find_spikes(curve("strong", added=lambda step: 9 * (step == 10_000)))] == [10_000]


def test_of_many_spikes_the_largest_are_named():
    (warning,) = spike_warnings(curve(added=lambda step: step / 1000 * (step % 1000 == 0 and step > 1000)))
    assert "spiked 9 times, most of all at step 6,000 " in warning and warning.count("(from ") == 5


def test_a_jump_where_the_task_changes_is_no_spike():
    losses = curve(added=lambda step: step > 9000)
    assert "step 9,010" in spike_warnings(losses)[0]
    assert "step 9,010" in spike_warnings(losses, changes=["After step 9,000: optim.lr was 0.001, is 0.1."])[0]
    assert spike_warnings(losses, "train.reduced.image_size=16") == []
    assert spike_warnings(losses, changes=["After step 9,000: loss.contrastive was 1.0, is 2.0."]) == []


def times(*changed, ranks=8, steps=200):
    """Steps of a second. The last ranks have the `changed` values."""
    usual = [RankTimes(f"node-{rank // 4}", steps, 4, steps, 0.01 * steps, 0.5 * steps) for rank in range(ranks)]
    kept = ranks - len(changed)
    return usual[:kept] + [own._replace(**values) for own, values in zip(usual[kept:], changed, strict=True)]


def test_a_clearly_slow_rank_is_named_with_its_host():
    assert slowest_rank(times({"compute": 180}, {"compute": 150}), 4).startswith(
        "The slowest rank is 6, on node-1: in the last 200 steps it computed for 900 ms a step, where the others' "
        "median is 500 ms. 1 more rank is slow too."
    )
    waiting = slowest_rank(times({"data": 80}, ranks=2), 4)
    assert "is 1, on node-0: in the last 200 steps it waited for data for 400 ms" in waiting
    assert waiting.endswith("try data.workers=8 (now 4).")


@pytest.mark.parametrize(
    "measured",
    [
        times({"compute": 112}),
        times({"data": 10}),
        times({"compute": 126, "samples": 5}),
        times(*[{"data": 80}] * 8),
        times({"data": 9}, steps=10),
        times({"data": 80}, ranks=1),
    ],
)
def test_a_small_fair_or_shared_delay_names_no_rank(measured):
    assert slowest_rank(measured, 4) is None
