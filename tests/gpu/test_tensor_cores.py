"""The tensor-core model against real matmuls."""

import pytest
import torch

from fplint.domain.formats import E4M3, FORMATS, TF32
from fplint.domain.schemes import scheme_of
from fplint.numerics import fp32_dot, tensor_core_dot
from fplint.numerics.bounds import magnitude, underflow_floor, worst_case_bound
from fplint.numerics.rounding import dtype_of, round_to
from fplint.ops.flags import Pin, flags_for

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]

ROWS = 4096  # enough outputs to fill the device, so that cuBLAS has no reason to split K
SAMPLE = 32


@pytest.fixture(params=["fp16", "bf16", "tf32", "e4m3"])
def fmt(request, gpu):
    if request.param not in gpu.tensor_cores:
        pytest.skip(f"no model of {request.param} on the {gpu.label}")
    return FORMATS[request.param]


@pytest.fixture
def rows(stand_in):
    return SAMPLE if stand_in else ROWS


def on_device(a, b, fmt):
    """A corner of a @ b.T, with an FP32 result so that no last rounding hides the accumulator."""
    a, b = (x.cuda().to(dtype_of(fmt)) for x in (a, b))
    with Pin(flags_for(fmt)):
        if fmt == E4M3:
            one = torch.ones((), device="cuda")
            result = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=True)
        else:
            result = torch.mm(a, b.T, out_dtype=torch.float32) if fmt.bytes == 2 else a @ b.T
    return result[:SAMPLE, :SAMPLE].cpu()


def operands(sample, terms, rows):
    return sample(2, rows, terms, generator=torch.Generator().manual_seed(0))


def expect_same_bits(figures, a, b, gpu, fmt, share):
    measured, modelled = on_device(a, b, fmt), tensor_core_dot(a[:SAMPLE, None], b[:SAMPLE], 0, gpu, fmt)
    figures.note("errors", figures.errors(modelled, measured, a[:SAMPLE].double() @ b[:SAMPLE].double().T))
    figures.expect("share of equal results", (measured == modelled).float().mean(), share, 1, hardware_only=True)


@pytest.mark.parametrize("terms", [128, 2048])
@pytest.mark.parametrize("sample", [torch.randn, torch.rand])
def test_one_accumulator_matches_bit_for_bit(gpu, fmt, sample, terms, rows, figures):
    expect_same_bits(figures, *round_to(operands(sample, terms, rows), fmt), gpu, fmt, share=1)


def test_tf32_operands_are_rounded_to_nearest(gpu, rows, figures):
    if "tf32" not in gpu.tensor_cores:
        pytest.skip(f"no model of tf32 on the {gpu.label}")
    # Kernels may break a tie either way.
    expect_same_bits(figures, *operands(torch.randn, 128, rows), gpu, TF32, share=0.9)


def test_a_split_sum_is_within_the_bound_and_no_worse_than_the_model(gpu, fmt, figures):
    a, b = operands(torch.rand, 16_384, SAMPLE)
    exact = a.double() @ b.double().T
    error, modelled = on_device(a, b, fmt) - exact, tensor_core_dot(a[:, None], b, 0, gpu, fmt) - exact
    scale = magnitude(a.double(), fmt) @ magnitude(b.double(), fmt).T
    bound = worst_case_bound(16_384, scheme_of(fmt), gpu) * scale + underflow_floor(16_384, scheme_of(fmt))
    figures.expect("largest error over its bound", (error.abs() / bound).max(), 0, 1)
    figures.expect("error, device over model", error.norm() / modelled.norm(), 0, 1.1)


def test_fp32_has_the_error_of_one_fma_chain(rows, figures):
    a, b = operands(torch.randn, 2048, rows)
    result = on_device(a, b, FORMATS["fp32"])
    a, b = a[:SAMPLE], b[:SAMPLE]
    exact = a.double() @ b.double().T
    ratio = (result - exact).norm() / (fp32_dot(a[:, None], b) - exact).norm()
    figures.expect("error, device over model", ratio, 0.8, 1.2, hardware_only=True)
