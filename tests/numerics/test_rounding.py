import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

from fplint.domain.formats import BF16, E4M3, E5M2, FP16, FP32, FP64, TF32
from fplint.numerics.rounding import round_scaled, round_stochastic, round_to, spacing

LIBRARY = {BF16: ml_dtypes.bfloat16, FP16: np.float16, E4M3: ml_dtypes.float8_e4m3fn, E5M2: ml_dtypes.float8_e5m2}
NARROW = [TF32, *LIBRARY]


def name(fmt):
    return fmt.name


def fp32_probes():
    """Every FP32 exponent and sign, at, just under and just over each tie of each format."""
    high = np.arange(1 << 20, dtype=np.uint32) << 12
    return np.concatenate([high, high + 1, high + 0xFFF]).view(np.float32)


def same_bits(ours, theirs):
    return np.all((np.isnan(ours) & np.isnan(theirs)) | ((ours == theirs) & (np.signbit(ours) == np.signbit(theirs))))


def rounded_exactly(value, fmt, mode):
    gap = Fraction(2) ** (max(math.frexp(value)[1] - 1, fmt.min_exponent) - fmt.fraction_bits)
    return float((round if mode == "nearest" else math.trunc)(Fraction(value) / gap) * gap)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("fmt", LIBRARY, ids=name)
def test_nearest_matches_ml_dtypes(fmt, dtype):
    x = fp32_probes()
    with np.errstate(all="ignore"):
        expected = x.astype(LIBRARY[fmt]).astype(np.float32)
    ours = round_to(torch.from_numpy(x).to(dtype), fmt)
    assert ours.dtype == dtype
    assert same_bits(ours.float().numpy(), expected)


@pytest.mark.parametrize("mode", ["nearest", "truncate"])
@pytest.mark.parametrize("fmt", [TF32, BF16], ids=name)
def test_integer_path_matches_the_general_one(fmt, mode):
    x = torch.from_numpy(fp32_probes())
    assert same_bits(round_to(x, fmt, mode).numpy(), round_to(x.double(), fmt, mode).float().numpy())


@pytest.mark.parametrize("mode", ["nearest", "truncate"])
@pytest.mark.parametrize("fmt", [FP32, *NARROW], ids=name)
def test_fp64_is_rounded_once(fmt, mode):
    starts = [(0, fmt.min_subnormal), (fmt.min_normal, fmt.min_subnormal), (1, fmt.epsilon), (-2, fmt.epsilon)]
    shares = [0, 0.49, 0.5 - 2**-28, 0.5, 0.5 + 2**-28, 0.51, 1 - 2**-28]
    values = [start + gap * (steps + share) for start, gap in starts for steps in range(3) for share in shares]
    ours = round_to(torch.tensor(values, dtype=torch.float64), fmt, mode)
    assert ours.tolist() == [rounded_exactly(value, fmt, mode) for value in values]


def test_truncation_stops_at_the_largest_value():
    x = torch.tensor([1e9, -1e9, math.inf])
    assert round_to(x, FP16, "truncate").tolist() == [65504, -65504, math.inf]


def test_narrow_input_keeps_its_dtype_and_is_not_changed():
    x = torch.tensor([1 + 2**-10, 3.0], dtype=torch.float16)
    assert round_to(x, BF16).dtype == torch.float16
    assert round_to(x, BF16).tolist() == [1, 3]
    assert round_to(x, TF32).tolist() == x.tolist() == [1 + 2**-10, 3]


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        (lambda x: round_to(x, TF32), 2.9e-4),
        (lambda x: round_to(x, FP16), 2.9e-4),
        (lambda x: round_to(x, TF32, "truncate"), 7.6e-4),
        (lambda x: round_to(x, BF16), 2.3e-3),
        (lambda x: round_scaled(x, E4M3), 3.7e-2),
    ],
)
def test_error_of_a_matmul_on_normal_data(rounding, expected):
    a, b = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    exact = a.double() @ b.double()
    assert ((rounding(a) @ rounding(b) - exact).norm() / exact.norm()).item() == pytest.approx(expected, rel=0.03)


def test_scaling_keeps_any_magnitude_in_range():
    x = torch.tensor([1.0, -0.5, 0.26])
    for scale in (1e-30, 1e30):
        assert (round_scaled(x * scale, E4M3) / scale).tolist() == pytest.approx([1, -0.5, 120 / 448])
    assert round_scaled(torch.zeros(2), E4M3).tolist() == [0, 0]


@pytest.mark.parametrize(("fmt", "dtype"), [(FP16, np.float16), (FP32, np.float32), (FP64, np.float64)])
def test_spacing_matches_numpy(fmt, dtype):
    x = np.array([0, fmt.min_subnormal, fmt.min_normal, 0.999, 1, 1.25, 2, 1000], dtype=dtype)
    assert spacing(torch.from_numpy(-x), fmt).tolist() == np.spacing(x).tolist()


@pytest.mark.parametrize("sign", [1, -1])
def test_stochastic_rounding_is_unbiased_between_the_neighbours(sign):
    x = torch.full((100_000,), sign * (1 + 0.2 * BF16.epsilon))
    rounded = sign * round_stochastic(x, BF16, torch.Generator().manual_seed(0))
    assert rounded.unique().tolist() == [1, 1 + BF16.epsilon]
    assert (rounded > 1).float().mean().item() == pytest.approx(0.2, abs=0.005)
