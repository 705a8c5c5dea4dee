"""Curves, laid out for the report's inline SVG."""

import math
from dataclasses import dataclass
from statistics import fmean

WIDTH, HEIGHT = 250, 140  # of the plotting area
_MOST_POINTS = 120


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]  # in the picture's coordinates
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(title: str, series: dict[str, list[tuple[float, float]]], lowest: float = 0) -> Chart:
    """The axes start at zero and at `lowest`. A long series is averaged over stretches of steps."""
    series = {name: _thinned(points) for name, points in series.items() if points}
    points = [point for each in series.values() for point in each]
    xs, ys = (
        _ticks(max((x for x, _ in points), default=1)),
        _ticks(max((y - lowest for _, y in points), default=1)),
    )

    def across(x: float) -> float:
        return round(WIDTH * x / xs[-1], 1)

    def down(y: float) -> float:
        return round(HEIGHT * (1 - y / ys[-1]), 1)

    return Chart(
        title,
        {name: [(across(x), down(y - lowest)) for x, y in each] for name, each in series.items()},
        [(across(x), f"{x:,.0f}") for x in xs if x == int(x)],
        [(down(y), f"{y + lowest:.9g}") for y in ys],
    )


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    size = math.ceil(len(points) / _MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in each), fmean(y for _, y in each)) for each in stretches]


def _ticks(highest: float) -> list[float]:
    """Round numbers from zero to at least `highest`."""
    highest = highest if highest > 0 else 1
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(factor * power for factor in (1, 2, 5, 10) if highest / (factor * power) <= 5)
    return [index * step for index in range(math.ceil(highest / step) + 1)]
