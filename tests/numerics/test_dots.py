"""The vectorised dot products against the same definitions in exact rational arithmetic, and against worked cases."""

import math
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

import fplint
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


# Each GPU's results for the three dot products below, worked out by hand from the parameters in Khattak and Mikaitis,
# "Accurate Models of NVIDIA Tensor Cores". Each column shows one parameter. A new GPU needs a row here.
#
# With these parameters, `exact_model` matches those authors' captures from a V100, an A100, an Ada card, an H100 and a
# B200 bit for bit. A card of the same architecture is taken to be alike. Only Ada's FP8 captures are longer than one
# block, so the others rule out a smaller block but not a larger one, and the TF32 captures have just four terms.
# tests/gpu/test_tensor_cores.py tries long sums, and has done so on an H100.
TURING = "t4 rtx2060 rtx2070 rtx2080 rtx2080ti sm75"
AMPERE = "a10 a10g a40 a6000 rtx3060 rtx3070 rtx3080 rtx3090 sm86"
ADA = "ada l4 l40s rtx4060 rtx4070 rtx4080 rtx4090"
HOPPER = "h100 h100pcie h100nvl h800 h200 h200nvl gh200 sm90"
B200 = "b200 gb200 sm100"
BLACKWELL = "b300 gb300 rtx5060 rtx5070 rtx5080 rtx5090 rtxpro6000 sm120"
WORKED_RESULTS = [
    # GPUs, formats, and the results that show block, aligned_bits and sum_bits
    ("v100 titanv sm70", "fp16", 60 / 4096, 1 - 2**-15, 10 - 2**-20),
    (f"a100 sm80 {ADA}", "fp16 bf16", 56 / 4096, 1 - 2**-16, 10 - 2**-20),
    (f"a100 sm80 {ADA}", "tf32", 60 / 4096, 1 - 2**-16, 10 - 2**-20),
    (ADA, "e4m3 e5m2", 48 / 4096, 1 - 2**-5, 10 - 2**-10),
    (f"{HOPPER} {B200}", "fp16 bf16", 48 / 4096, 1 - 2**-17, 10 - 2**-20),
    (HOPPER, "tf32", 56 / 4096, 1 - 2**-17, 10 - 2**-20),
    (HOPPER, "e4m3 e5m2", 32 / 4096, 1 - 2**-5, 10 - 2**-10),
    # Only read from the paper or taken from a related card. Captures confirm just the last two columns of B200 TF32.
    (TURING, "fp16", 56 / 4096, 1 - 2**-16, 10 - 2**-20),
    (AMPERE, "fp16 bf16", 56 / 4096, 1 - 2**-16, 10 - 2**-20),
    (AMPERE, "tf32", 60 / 4096, 1 - 2**-16, 10 - 2**-20),
    (BLACKWELL, "fp16 bf16", 48 / 4096, 1 - 2**-17, 10 - 2**-20),
    (f"{B200} {BLACKWELL}", "tf32", 56 / 4096, 1 - 2**-17, 10 - 2**-20),
    (f"{B200} {BLACKWELL}", "e4m3 e5m2", 32 / 4096, 1 - 2**-17, 10 - 2**-20),
]
WORKED = {
    (gpu, name): {"block": block, "aligned_bits": aligned_bits, "sum_bits": sum_bits}
    for gpus, names, block, aligned_bits, sum_bits in WORKED_RESULTS
    for gpu in gpus.split()
    for name in names.split()
}


def test_every_tensor_core_has_worked_results():
    assert set(WORKED) == {(gpu.name, name) for gpu in GPUS.values() for name in gpu.tensor_cores}


@pytest.mark.parametrize(("gpu", "name"), WORKED)
def test_small_products_are_lost_only_in_the_block_of_a_large_one(gpu, name):
    # The first two products, 2^16 and -2^16, cancel, and the other 62 are 1/4096 each. Those that share the first
    # step are cut to zero and the rest add exactly, which leaves (64 - block) / 4096.
    a, b = [256, -256] + [1 / 64] * 62, [256, 256] + [1 / 64] * 62
    assert tensor_core_dot(a, b, 0, gpu, name).item() == WORKED[gpu, name]["block"]


@pytest.mark.parametrize(("gpu", "name"), WORKED)
def test_a_term_keeps_a_fixed_number_of_bits_below_the_largest(gpu, name):
    # The products, 2^8 and -2^8, cancel. That leaves c, cut down to 1 - 2^(8 - aligned_bits).
    assert tensor_core_dot([16, -16], [16, 16], 1 - 2**-24, gpu, name).item() == WORKED[gpu, name]["aligned_bits"]


@pytest.mark.parametrize(("gpu", "name"), WORKED)
def test_a_sum_that_carries_is_cut_toward_zero(gpu, name):
    # Four products of 2.25 and c add up to just under 10, whose exponent is 3. That is cut to 10 - 2^(3 - sum_bits).
    assert tensor_core_dot([1.5] * 4, [1.5] * 4, 1 - 2**-24, gpu, name).item() == WORKED[gpu, name]["sum_bits"]


@pytest.mark.parametrize(("gpu", "name"), WORKED)
def test_no_sum_keeps_more_bits_than_its_fp32_accumulator(gpu, name):
    # The result is FP32, so no dot product need show a larger value.
    assert GPUS[gpu].tensor_cores[name].sum_bits <= 23


# What each GPU makes of 1 + 3/4096, which lies three quarters of the way from 1 to the next TF32 value. The captures do
# not test this conversion: it is read from published reports, and tests/gpu/test_tensor_cores.py tries it on a device.
TF32_OPERAND = {
    **dict.fromkeys(["a100", "sm80", *f"{AMPERE} {ADA} {HOPPER} {B200} {BLACKWELL}".split()], 1 + 1 / 1024),
    **dict.fromkeys(["mi300x", "mi325x", "cdna3"], 1),
}


@pytest.mark.parametrize("gpu", [name for name, gpu in GPUS.items() if gpu.has(TF32)])
def test_only_cdna3_truncates_tf32_operands(gpu):
    operand, identity = torch.full((64, 64), 1 + 3 / 4096), torch.eye(64)
    with fplint.emulate("high", gpu=gpu):
        result = operand @ identity
    assert result.unique().tolist() == [TF32_OPERAND[gpu]]


def test_a_gpu_without_tf32_does_not_truncate_to_it():
    assert [gpu.name for gpu in GPUS.values() if gpu.truncates_tf32 and not gpu.has(TF32)] == []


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
