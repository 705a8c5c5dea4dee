"""A training's curves, laid out for the report's inline SVG."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

WIDTH, HEIGHT = 250, 140  # of the plotting area
_MOST_POINTS = 120


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]  # in the picture's coordinates
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def training_charts(metrics: list[dict[str, Any]]) -> list[Chart]:
    def curve(kind: str, key: str, position: int | None = None) -> list[tuple[float, float]]:
        lines = (line for line in metrics if line["kind"] == kind and key in line)
        points = ((line["step"], line[key] if position is None else line[key][position]) for line in lines)
        return [(step, value) for step, value in points if value is not None]

    steps = [line for line in metrics if line["kind"] == "train"]
    positions = range(len(steps[0]["accuracy_by_position"]) if steps else 0)
    accuracies = {f"position {at + 1}": curve("train", "accuracy_by_position", at) for at in positions}
    charts = [
        line_chart("Held-out acceptance length", {"": curve("validation", "acceptance_length")}, lowest=1),
        line_chart("Loss", {"training": curve("train", "loss"), "held out": curve("validation", "loss")}),
        line_chart("Training accuracy by position", accuracies),
        line_chart("Learning rate", {"": curve("train", "lr")}),
    ]
    return [chart for chart in charts if chart.lines]


def line_chart(title: str, series: dict[str, list[tuple[float, float]]], lowest: float = 0) -> Chart:
    """The axes start at zero and at `lowest`. A long series is averaged over stretches of steps."""
    series = {name: _thinned(points) for name, points in series.items() if points}
    points = [point for each in series.values() for point in each]
    xs = _ticks(max((x for x, _ in points), default=1))
    ys = _ticks(max((y - lowest for _, y in points), default=1))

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
