"""The geometry of a line chart, which templates/chart.html draws as inline SVG."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

_MAX_POINTS, _MAX_TICKS = 300, 5
# An axis that fits a tiny change makes it look large.
_MIN_SPAN_OF_FRACTIONS, _MIN_RELATIVE_SPAN = 0.1, 0.1
_TINY = 1e-30

Points = Sequence[tuple[float, float]]


class Series(NamedTuple):
    """One run's curve of (step, value) points. It may be empty."""

    points: Points
    intervals: Sequence[tuple[float, float, float]] = ()
    """(step, low, high)"""


class Line(NamedTuple):
    """A series in a chart's coordinates."""

    points: Points
    band: Points
    """The outline of its intervals."""


class Chart:
    """Lines and axis ticks, in percent of the plot from its top left. So the plot stretches, and its text does not."""

    def __init__(
        self, title: str, series: Sequence[Series], as_percent: bool = False, chance: float | None = None
    ) -> None:
        curves = [_downsampled(points) for points, _ in series]
        bands = [_outline(intervals) for _, intervals in series]
        steps, values = zip(*(point for curve in (*curves, *bands) for point in curve), strict=True)
        last_step = max(1, *steps)
        step_ticks = [step for step in _ticks(0, last_step) if step <= last_step and step.is_integer()]
        value_ticks = _ticks(*_axis_range(values if chance is None else (*values, chance), as_percent))
        low, high = value_ticks[0], value_ticks[-1]

        def x(step: float) -> float:
            return round(100 * step / last_step, 2)

        def y(value: float) -> float:
            return round(100 * (high - value) / (high - low), 2)

        def placed(points: Points) -> Points:
            return [(x(step), y(value)) for step, value in points]

        def shown(value: float) -> str:
            return f"{100 * value:.3g}%" if as_percent else f"{value:,.5g}"

        self.title = title
        self.x_ticks = [(x(step), _shown_step(step, last_step)) for step in step_ticks]
        self.y_ticks = [(y(value), shown(value)) for value in value_ticks]
        self.lines = [Line(placed(curve), placed(band)) for curve, band in zip(curves, bands, strict=True)]
        self.chance = None if chance is None else (y(chance), f"{chance:.1%}" if as_percent else f"{chance:.3g}")


def _downsampled(curve: Points) -> Points:
    """Averages neighbouring points, so that at most `_MAX_POINTS` are left."""
    size = max(1, math.ceil(len(curve) / _MAX_POINTS))
    groups = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def _outline(intervals: Sequence[tuple[float, float, float]]) -> Points:
    lower = _downsampled([(step, low) for step, low, _ in intervals])
    upper = _downsampled([(step, high) for step, _, high in intervals])
    return [*lower, *reversed(upper)]


def _axis_range(values: Sequence[float], are_fractions: bool) -> tuple[float, float]:
    """Widens a narrow range, but neither below 0 nor above 100% unless the values go there."""
    low, high = min(values), max(values)
    size = max(abs(low), abs(high))
    min_span = _MIN_SPAN_OF_FRACTIONS if are_fractions else _MIN_RELATIVE_SPAN * size if size > _TINY else 1
    if high - low >= min_span:
        return low, high
    bottom = (low + high - min_span) / 2
    if low >= 0:
        bottom = max(bottom, 0)
    if are_fractions and high <= 1:
        bottom = min(bottom, 1 - min_span)
    return bottom, bottom + min_span


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers that enclose the range."""
    power = 10.0 ** math.floor(math.log10((high - low) / _MAX_TICKS))
    # Quotients are rounded, or a floating-point error could add a tick at 102%.
    gaps = (power * factor for factor in (1, 2, 5, 10, 20))
    gap = next(gap for gap in gaps if round((high - low) / gap, 9) <= _MAX_TICKS)
    first, last = (round(end / gap, 9) for end in (low, high))
    return [n * gap for n in range(math.floor(first), math.ceil(last) + 1)]


def _shown_step(step: float, last_step: float) -> str:
    """Short enough for six labels on a phone."""
    if step and last_step >= 1e6:
        return f"{step / 1e6:g}M"
    return f"{step / 1e3:g}k" if step and last_step >= 1e4 else f"{step:,.0f}"
