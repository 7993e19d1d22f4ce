"""A line chart as inline SVG, which needs no script and no other file."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from statistics import fmean

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 380, 210, 68, 360, 10, 185
_MOST_POINTS, _MOST_DOTS = 300, 30

Points = Sequence[tuple[float, float]]


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def chart(title: str, lines: Sequence[Points], shares: bool = False) -> str:
    """Line n, which may be empty, has `colour(n)`. With `shares`, the values are shown as percentages."""
    lines = [_thinned(line) for line in lines]
    steps, values = zip(*(point for line in lines for point in line), strict=True)
    last, levels = max(1, *steps), _levels(min(values), max(values))

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / last:.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM + (_TOP - _BOTTOM) * (value - levels[0]) / (levels[-1] - levels[0]):.1f}"

    def marks() -> Iterator[str]:
        for level in levels:
            label = f"{100 * level:.4g}%" if shares else f"{level:,.5g}"
            yield f'<path d="M{_LEFT} {y(level)}H{_RIGHT}" stroke="#e4e4e4"/>'
            yield f'<text x="{_LEFT - 6}" y="{y(level)}" dy="4" text-anchor="end">{label}</text>'
        for step in (step for step in _levels(0, last) if step <= last and step.is_integer()):
            yield f'<text x="{x(step)}" y="{_BOTTOM + 17}" text-anchor="middle">{step:,.0f}</text>'
        for number, line in enumerate(lines):
            points = " ".join(f"{x(step)},{y(value)}" for step, value in line)
            yield f'<polyline points="{points}" fill="none" stroke="{colour(number)}" stroke-width="1.6"/>'
            for step, value in line if len(line) <= _MOST_DOTS else ():
                yield f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5" fill="{colour(number)}"/>'

    drawing = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(marks())}</svg>'
    return f'<div class="chart"><h3>{escape(title)}</h3>{drawing}</div>'


def _thinned(line: Points) -> Points:
    size = -(-len(line) // _MOST_POINTS) or 1
    groups = (line[start : start + size] for start in range(0, len(line), size))
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]


def _levels(low: float, high: float) -> list[float]:
    """A few round numbers that enclose the two."""
    if math.isclose(low, high, rel_tol=1e-3, abs_tol=1e-30):
        margin = abs(low) / 2 if abs(low) > 1e-30 else 1
        low, high = low - margin, high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 5)
    return [n * gap for n in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
