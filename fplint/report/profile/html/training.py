"""Lay out the charts of training: the range of loss scales, and the loss curves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from fplint.domain.training import Curve, LossScaling
from fplint.report.profile import training_words as words
from fplint.report.profile.html.axes import Linear

_REFERENCE = "fp64"
_ROOM = 12  # powers of two beside the outermost mark, for its label
_DEFAULT_SCALE = 2.0**16  # where torch.amp.GradScaler starts


@dataclass(frozen=True)
class Scales:
    """Holds positions from 0 to 1 along an axis of powers of two."""

    start: float  # of those that work
    end: float
    ticks: dict[str, float]
    unscaled: float
    first: float  # where the scaler starts


def scales(scaling: LossScaling) -> Scales | None:
    """Lay out the range of loss scales, or return None if no scale works."""
    if scaling.lowest is None or scaling.highest is None:
        return None
    low, high, first = map(math.log2, (scaling.lowest, scaling.highest, scaling.init_scale or _DEFAULT_SCALE))
    axis = Linear.covering([min(low, 0) - _ROOM, max(high, first, 0) + _ROOM])
    return Scales(
        start=axis.at(low - 0.5),
        end=axis.at(high + 0.5),
        ticks={words.scale(2.0 ** float(power)): share for power, share in axis.ticks.items()},
        unscaled=axis.at(0),
        first=axis.at(first),
    )


@dataclass(frozen=True)
class Lines:
    steps: dict[int, float]  # ticks
    values: dict[str, float]
    points: dict[str, str]  # of each run's polyline, in a square of 100


def losses(curves: Mapping[str, Curve]) -> Lines:
    return _lines({name: curve.losses for name, curve in curves.items()})


def gaps(curves: Mapping[str, Curve]) -> Lines:
    """Plot each loss minus FP64's, since good curves lie on top of each other."""
    reference = curves[_REFERENCE].losses
    return _lines(
        {name: [a - b for a, b in zip(curve.losses, reference, strict=False)] for name, curve in curves.items()}
    )


def _lines(runs: Mapping[str, Sequence[float]]) -> Lines:
    """Lay out one line for each run, which ends where the run stops being finite."""
    finite = {name: list(takewhile(math.isfinite, run)) for name, run in runs.items()}
    axis = Linear.covering(value for run in finite.values() for value in run)
    last = max(2, *map(len, runs.values())) - 1
    return Lines(
        steps={step + 1: step / last for step in sorted({round(last * quarter / 4) for quarter in range(5)})},
        values=axis.ticks,
        points={
            # The first point twice, or a run of one step would draw nothing.
            name: " ".join(
                f"{100 * step / last:.2f},{100 - 100 * axis.at(value):.2f}"
                for step, value in [*enumerate(run[:1]), *enumerate(run)]
            )
            for name, run in finite.items()
        },
    )
