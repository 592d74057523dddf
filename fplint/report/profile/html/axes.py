"""Work out where a value lies along an axis, from 0 to 1, which values get a tick, and the points of a line chart."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_TICKS = 7  # at most, about


@dataclass(frozen=True)
class Logarithmic:
    low: int  # powers of ten
    high: int

    @classmethod
    def covering(cls, values: Iterable[float]) -> "Logarithmic":
        """Return an axis with a little room at both ends. It ignores zeros and infinities, which `at` puts there."""
        powers = [math.log10(value) for value in values if 0 < value < math.inf] or [0.0]
        return cls(math.floor(min(powers) - 0.1), math.ceil(max(powers) + 0.1))

    def at(self, value: float) -> float:
        return 0.0 if value <= 0 else _clamped((math.log10(value) - self.low) / (self.high - self.low))

    @property
    def ticks(self) -> dict[str, float]:
        span = self.high - self.low
        step = math.ceil(span / _TICKS)
        powers = [power for power in range(self.low, self.high + 1) if power % step == 0]
        return {f"1e{power}" if power else "1": (power - self.low) / span for power in powers}


@dataclass(frozen=True)
class Linear:
    low: float
    high: float
    step: float

    @classmethod
    def covering(cls, values: Iterable[float]) -> "Linear":
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low, high = min(finite), max(finite)
        span = max(high - low, 1e-3 * abs(high)) or 1.0
        unit = 10.0 ** math.floor(math.log10(span / _TICKS))
        step = next(unit * factor for factor in (1, 2, 5, 10, 20) if span / (unit * factor) < _TICKS - 1)
        return cls(math.floor(low / step) * step, (math.floor(high / step) + 1) * step, step)

    def at(self, value: float) -> float:
        return _clamped((value - self.low) / (self.high - self.low))

    @property
    def ticks(self) -> dict[str, float]:
        first, last = round(self.low / self.step), round(self.high / self.step)
        return {f"{index * self.step:g}": self.at(index * self.step) for index in range(first, last + 1)}


@dataclass(frozen=True)
class LineChart:
    steps: dict[int, float]  # ticks
    values: dict[str, float]
    points: list[str]  # of each line, in a square of 100


def line_chart(
    lines: Iterable[Sequence[tuple[int, float]]], axis: Linear | Logarithmic, last_step: int, first_label: int = 0
) -> LineChart:
    """Lay out lines of steps and values. Steps count from 0, and their ticks from `first_label`."""
    ticks = sorted({round(last_step * quarter / 4) for quarter in range(5)})

    def point(step: int, value: float) -> str:
        return f"{100 * step / last_step:.2f},{100 - 100 * axis.at(value):.2f}"

    # The first point comes twice, or a line of one step would draw nothing.
    points = [" ".join(point(*each) for each in (*line[:1], *line)) for line in lines]
    return LineChart({step + first_label: step / last_step for step in ticks}, axis.ticks, points)


def _clamped(share: float) -> float:
    """Clamp the share between 0 and 1. NaN goes to the top, with infinity."""
    return max(share, 0.0) if share < 1 else 1.0
