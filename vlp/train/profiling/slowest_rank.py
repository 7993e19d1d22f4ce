"""Names the rank that the others wait for, when it is clearly slower than the median in data or in compute."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from vlp.config.advice import change
from vlp.report.findings import SLOWEST_RANK

_MIN_STEPS = 20
_MIN_RATIO = 1.2
_MIN_DELAY_FRACTION, _MIN_DELAY_SECONDS = 0.1, 5.0
_ADVICE = {
    "data": "Check that machine's disk, network and free cores.",
    "compute": "Check whether its device is throttled or shared, or replace the machine.",
}


class RankTimes(NamedTuple):
    """The seconds that one rank took over its recent steps: in all, waiting for data, and computing."""

    host: str
    steps: int
    samples: int
    """Its part of a batch."""
    seconds: float
    data: float
    compute: float


def slowest_rank(times: Sequence[RankTimes], workers: int) -> str | None:
    """A warning, or None. `times` are in the order of the ranks, and each rank has so many loader `workers`."""
    if len(times) < 2 or times[0].steps < _MIN_STEPS:
        return None
    delays = [(delay, rank, part) for part in _ADVICE for delay, rank in _delays(times, part)]
    if not delays:
        return None
    _, rank, part = max(delays)
    slow = times[rank]
    own, usual = (
        1000 * seconds / slow.steps for seconds in (getattr(slow, part), _median_of_others(times, rank, part))
    )
    doing = "waited for data" if part == "data" else "computed"
    others = len({rank for _, rank, _ in delays}) - 1
    also = f" {others:,} more {'rank is' if others == 1 else 'ranks are'} slow too." if others else ""
    more_workers = change("data.workers", max(1, 2 * workers), workers)
    setting = f" If it has cores to spare, try {more_workers}." if part == "data" else ""
    return (
        f"{SLOWEST_RANK} {rank}, on {slow.host}: in the last {slow.steps:,} steps it {doing} for {own:,.0f} ms a step, "
        f"where the others' median is {usual:,.0f} ms.{also} {_ADVICE[part]}{setting}"
    )


def _delays(times: Sequence[RankTimes], part: str) -> list[tuple[float, int]]:
    """The seconds that each clearly slow rank lost, with its number."""
    fewest_samples = max(1, min(own.samples for own in times))
    delays = []
    for rank, own in enumerate(times):
        # A rank with a larger part of the batch may take that much longer.
        expected = _median_of_others(times, rank, part) * max(1, own.samples / fewest_samples)
        taken = getattr(own, part)
        is_costly = taken - expected > max(_MIN_DELAY_FRACTION * own.seconds, _MIN_DELAY_SECONDS)
        if is_costly and taken > _MIN_RATIO * expected:
            delays.append((taken - expected, rank))
    return delays


def _median_of_others(times: Sequence[RankTimes], rank: int, part: str) -> float:
    return median(getattr(other, part) for index, other in enumerate(times) if index != rank)
