"""The loss chart, as SVG. It is drawn here because a plotting library would hold up the loop each time."""

import math
from collections.abc import Mapping
from itertools import groupby
from typing import Any

CHART = "loss.svg"
_MOST_POINTS = 600  # in a curve
_MOST_DOTS = 40
_LEFT, _TOP, _WIDTH, _HEIGHT = 60, 40, 660, 320  # of the plot, in pixels
_CURVES = {"loss": ("Training", "#1f77b4"), "val_loss": ("Validation", "#d95f02")}

Point = tuple[float, float]  # step, loss


class _Curve:
    """Means over spans of steps, which double in length whenever there are too many."""

    def __init__(self) -> None:
        self._span = 1
        self._sums: dict[int, tuple[float, ...]] = {}  # by the span's number: of ones, steps and losses

    def add(self, step: int, loss: float) -> None:
        count, steps, losses = self._sums.get(number := (step - 1) // self._span, (0, 0, 0))
        self._sums[number] = (count + 1, steps + step, losses + loss)
        while len(self._sums) > _MOST_POINTS:
            pairs = groupby(sorted(self._sums.items()), lambda item: item[0] // 2)
            self._sums = {key: tuple(map(sum, zip(*(x for _, x in pair), strict=True))) for key, pair in pairs}
            self._span *= 2

    def points(self) -> list[Point]:
        return [(steps / count, losses / count) for count, steps, losses in self._sums.values()]


class Chart:
    """Takes the same memory, and the same time to draw, however long the run."""

    def __init__(self) -> None:
        self._curves = {name: _Curve() for name in _CURVES}
        self._last_step = 1

    def add(self, metrics: Mapping[str, Any]) -> None:
        self._last_step = metrics["step"]
        for name, curve in self._curves.items():
            if isinstance(loss := metrics.get(name), float) and math.isfinite(loss):
                curve.add(self._last_step, loss)

    def svg(self) -> str:
        """The fall in the first twentieth of the steps may leave the top, or it would flatten all the rest."""
        curves = {name: points for name, curve in self._curves.items() if (points := curve.points())}
        points = [point for each in curves.values() for point in each] or [(1, 0)]
        later = [loss for step, loss in points if step >= max(points)[0] / 20]
        low, high = min(loss for _, loss in points), max(later)
        margin = max(high - low, abs(high) / 100, 1e-3) / 20
        low, high, last = low - margin, high + margin, self._last_step

        def x(step: float) -> float:
            return round(_LEFT + _WIDTH * step / last, 1)

        def y(loss: float) -> float:
            return round(_TOP + _HEIGHT * max((high - loss) / (high - low), -100), 1)

        bottom, right = _TOP + _HEIGHT, _LEFT + _WIDTH
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{right + 40}" height="{bottom + 50}" '
            'font-family="sans-serif" font-size="13" text-anchor="middle">',
            '<title>Loss by step</title><rect width="100%" height="100%" fill="white"/>',
            f'<clipPath id="plot"><rect y="{_TOP}" width="{right + 40}" height="{_HEIGHT}"/></clipPath>',
            f'<text x="{_LEFT + _WIDTH // 2}" y="{bottom + 40}">Step</text><text x="40" y="{_TOP - 14}">Loss</text>',
        ]
        for step in _ticks(0, last, least=1):
            parts.append(f'<path d="M{x(step)} {_TOP}V{bottom}" stroke="#ddd"/>')
            parts.append(f'<text x="{x(step)}" y="{bottom + 18}">{step:,.0f}</text>')
        for loss in _ticks(low, high):
            parts.append(f'<path d="M{_LEFT} {y(loss)}H{right}" stroke="#ddd"/>')
            parts.append(f'<text x="{_LEFT - 8}" y="{y(loss) + 4:.1f}" text-anchor="end">{loss:g}</text>')
        for index, (name, points) in enumerate(curves.items()):
            (label, colour), line = _CURVES[name], " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
            dots = points if len(points) <= _MOST_DOTS else []
            parts += [
                f'<text x="{right - 140 + 100 * index}" y="{_TOP - 14}" fill="{colour}">{label}</text>',
                f'<g clip-path="url(#plot)" fill="{colour}">',
                f'<polyline class="{name}" points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>',
                *(f'<circle cx="{x(step)}" cy="{y(loss)}" r="3"/>' for step, loss in dots),
                "</g>",
            ]
        return "\n".join([*parts, "</svg>\n"])


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Up to nine round numbers, at least `least` apart."""
    rough = max((high - low) / 8, least)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [count * gap for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]
