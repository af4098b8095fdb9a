"""Plots as inline SVG, so that the page needs no script and the report no plotting library."""

import html
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..terminal import printable

_WIDTH, _HEIGHT = 480, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 20, 10, 36
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#666666")  # Okabe and Ito's
_MAX_DOTS = 200


class Series(NamedTuple):
    name: str
    color: str
    stretches: list[list[tuple[float, float]]]  # no line joins one to the next


def color(number: int) -> str:
    return _COLORS[number % len(_COLORS)]


def escape(text: object) -> str:
    return html.escape(printable(text))


def lines(series: Sequence[Series]) -> str:
    """Values against the step."""
    points = [point for one in series for stretch in one.stretches for point in stretch]
    steps = _ticks(min(x for x, _ in points), max(x for x, _ in points), smallest=1)
    values = _ticks(0, max(y for _, y in points))

    def across(step: float) -> float:
        return round(_LEFT + _share(step, steps) * (_WIDTH - _LEFT - _RIGHT), 1)

    def down(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - _share(value, values) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [_text(_WIDTH / 2, _HEIGHT - 3, "step", "middle")]
    parts += [_text(across(step), _HEIGHT - _BOTTOM + 16, f"{step:.0f}", "middle") for step in steps]
    for value in values:
        parts.append(f'<path class="grid" d="M{_LEFT} {down(value)}H{_WIDTH - _RIGHT}"/>')
        parts.append(_text(_LEFT - 6, down(value) + 4, f"{value:g}", "end"))
    for name, ink, stretches in series:
        for stretch in stretches:
            path = " ".join(f"{across(x)},{down(y)}" for x, y in stretch)
            parts.append(f'<polyline points="{path}" fill="none" stroke="{ink}" stroke-width="2"/>')
            parts += [
                f'<circle cx="{across(x)}" cy="{down(y)}" r="3" fill="{ink}">'
                f"<title>{escape(name)}, step {x}: {y:.4g}</title></circle>"
                for x, y in (stretch if len(stretch) <= _MAX_DOTS else [])
            ]
    return _svg(parts, _HEIGHT)


def bars(groups: dict[str, list[tuple[str, float]]]) -> str:
    """A labelled group of (color, seconds) bars for each key."""
    left, row = 62, 14
    longest = max(value for group in groups.values() for _, value in group) or 1.0
    parts, y = [], _TOP
    for label, group in groups.items():
        parts.append(_text(left - 6, y + row * len(group) / 2 + 3, label, "end"))
        for ink, value in group:
            width = round(value / longest * (_WIDTH - left - 60), 1)
            parts.append(f'<rect x="{left}" y="{y}" width="{width}" height="{row - 2}" fill="{ink}"/>')
            parts.append(_text(left + width + 5, y + row - 4, f"{value:.3f}", "start"))
            y += row
        y += row
    return _svg(parts, y)


def _ticks(low: float, high: float, smallest: float = 0.0) -> list[float]:
    """About five round numbers that span `low` to `high`."""
    rough = max((high - low) / 5, abs(high) * 1e-9, smallest) or 1.0
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= rough)
    first = math.floor(low / gap)
    return [number * gap for number in range(first, max(first + 1, math.ceil(high / gap)) + 1)]


def _share(value: float, ticks: list[float]) -> float:
    return (value - ticks[0]) / (ticks[-1] - ticks[0])


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(parts: list[str], height: int) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img">{"".join(parts)}</svg>'
