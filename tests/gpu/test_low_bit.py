"""Low-bit layers as a profile runs them on the CPU, against the device's kernels."""

import copy

import pytest
import torch
from torch import nn

from fplint.domain.formats import E4M3
from fplint.domain.plans import Plan
from fplint.domain.schemes import SCHEMES
from fplint.runtime.apply import apply, put_under_plan
from fplint.runtime.apply.quantising import config_on
from fplint.runtime.emulate import emulate

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
LOW_BIT = [name for name, scheme in SCHEMES.items() if scheme.is_low_bit]


@pytest.fixture
def layer():
    return nn.Sequential(nn.Linear(1024, 256, bias=False)).requires_grad_(False)


def plan_of(scheme):
    return Plan("bf16", {"0": scheme})


def without_torchao(layer, scheme):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fplint.runtime.apply.quantising.has_torchao", lambda: False)
        return put_under_plan(layer, plan_of(scheme), is_trial=True)


@pytest.fixture
def compare(layer, gpu, needs, figures):
    def compare(scheme, run):
        x = torch.randn(128, 1024)
        with emulate("bf16", gpu.name):
            emulated = without_torchao(copy.deepcopy(layer), scheme)(x)
        with torch.no_grad():
            measured = run(copy.deepcopy(layer).cuda(), x.cuda())
        figures.expect_same_error("forward", emulated, measured, layer.double()(x.double()))

    needs(SCHEMES["bf16"])
    return compare


def int8_kernel(x, weight):
    scales = [each.abs().amax(1, keepdim=True).float() / 127.5 for each in (x, weight)]
    a, b = ((each / scale).round().clamp(-128, 127).char() for each, scale in zip((x, weight), scales, strict=True))
    return (torch._int_mm(a, b.T) * scales[0] * scales[1].T).bfloat16()


def fp8_kernel(x, weight):
    scales = [each.abs().amax(1, keepdim=True).float() / E4M3.max for each in (x, weight)]
    a, b = ((each / scale).to(torch.float8_e4m3fn) for each, scale in zip((x, weight), scales, strict=True))
    return torch._scaled_mm(a, b.T, scales[0], scales[1].view(1, -1), out_dtype=torch.bfloat16, use_fast_accum=True)


KERNELS = {"int8": int8_kernel, "fp8-rows": fp8_kernel}


@pytest.mark.parametrize("scheme", KERNELS)
def test_a_scheme_errs_as_much_as_the_kernel_in_torch(scheme, needs, compare):
    """torchao calls these kernels, and they need no torchao."""
    needs(SCHEMES[scheme])
    compare(scheme, lambda layer, x: KERNELS[scheme](x.bfloat16(), layer[0].weight.bfloat16()))


@pytest.mark.parametrize("scheme", LOW_BIT)
def test_a_scheme_errs_as_much_as_in_torchao(scheme, needs, compare, stand_in):
    needs(SCHEMES[scheme])
    pytest.importorskip("torchao", reason="torchao is not installed")
    if not stand_in and config_on(SCHEMES[scheme], torch.device("cuda")) is not SCHEMES[scheme].torchao.config:
        pytest.skip(f"torchao's kernel for {scheme} does not run here")
    compare(scheme, lambda layer, x: apply(layer, plan_of(scheme))(x))


@pytest.mark.parametrize("scheme", LOW_BIT)
def test_emulated_quantising_errs_alike_on_both_devices(scheme, compare):
    """This is what a native profile runs without torchao. It tries no low-bit kernel."""
    compare(scheme, lambda layer, x: without_torchao(layer, scheme)(x))
