"""The vectorised dot products against the same definitions in exact rational arithmetic."""

import math
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

from fplint.domain.errors import FplintError
from fplint.domain.formats import BF16, FORMATS, FP16, FP32, TF32
from fplint.domain.gpus import GPUS
from fplint.numerics import fp32_dot, tensor_core_dot
from fplint.numerics.rounding import round_to

CORES = [
    (gpu, fmt, accumulate)
    for gpu in ("v100", "t4", "a100", "ada", "h100", "b200")
    for fmt in GPUS[gpu].tensor_cores
    for accumulate in ("fp32", "fp16")
    if accumulate == "fp32" or fmt not in ("bf16", "tf32")
]


def exponent(x, fmt):
    guess = x.numerator.bit_length() - x.denominator.bit_length()
    return max(guess - (abs(x) < Fraction(2) ** guess), fmt.min_exponent)


def to_multiple(x, power, rounding):
    return rounding(x / Fraction(2) ** power) * Fraction(2) ** power


def nearest(x, fmt):
    return to_multiple(x, exponent(x, fmt) - fmt.fraction_bits, round)


def exact_model(a, b, c, core, fmt, accumulator):
    total = nearest(Fraction(c), accumulator)
    pairs = [(nearest(Fraction(x), fmt), nearest(Fraction(y), fmt)) for x, y in zip(a, b, strict=True)]
    for start in range(0, len(pairs), core.block):
        terms = [(x * y, exponent(x, fmt) + exponent(y, fmt)) for x, y in pairs[start : start + core.block] if x * y]
        terms += [(total, exponent(total, accumulator))] if total else []
        top = max((power for _, power in terms), default=0)
        total = Fraction(sum(to_multiple(term, top - core.aligned_bits, math.trunc) for term, _ in terms))
        if accumulator == FP16:
            total = nearest(total, FP16)
        else:
            total = to_multiple(total, max(exponent(total, FP32) - core.sum_bits, -149), math.trunc)
    return float(total)


def draw(rng, count, low, high):
    return [rng.choice([0, -1, -1, 1, 1, 1]) * 2 ** rng.uniform(low, high) for _ in range(count)]


@pytest.mark.parametrize(("gpu", "name", "accumulate"), CORES)
def test_tensor_cores_match_exact_arithmetic(gpu, name, accumulate):
    rng, fmt = random.Random(0), FORMATS[name]
    subnormal = (fmt.min_exponent - fmt.fraction_bits - 1, fmt.min_exponent + 2)
    ranges = [((-1, 1), (-1, 1)), ((-9, 3), (-9, 3)), (subnormal, (0, 3)), (subnormal, subnormal)]
    if fmt.min_exponent == FP32.min_exponent:
        ranges += [((-76, -68), (-76, -68)), ((-60, 60), (-60, 60)), (subnormal, (40, 50))]
    for left, right in ranges:
        for terms in (1, 70):
            a, b = ([draw(rng, terms, *powers) for _ in range(3)] for powers in (left, right))
            c = draw(rng, 3, left[0] + right[0], left[1] + right[1])
            core = GPUS[gpu].tensor_cores[name]
            expected = [exact_model(*case, core, fmt, FORMATS[accumulate]) for case in zip(a, b, c, strict=True)]
            assert tensor_core_dot(a, b, c, gpu=gpu, fmt=name, accumulate=accumulate).tolist() == expected


@pytest.mark.parametrize("gpu", ["h100", "b200"])
def test_a_full_block_of_the_largest_products_does_not_wrap_around(gpu):
    for name, core in GPUS[gpu].tensor_cores.items():
        a = [2 - FORMATS[name].epsilon] * core.block
        expected = exact_model(a, a, 1.999, core, FORMATS[name], FP32)
        assert tensor_core_dot(a, a, 1.999, gpu, name).item() == expected


def test_broadcasting_over_many_rows_and_tiles_gives_each_dot_product():
    generator = torch.Generator().manual_seed(0)
    a, b, c = (torch.randn(shape, generator=generator) for shape in [(70, 1, 100), (65, 100), (65,)])
    result = tensor_core_dot(a, b, c, "a100", "bf16")
    assert (result.shape, result.dtype) == ((70, 65), torch.float32)
    core = GPUS["a100"].tensor_cores["bf16"]
    for i, j in [(0, 0), (3, 64), (63, 1), (69, 64)]:
        assert result[i, j].item() == exact_model(a[i, 0].tolist(), b[j].tolist(), c[j].item(), core, BF16, FP32)


def test_arrays_narrow_tensors_and_empty_axes():
    a = np.array([[1, 2], [3, 4]], dtype=ml_dtypes.bfloat16)
    assert tensor_core_dot(a, torch.ones(2, dtype=torch.float8_e4m3fn), np.float32(1)).tolist() == [4, 8]
    assert tensor_core_dot(torch.ones(2, 0), torch.ones(0), 3).tolist() == [3, 3]
    assert tensor_core_dot(torch.ones(0, 4), torch.ones(4)).shape == (0,)


def test_infinities_and_nan_follow_ieee():
    a = [[math.inf, 1], [math.inf, -math.inf], [math.nan, 1], [3e38, 3e38], [1, 2]]
    result = tensor_core_dot(np.pad(a, [(0, 0), (0, 30)]), np.ones(32))
    torch.testing.assert_close(result, torch.tensor([math.inf, math.nan, math.nan, math.inf, 3]), equal_nan=True)
    assert tensor_core_dot([math.inf], [0.0]).isnan()
    assert tensor_core_dot([1.0], [1.0], -math.inf) == -math.inf
    assert tensor_core_dot([300.0], [300.0], fmt="fp16", accumulate="fp16") == math.inf


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gpu": "v100"}, "no model of bf16"),
        ({"fmt": "fp32"}, "use fp32_dot"),
        ({"accumulate": "fp16"}, "cannot accumulate bf16 in fp16"),
        ({"gpu": "z80"}, "unknown GPU"),
        ({"c": [1.0, 2.0, 3.0]}, "broadcast"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(FplintError, match=message):
        tensor_core_dot(torch.ones(2, 4), torch.ones(4), **arguments)


@pytest.mark.parametrize(
    ("order", "expected"), [("fma", 0.055957756937), ("pairwise", 0.055957674980), ("serial", 0.055957734585)]
)
def test_the_published_four_term_dot_product(order, expected):
    a, b = [1.907607, -0.7862027, 1.147311, 0.9604002], [-0.9355, -0.6915108, 1.72447, -0.7097529]
    assert fp32_dot(a, b, order=order) == torch.tensor(expected)


def test_fma_chain_matches_exact_arithmetic():
    rng = random.Random(0)
    for powers in [(-1, 1), (-20, 20), (-76, -68)]:
        a, b = (torch.tensor(draw(rng, 50, *powers)).tolist() for _ in "ab")
        total = Fraction(0)
        for x, y in zip(a, b, strict=True):
            total = nearest(total + Fraction(x) * Fraction(y), FP32)
        assert fp32_dot(a, b).item() == total


def test_fma_rounds_once():
    # The product is 2^-24 - 2^-70: FP64 would round the sum up to a tie, which then goes the wrong way.
    assert fp32_dot([1 + 2**-23], [2**-24 - 2**-47], 1 + 2**-23).item() == 1 + 2**-23


def test_truncation_makes_long_positive_sums_worse_than_rounded_operands_suggest():
    a, b = torch.rand(2, 256, 4096, generator=torch.Generator().manual_seed(0))
    exact = (a.double() * b).sum(1)
    cheap = (round_to(a, TF32) * round_to(b, TF32)).sum(1)
    error = tensor_core_dot(a, b, gpu="a100", fmt="tf32") - exact
    assert error.max() < 0
    assert error.norm() > 5 * (cheap - exact).norm()
