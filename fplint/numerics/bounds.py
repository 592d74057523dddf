"""How wrong one dot product can be.

With `f` either bound, and in the absence of overflow,

    |computed - exact| <= f * sum(magnitude(a) * magnitude(b)) + underflow_floor

where `magnitude` is the absolute value unless an operand is subnormal in the format. That covers rounding the
operands from any wider format, the additions, and rounding the result to 16 bits (bf16 for FP8). It covers a sum
that is split along K and finished in FP32, but not one finished in 16 bits or kept in an FP16 accumulator.
"""

import math

from torch import Tensor

from fplint.domain.formats import BF16, FP32, FP64, TF32, Format
from fplint.domain.gpus import Gpu

PROBABILITY = 0.99  # with which `probable_bound` holds for one dot product


def worst_case_bound(terms: int, fmt: Format, gpu: Gpu) -> float:
    """A factor that holds for all inputs, and in FP32 and FP64 for every order of summation."""
    count, size = _truncations(terms, fmt, gpu)
    additions = count * size if count else math.expm1(terms * math.log1p(_sums_in(fmt).roundoff))
    return _compound(_operands(fmt, gpu), additions, _result_rounding(fmt))


def probable_bound(terms: int, fmt: Format, gpu: Gpu, concentration: float = 1.0) -> float:
    """A factor that holds with `PROBABILITY` if rounding errors are independent.

    After Higham and Mary, "A New Approach to Probabilistic Rounding Error Analysis": errors of mean zero grow as
    the root of their number. Truncations do not have mean zero, so half of their worst case stays in full.
    `concentration` is `norm(a * b) / sum(|a * b|)`: 1 if one term can dominate, less as the operands' errors cancel.
    """
    risk = (1 - PROBABILITY) / 2  # each, for the operands and the additions
    count, size = _truncations(terms, fmt, gpu)
    if count:
        additions = size * (count / 2 + _deviations(risk) * math.sqrt(count) / 2)
    else:
        u = _sums_in(fmt).roundoff
        additions = math.expm1((_deviations(risk / max(terms, 1)) * math.sqrt(terms) * u + terms * u**2) / (1 - u))
    operands = _operands(fmt, gpu)
    if not _truncates_operands(fmt, gpu):
        operands *= min(1.0, _deviations(risk) * concentration)
    return min(_compound(operands, additions, _result_rounding(fmt)), worst_case_bound(terms, fmt, gpu))


def magnitude(x: Tensor, fmt: Format) -> Tensor:
    """|x|, with non-zero values raised to the least normal number, since a subnormal is no more accurate than that.

    For FP8 that is scaled per tensor, pass the scaled values.
    """
    return x.abs().clamp_(min=fmt.min_normal) * (x != 0)


def underflow_floor(terms: int, fmt: Format) -> float:
    """The absolute error that subnormal sums and a subnormal result can add."""
    return 4 * terms * _sums_in(fmt).min_subnormal + (fmt if fmt.bytes == 2 else BF16).min_subnormal * (fmt.bytes <= 2)


def _truncations(terms: int, fmt: Format, gpu: Gpu) -> tuple[int, float]:
    """How many cuts toward zero the sum suffers, and the largest share of sum(|a * b|) that one loses on average.

    Cutting never makes a term larger, so no partial sum exceeds sum(|a * b|) and the losses do not compound.
    """
    if fmt in (FP32, FP64):
        return 0, 0.0
    core = gpu.tensor_cores.get(fmt.name)
    if core is None:
        return 2 * terms, FP32.epsilon  # hardware that is not modelled: suppose that FP32 cuts each product and sum
    steps = math.ceil(terms / core.block)
    cuts = core.block + 2  # the products and the accumulator when aligned, then the sum
    return steps * cuts, ((core.block + 1) * 2.0**-core.aligned_bits + 2.0**-core.sum_bits) / cuts


def _sums_in(fmt: Format) -> Format:
    return FP64 if fmt == FP64 else FP32


def _truncates_operands(fmt: Format, gpu: Gpu) -> bool:
    return fmt == TF32 and gpu.truncates_tf32


def _operands(fmt: Format, gpu: Gpu) -> float:
    each = fmt.epsilon if _truncates_operands(fmt, gpu) else fmt.roundoff
    return _compound(each, each)


def _result_rounding(fmt: Format) -> float:
    return {1: BF16.roundoff, 2: fmt.roundoff}.get(fmt.bytes, 0.0)


def _compound(*errors: float) -> float:
    return math.expm1(sum(map(math.log1p, errors)))


def _deviations(risk: float) -> float:
    """By Hoeffding's inequality, a sum strays this many root-sum-squares of its terms' limits with that risk."""
    return math.sqrt(2 * math.log(2 / risk))
