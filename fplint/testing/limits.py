"""Decide how much error `assert_accurate` excuses in one result."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from fplint.compare.distance import unequal
from fplint.domain.formats import FP32, FP64, Format
from fplint.numerics.magnitudes import norm
from fplint.numerics.rounding import format_of

_STABILITY_MARGIN = 16  # over the effect of rounding only the inputs
_ROUNDING_MARGIN = 3  # over the effect of rounding at every step
_KERNEL_SLACK = 1024  # roundoffs that an FP32 or FP64 kernel, an SVD say, may lose inside; TF32 loses 5,000
_SHARE_OF_ELEMENTS = 0.25  # that may lose their digits while the whole is accurate
_LARGE_ERROR = 0.03  # 16 times bf16's effect is tens of percent, so an error above this gets less margin
_LARGE_ERROR_MARGIN = 2.5
_CEILING = 0.2  # of the result's norm or spread: no sensitivity excuses more
_OFFSET = 20  # a result whose norm is this many times its spread is judged by the spread too


class ErrorKind(Enum):
    FORMULA = auto()  # its rounding errors grow more than the problem's own would
    SENSITIVITY = auto()  # any rounding moves the result too far
    OFFSET = auto()  # the result's elements differ too little for the format
    OTHER = auto()  # more error than rounding each op gives


@dataclass(frozen=True)
class Rejection:
    problem: str
    kind: ErrorKind


@dataclass(frozen=True)
class Output:
    result: Tensor
    exact: Tensor
    from_inputs: Tensor  # how far each element moves if only the inputs are rounded: the problem's own sensitivity
    from_steps: Tensor  # how far it moves if every op's result is rounded too: this formula's sensitivity

    @property
    def error(self) -> Tensor:
        return (self.result.double() - self.exact).nan_to_num(0, 0, 0).abs()


def not_finite(output: Output) -> Rejection | None:
    lost = unequal(output.result, output.exact) & ~(output.result.double() - output.exact).isfinite()
    if not lost.any():
        return None
    places = f"{int(lost.sum()):,} of {lost.numel():,} places"
    return Rejection(f"it is NaN or infinite where FP64 is not, or the reverse, in {places}", ErrorKind.OTHER)


def too_far(output: Output, fmt: Format, noise: float, narrowed: bool) -> Rejection | None:
    """Judge the error by the effect of simulated rounding."""
    exact, error = output.exact.nan_to_num(0, 0, 0), output.error
    last_rounding = noise * exact.abs() / 2 + max(fmt.min_subnormal, format_of(output.result.dtype).min_subnormal)
    inherent, stepwise = output.from_inputs.hypot(last_rounding), output.from_steps.hypot(last_rounding)
    size = norm(exact) or 1.0
    allowed = min(
        _STABILITY_MARGIN * norm(inherent),
        _ROUNDING_MARGIN * norm(stepwise),
        max(_LARGE_ERROR * norm(exact), _LARGE_ERROR_MARGIN * norm(inherent)),
    )
    stable = norm(stepwise) <= _STABILITY_MARGIN * norm(inherent)
    if stable and not narrowed and fmt in (FP32, FP64):
        allowed = max(allowed, _KERNEL_SLACK * fmt.roundoff * norm(exact))
    if norm(error) > allowed:
        problem = f"its relative error is {norm(error) / size:.1e}, and rounding excuses {allowed / size:.1e}"
        return Rejection(
            problem, ErrorKind.FORMULA if norm(error) <= _ROUNDING_MARGIN * norm(stepwise) else ErrorKind.OTHER
        )
    # A formula can ruin the small elements and leave the norm alone, as log(1 + x) does.
    ruined = (error > 2 * _STABILITY_MARGIN * inherent) & (stepwise > _STABILITY_MARGIN * inherent)
    if ruined.sum() > _SHARE_OF_ELEMENTS * ruined.numel():
        factor = (error / inherent)[ruined].median().item()
        share = f"{ruined.double().mean():.0%} of its elements"
        return Rejection(f"{share} are about {factor:,.0f} times further off than need be", ErrorKind.FORMULA)
    return None


def over_ceiling(output: Output, fmt: Format) -> Rejection | None:
    """Object to an error that makes the result useless, however well rounding explains it."""
    size, error = norm(output.exact.nan_to_num(0, 0, 0)), norm(output.error)
    # FP8, and a result that underflows, can lose this much in one rounding.
    formats = fmt, format_of(output.result.dtype)
    floor = max(4 * each.roundoff * size + each.min_subnormal * math.sqrt(output.exact.numel()) for each in formats)
    if size == 0 or error <= max(_CEILING * size, floor):
        return None
    problem = f"its relative error is {error / size:.1e}, and rounding never excuses more than {_CEILING:.0%}"
    return Rejection(problem, ErrorKind.SENSITIVITY)


def spread_lost(output: Output) -> Rejection | None:
    """Object if the error hides the differences between the elements, though the result's dtype could hold them.

    The spread is about the mean of all elements. The rows of an untrained model differ too little to judge by.
    """
    exact = output.exact[output.exact.isfinite()]
    if len(exact) < 16:
        return None
    size, spread, error = norm(exact), norm(exact - exact.mean()), norm(output.error)
    storing = format_of(output.result.dtype).roundoff * size
    # Without a spread that the dtype can hold, the result is a constant, such as the sum of a softmax.
    if not 16 * storing < spread < size / _OFFSET or error <= max(_CEILING * spread, 8 * storing):
        return None
    problem = (
        f"its error is {error / spread:.0%} of the spread of its elements, though {error / size:.1e} of their size"
    )
    return Rejection(problem, ErrorKind.OFFSET)
