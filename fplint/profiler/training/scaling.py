"""The loss scales under which fp16's backward pass neither overflows nor underflows, found by running it."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace

from fplint.domain.formats import FP16
from fplint.domain.gpus import Gpu
from fplint.domain.plans import Plan
from fplint.domain.training import LossScaling, ScalingVerdict
from fplint.numerics.magnitudes import norm, peak
from fplint.profiler.measure.trial import Runner
from fplint.profiler.ranks import Ranks
from fplint.profiler.task import Task
from fplint.profiler.training.gradients import Gradient, distance, gradient, length, own_weights
from fplint.profiler.usercode import UserCodeError

SCALER_START = 2.0**16  # GradScaler's. It halves its scale at once, but takes 2,000 steps to double it.

# Scales are handled as their exponents.
_LEAST, _MOST = -24, 60
_ROOM = 2  # below the highest scale, since another plan rounds otherwise
_WIDEST = 40  # from the least fp16 value to the largest
_SPOILT = 0.05  # the relative error at which underflow has spoilt a parameter's gradient
_GONE = 0.5  # the part of its length whose flushing shows, whatever the forward pass's rounding has changed
_NOISE = 4  # a gradient that rounding makes this many times longer has no signal
_TOLERATED = 0.01  # the share of all elements that spoilt parameters may hold


@dataclass(frozen=True)
class _Passes:
    task: Task
    gpu: Gpu
    ranks: Ranks

    def at(self, exponent: int, batch: int = 0) -> Gradient:
        self.ranks.announce(f"trying a loss scale of 2^{exponent}")
        task = replace(self.task, loss_scale=2.0**exponent)
        with Runner(task, self.gpu).under(Plan("autocast-fp16"), task.subject.batches[batch]) as (model, inputs):
            own_weights(model)
            return gradient(task, model, inputs)

    def highest(self, guess: int, batch: int = 0, most: int = _MOST) -> int | None:
        """Find the highest exponent that fits, by striding away from the guess and then bisecting."""
        fits, overflows, exponent, stride = _LEAST - 1, most + 1, guess, 1
        while overflows - fits > 1:
            if math.isfinite(length(self.at(exponent, batch))):
                fits, exponent = exponent, exponent + stride
            else:
                overflows, exponent = exponent, exponent - stride
            stride *= 2
            exponent = exponent if fits < exponent < overflows else (fits + overflows) // 2
        return fits if fits >= _LEAST else None


def find_scales(task: Task, gpu: Gpu, exact: Gradient, ranks: Ranks) -> tuple[float, LossScaling | None]:
    """Return the scale to profile with, and the range that works. `exact` is the first batch's FP32 gradient."""
    if not 0 < length(exact) < math.inf:  # the reference will say why
        return 1.0, None
    passes = _Passes(task, gpu, ranks)
    guess = min(max(math.floor(math.log2(FP16.max / max(map(peak, exact.values())))), _LEAST), _MOST)
    try:
        unscaled = passes.at(0)
        # At the least scale nothing in the backward pass can overflow.
        runs = math.isfinite(length(unscaled)) or math.isfinite(length(passes.at(_LEAST)))
        highest = passes.highest(guess) if runs else None
        for batch in range(1, len(task.subject.batches)):
            highest = None if highest is None else passes.highest(highest, batch, highest)
    except UserCodeError as error:
        if error.is_shortage:
            raise
        highest = None
    if highest is None:  # a plan may still use fp16 in some layers
        return 2.0 ** (guess - 3 * _ROOM), LossScaling("forward fails")
    return 2.0 ** (highest - _ROOM), _usable_range(passes, highest, unscaled, exact)


def _usable_range(passes: _Passes, highest: int, unscaled: Gradient, exact: Gradient) -> LossScaling:
    """Find the range of scales that work. They differ only in underflow, so the highest is the standard."""
    best = passes.at(highest)
    # Some gradients are nothing but rounding noise, such as that of a bias before a BatchNorm.
    best = {name: part for name, part in best.items() if name in exact and norm(part) <= _NOISE * norm(exact[name])}
    exact = {name: exact[name] for name in best}
    unscaled = {name: unscaled[name] for name in best}
    if not length(exact):
        return LossScaling("forward fails")
    figures = LossScaling(
        "no scale fits",
        lost=_flushed(unscaled, exact),
        lost_when_scaled=_flushed(best, exact),
        error=distance(unscaled, best) / length(exact),
        highest=2.0**highest,
        init_scale=2.0 ** (highest - _ROOM),
    )
    if not _intact({name: part * (best[name] != 0) for name, part in exact.items()}, exact, _GONE):
        return figures
    verdict: ScalingVerdict = "overflows" if highest < 0 else "fits" if _intact(unscaled, best) else "underflows"
    first = 1 if verdict == "underflows" else min(highest - _WIDEST, 0)
    exponents = range(first, 0 if verdict == "fits" else highest)
    lowest = exponents.start + bisect_left(exponents, True, key=lambda exponent: _intact(passes.at(exponent), best))
    init_scale = None if 2.0**lowest <= SCALER_START <= 2.0**highest else 2.0 ** max(lowest, highest - _ROOM)
    return replace(figures, verdict=verdict, lowest=2.0**lowest, init_scale=init_scale)


def _intact(ours: Gradient, standard: Gradient, tolerance: float = _SPOILT) -> bool:
    """Whether nearly every parameter's gradient is intact. Adam makes as much of a small one as of a large one."""
    spoilt = [part for name, part in standard.items() if not norm(part - ours.get(name, 0.0)) <= tolerance * norm(part)]
    return sum(part.numel() for part in spoilt) <= _TOLERATED * sum(part.numel() for part in standard.values())


def _flushed(ours: Gradient, exact: Gradient) -> float:
    lost = sum(int(((ours[name] == 0) & (part != 0)).count_nonzero()) for name, part in exact.items())
    return lost / sum(int(part.count_nonzero()) for part in exact.values())
