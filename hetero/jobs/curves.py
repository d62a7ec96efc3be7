"""The loss and the metrics of a training run as SVG: a panel for each, by step."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

CURVES = "curves.svg"

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 720, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 24, 34, 40
_COLOURS = {"training": "#2563eb", "validation": "#c2410c"}
_MOST_POINTS = 400


class Smoothed:
    """Means over runs of steps, whose length doubles whenever there are too many to draw."""

    def __init__(self) -> None:
        self._runs: list[tuple[float, float, int]] = []  # sums of steps and of values; their count
        self._length = 1

    def add(self, step: int, value: float) -> None:
        runs = self._runs
        runs.append((step, value, 1))
        if len(runs) > 1 and runs[-2][2] < self._length:
            runs[-2:] = [_merged(runs[-2:])]
        if len(runs) > _MOST_POINTS:
            self._runs = [_merged(runs[at : at + 2]) for at in range(0, len(runs), 2)]
            self._length *= 2

    def points(self) -> Points:
        return [(steps / count, values / count) for steps, values, count in self._runs]


def draw_curves(title: str, losses: Points, validation: Mapping[str, Points]) -> str:
    panels: dict[str, dict[str, Points]] = {"loss": {"training": losses}}
    for name, points in validation.items():
        panels.setdefault(name, {})["validation"] = points
    last = max((step for each in (losses, *validation.values()) for step, _ in each), default=1)
    height = _HEIGHT * len(panels)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{_WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        f"<title>Training of {escape(title)}</title>",
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for number, (name, series) in enumerate(panels.items()):
        lines += [f'<g transform="translate(0 {number * _HEIGHT})">', *_panel(name, series, last)]
        lines.append("</g>")
    return "\n".join([*lines, "</svg>", ""])


def _panel(name: str, series: Mapping[str, Points], last_step: float) -> Iterator[str]:
    series = {key: [p for p in points if math.isfinite(p[1])] for key, points in series.items()}
    values = [value for points in series.values() for _, value in points] or [0.0]
    ticks, steps = _ticks(min(values), max(values)), _ticks(0, max(last_step, 5))
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM

    def x(step: float) -> str:
        return f"{_LEFT + (right - _LEFT) * step / steps[-1]:.1f}"

    def y(value: float) -> str:
        return f"{bottom - (bottom - _TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]):.1f}"

    yield f'<text x="{_LEFT}" y="20" font-weight="bold">{escape(name)}</text>'
    yield f'<text x="{right}" y="{bottom + 32}" text-anchor="end">step</text>'
    for tick in ticks:
        yield f'<path d="M{_LEFT} {y(tick)}H{right}" stroke="#e5e7eb"/>'
        yield f'<text x="{_LEFT - 8}" y="{y(tick)}" dy="4" text-anchor="end">{tick:.5g}</text>'
    for step in steps:
        yield f'<text x="{x(step)}" y="{bottom + 17}" text-anchor="middle">{step:,.0f}</text>'
    for number, (key, points) in enumerate(reversed(series.items())):
        colour, path = _COLOURS[key], " ".join(f"{x(step)},{y(value)}" for step, value in points)
        label = f'x="{right - 80 * number}" y="20" text-anchor="end" fill="{colour}"'
        yield f"<text {label}>{key}</text>"
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        for step, value in points if len(points) <= 50 else ():
            yield f'<circle cx="{x(step)}" cy="{y(value)}" r="2.5" fill="{colour}"/>'


def _ticks(least: float, most: float) -> list[float]:
    """Round numbers that enclose the range."""
    span = max(most - least, abs(most) * 1e-3, 1e-12)
    unit = 10 ** math.floor(math.log10(span / 5))
    gap = next(unit * each for each in (1, 2, 5, 10) if span / (unit * each) <= 6)
    first = math.floor(least / gap)
    return [each * gap for each in range(first, max(math.ceil(most / gap), first + 1) + 1)]


def _merged(runs: Sequence[tuple[float, float, int]]) -> tuple[float, float, int]:
    steps, values, counts = zip(*runs, strict=True)
    return sum(steps), sum(values), sum(counts)
