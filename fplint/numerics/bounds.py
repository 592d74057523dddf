"""Bound the error of one dot product.

With `f` either bound, and in the absence of overflow,

    |computed - exact| <= f * sum(magnitude(a) * magnitude(b)) + underflow_floor

where `magnitude` is the absolute value unless an operand is subnormal in the format. That covers rounding the
operands from any wider format, the additions, and rounding the result to the scheme's format. It covers a sum
that is split along K and finished in FP32, but not one finished in 16 bits or kept in an FP16 accumulator.
"""

import math

from torch import Tensor

from fplint.domain.formats import FP32, FP64, Format
from fplint.domain.gpus import Gpu
from fplint.domain.schemes import Scheme

PROBABILITY = 0.99  # with which `probable_bound` holds for one dot product


def worst_case_bound(terms: int, scheme: Scheme, gpu: Gpu) -> float:
    """Return a factor that holds for all inputs, and in FP32 and FP64 for every order of summation."""
    count, size = _truncations(terms, scheme, gpu)
    additions = count * size if count else math.expm1(terms * math.log1p(scheme.accumulator.roundoff))
    return _compound(_operands(scheme, gpu), additions, _result_rounding(scheme))


def probable_bound(terms: int, scheme: Scheme, gpu: Gpu, concentration: float = 1.0) -> float:
    """Return a factor that holds with `PROBABILITY` if rounding errors are independent.

    After Higham and Mary, "A New Approach to Probabilistic Rounding Error Analysis": errors of mean zero grow as
    the root of their number. Truncations do not have mean zero, so half of their worst case stays in full.
    `concentration` is `norm(a * b) / sum(|a * b|)`: 1 if one term can dominate, less as the operands' errors cancel.
    """
    risk = (1 - PROBABILITY) / 2  # each, for the operands and the additions
    count, size = _truncations(terms, scheme, gpu)
    if count:
        additions = size * (count / 2 + _deviations(risk) * math.sqrt(count) / 2)
    else:
        u = scheme.accumulator.roundoff
        additions = math.expm1((_deviations(risk / max(terms, 1)) * math.sqrt(terms) * u + terms * u**2) / (1 - u))
    operands = _operands(scheme, gpu)
    if not gpu.truncates(scheme.multiplier):
        operands *= min(1.0, _deviations(risk) * concentration)
    return min(_compound(operands, additions, _result_rounding(scheme)), worst_case_bound(terms, scheme, gpu))


def magnitude(x: Tensor, fmt: Format) -> Tensor:
    """Return |x| with non-zero values raised to the least normal number, since a subnormal is no more accurate.

    For FP8 that is scaled per tensor, pass the scaled values.
    """
    return x.abs().clamp_(min=fmt.min_normal) * (x != 0)


def underflow_floor(terms: int, scheme: Scheme) -> float:
    """Return the absolute error that subnormal sums and a subnormal result can add."""
    in_result = scheme.result.min_subnormal if _rounds_result(scheme) else 0.0
    return 4 * terms * scheme.accumulator.min_subnormal + in_result


def _truncations(terms: int, scheme: Scheme, gpu: Gpu) -> tuple[int, float]:
    """Return how often the sum is truncated, and the largest share of sum(|a * b|) that one cut loses on average.

    Cutting never makes a term larger, so no partial sum exceeds sum(|a * b|) and the losses do not compound.
    """
    fmt = scheme.multiplier
    if fmt in (FP32, FP64):
        return 0, 0.0
    core = gpu.tensor_cores.get(fmt.name)
    if core is None:
        return 2 * terms, FP32.epsilon  # hardware that is not modelled: suppose that FP32 cuts each product and sum
    steps = math.ceil(terms / core.block)
    cuts = core.block + 2  # the products and the accumulator when aligned, then the sum
    return steps * cuts, ((core.block + 1) * 2.0**-core.aligned_bits + 2.0**-core.sum_bits) / cuts


def _operands(scheme: Scheme, gpu: Gpu) -> float:
    formats = (operand.format for operand in scheme.operands)
    return _compound(*(fmt.epsilon if gpu.truncates(fmt) else fmt.roundoff for fmt in formats))


def _rounds_result(scheme: Scheme) -> bool:
    return scheme.result != scheme.accumulator


def _result_rounding(scheme: Scheme) -> float:
    return scheme.result.roundoff if _rounds_result(scheme) else 0.0


def _compound(*errors: float) -> float:
    return math.expm1(sum(map(math.log1p, errors)))


def _deviations(risk: float) -> float:
    """Return t: a sum of independent errors within +-c exceeds t * norm(c) with at most this risk (Hoeffding)."""
    return math.sqrt(2 * math.log(2 / risk))
