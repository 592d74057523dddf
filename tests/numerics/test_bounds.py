from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fplint.domain.formats import BF16, FORMATS, FP16, FP32, TF32
from fplint.domain.gpus import GPUS
from fplint.domain.schemes import Operand, Scheme
from fplint.numerics import fp32_dot, tensor_core_dot
from fplint.numerics.bounds import PROBABILITY, magnitude, probable_bound, underflow_floor, worst_case_bound
from fplint.numerics.rounding import round_to

CASES = [(gpu, fmt) for gpu in ("v100", "a100", "ada", "h100", "b200") for fmt in GPUS[gpu].tensor_cores]
CASES += [("a100", "fp32"), ("mi300x", "tf32")]


def scheme_for(fmt):
    """Unscaled, and also for a format that no layer can be set to."""
    return Scheme(fmt.name, Operand(fmt), Operand(fmt), FP32, {1: BF16, 2: fmt, 4: FP32}[fmt.bytes])


def results(a, b, fmt, gpu):
    if fmt.name in gpu.tensor_cores:
        total = tensor_core_dot(a, b, 0, gpu, fmt)
        return [round_to(total, scheme_for(fmt).result)]
    if fmt == TF32:
        a, b = round_to(a, TF32, "truncate"), round_to(b, TF32, "truncate")
    return [fp32_dot(a, b, order=order) for order in ("serial", "fma", "pairwise")]


@st.composite
def hard_dot_products(draw, fmt):
    """Values next to ties, subnormals, a large term before many small ones, and sums that cancel."""
    fractions = st.sampled_from([0, 0.999 * fmt.roundoff, 1.001 * fmt.roundoff, 0.999 * fmt.epsilon]) | st.floats(0, 1)
    powers = st.integers(-3, 3) | st.integers(fmt.min_exponent - fmt.fraction_bits - 2, 3)
    values = st.builds(lambda sign, f, e: sign * (1 + f) * 2.0**e, st.sampled_from([-1, 0, 1]), fractions, powers)
    runs = draw(st.lists(st.tuples(values, values, st.sampled_from([1, 1, 2, 33])), min_size=1, max_size=5))
    pairs = [(x, y) for x, y, count in runs for _ in range(count)]
    if draw(st.booleans()):
        nudge = 1 + draw(st.sampled_from([0, fmt.epsilon / 100, fmt.epsilon]))
        pairs += [(-x * nudge, y) for x, y in reversed(pairs)]
    return torch.tensor(pairs, dtype=torch.float64).unbind(1)


@pytest.mark.parametrize(("gpu", "name"), CASES)
@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(data=st.data())
def test_no_error_exceeds_the_worst_case(gpu, name, data):
    fmt, gpu = FORMATS[name], GPUS[gpu]
    a, b = data.draw(hard_dot_products(fmt))
    exact = sum(Fraction(x) * Fraction(y) for x, y in zip(a.tolist(), b.tolist(), strict=True))
    scale = (magnitude(a, fmt) @ magnitude(b, fmt)).item()
    bound = worst_case_bound(len(a), scheme_for(fmt), gpu) * scale + underflow_floor(len(a), scheme_for(fmt))
    for result in results(a, b, fmt, gpu):
        assert not result.isfinite() or abs(Fraction(result.item()) - exact) <= bound


@pytest.mark.parametrize(("name", "small"), [("fp32", 2.0**-24), ("tf32", 0.99 * 2.0**-24)])
def test_the_worst_case_is_nearly_reached(name, small):
    """After a leading 1, every small term is lost whole."""
    a = torch.tensor([1.0] + [small] * 20_000, dtype=torch.float64)
    fmt, gpu = FORMATS[name], GPUS["a100"]
    error = a.sum() - results(a, torch.ones_like(a), fmt, gpu)[0]
    assert 0.35 < error / a.sum() / worst_case_bound(len(a), scheme_for(fmt), gpu) <= 1


@pytest.mark.parametrize("sample", [torch.randn, torch.rand])
@pytest.mark.parametrize(("gpu", "name"), CASES)
def test_the_probable_bound_holds_as_often_as_it_says(gpu, name, sample):
    fmt, gpu = FORMATS[name], GPUS[gpu]
    a, b = sample(2, 200, 2048, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    scale = (a * b).abs().sum(1)
    bound = probable_bound(2048, scheme_for(fmt), gpu, concentration=((a * b).norm(dim=1) / scale).max().item())
    assert bound < worst_case_bound(2048, scheme_for(fmt), gpu)
    for result in results(a, b, fmt, gpu):
        assert ((result - (a * b).sum(1)).abs() <= bound * scale).float().mean() >= PROBABILITY


def test_one_term_costs_its_three_roundings():
    assert worst_case_bound(1, scheme_for(FP16), GPUS["h100"]) == pytest.approx(3 * 2**-11, rel=0.01)
