"""The tensor-core model against real matmuls."""

import pytest
import torch

from fplint.domain.formats import E4M3, FORMATS, TF32
from fplint.domain.gpus import find_gpu
from fplint.domain.schemes import scheme_of
from fplint.numerics import fp32_dot, tensor_core_dot
from fplint.numerics.bounds import magnitude, underflow_floor, worst_case_bound
from fplint.numerics.rounding import dtype_of, round_to

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

ROWS = 4096  # enough outputs to fill the device, so that cuBLAS has no reason to split K
SAMPLE = 32


@pytest.fixture(params=["fp16", "bf16", "tf32", "e4m3"])
def fmt(request, gpu):
    if request.param not in gpu.tensor_cores:
        pytest.skip(f"no model of {request.param} on the {gpu.label}")
    return FORMATS[request.param]


@pytest.fixture
def gpu():
    return find_gpu(torch.cuda.get_device_name()) or pytest.skip("this GPU is not in the table")


def on_device(a, b, fmt, monkeypatch):
    """A corner of a @ b.T, with an FP32 result so that no last rounding hides the accumulator."""
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32" if fmt == TF32 else "ieee")
    a, b = (x.cuda().to(dtype_of(fmt)) for x in (a, b))
    if fmt == E4M3:
        one = torch.ones((), device="cuda")
        result = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=True)
    else:
        result = torch.mm(a, b.T, out_dtype=torch.float32) if fmt.bytes == 2 else a @ b.T
    return result[:SAMPLE, :SAMPLE].cpu()


def operands(sample, terms, rows=ROWS):
    return sample(2, rows, terms, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("terms", [128, 2048])
@pytest.mark.parametrize("sample", [torch.randn, torch.rand])
def test_one_accumulator_matches_bit_for_bit(gpu, fmt, sample, terms, monkeypatch):
    a, b = round_to(operands(sample, terms), fmt)
    modelled = tensor_core_dot(a[:SAMPLE, None], b[:SAMPLE], 0, gpu, fmt)
    assert (on_device(a, b, fmt, monkeypatch) == modelled).float().mean().item() == 1


def test_tf32_operands_are_rounded_to_nearest(gpu, monkeypatch):
    if "tf32" not in gpu.tensor_cores:
        pytest.skip(f"no model of tf32 on the {gpu.label}")
    a, b = operands(torch.randn, 128)
    modelled = tensor_core_dot(a[:SAMPLE, None], b[:SAMPLE], 0, gpu, TF32)
    # Kernels may break a tie either way.
    assert (on_device(a, b, TF32, monkeypatch) == modelled).float().mean().item() > 0.9


def test_a_split_sum_is_within_the_bound_and_no_worse_than_the_model(gpu, fmt, monkeypatch):
    a, b = operands(torch.rand, 16_384, rows=SAMPLE)
    exact = a.double() @ b.double().T
    error = on_device(a, b, fmt, monkeypatch) - exact
    scale = magnitude(a.double(), fmt) @ magnitude(b.double(), fmt).T
    assert (
        error.abs() <= worst_case_bound(16_384, scheme_of(fmt), gpu) * scale + underflow_floor(16_384, scheme_of(fmt))
    ).all()
    assert error.norm() <= 1.1 * (tensor_core_dot(a[:, None], b, 0, gpu, fmt) - exact).norm()


def test_fp32_has_the_error_of_one_fma_chain(monkeypatch):
    a, b = operands(torch.randn, 2048)
    result = on_device(a, b, FORMATS["fp32"], monkeypatch)
    a, b = a[:SAMPLE], b[:SAMPLE]
    exact = a.double() @ b.double().T
    assert ((result - exact).norm() / (fp32_dot(a[:, None], b) - exact).norm()).item() == pytest.approx(1, rel=0.2)
