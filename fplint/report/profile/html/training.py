"""Lay out the charts of training: the range of loss scales, and the loss curves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from fplint.domain.formats import FP64
from fplint.domain.training import Curve, LossScaling
from fplint.report.profile import training_words as words
from fplint.report.profile.html.axes import Linear, LineChart, line_chart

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


def losses(curves: Mapping[str, Curve]) -> LineChart:
    return _chart([curve.losses for curve in curves.values()])


def gaps(curves: Mapping[str, Curve]) -> LineChart:
    """Plot each loss minus FP64's, since good curves lie on top of each other."""
    exact = curves[FP64.name].losses
    return _chart([[a - b for a, b in zip(curve.losses, exact, strict=False)] for curve in curves.values()])


def _chart(runs: Sequence[Sequence[float]]) -> LineChart:
    """Lay out one line for each run, which ends where the run stops being finite."""
    lines = [list(enumerate(takewhile(math.isfinite, run))) for run in runs]
    axis = Linear.covering(value for line in lines for _, value in line)
    return line_chart(lines, axis, max(2, *map(len, runs)) - 1, first_label=1)
