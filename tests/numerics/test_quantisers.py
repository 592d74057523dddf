"""Each low-bit scheme against torchao's own tensors, bit for bit."""

import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import Float8Tensor, Int8Tensor, IntxUnpackedToInt8Tensor, PerRow

from fplint.domain.schemes import SCHEMES
from fplint.numerics.quantisers import quantised


def int4(x):
    group = next(size for size in (128, 64, 32) if x.shape[1] % size == 0)
    return IntxUnpackedToInt8Tensor.from_hp(x, (1, group), torch.int4).dequantize()


def mx(dtype):
    return lambda x: MXTensor.to_mx(x, dtype, 32, ScaleCalculationMode.RCEIL).dequantize(x.dtype)


def nvfp4(x):
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max())).dequantize()


TORCHAO = {
    "int8": lambda x: Int8Tensor.from_hp(x, PerRow()).dequantize(),
    "int8-weights": lambda x: Int8Tensor.from_hp(x, PerRow()).dequantize(),
    "int4-weights": int4,
    "fp8-rows": lambda x: Float8Tensor.from_hp(x, granularity=PerRow()).dequantize(),
    "mxfp8": mx(torch.float8_e4m3fn),
    "mxfp4": mx(torch.float4_e2m1fn_x2),
    "nvfp4": nvfp4,
}


def matrices(columns):
    normal = torch.randn(64, columns, generator=torch.Generator().manual_seed(columns))
    holes = normal.clone()
    holes[::3], holes[1::3, :128], holes[2::3, 16:32] = 0, 0, 0
    ties = torch.arange(-32 * columns, 32 * columns).view(64, columns) % 61 / 4 - 7.5
    yield from (normal, normal**5, holes, ties, normal * 0)
    yield from (normal * 2.0**exponent for exponent in (-140, -130, -126, -120, -112, -60, -24, -15, 12, 100))
    yield normal * 2.0 ** torch.linspace(-135, 10, 64).round()[:, None]
    yield normal * 2.0 ** torch.linspace(-40, 10, columns).round()


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.to(theirs.dtype), theirs, rtol=0, atol=0, equal_nan=True)


def test_every_low_bit_scheme_is_compared():
    assert set(TORCHAO) == {name for name, scheme in SCHEMES.items() if scheme.is_low_bit}


@pytest.mark.parametrize("columns", [256, 576, 96])
@pytest.mark.parametrize("name", TORCHAO)
def test_weights_are_torchaos(name, columns):
    scheme = SCHEMES[name]
    for dtype in (torch.float32, torch.bfloat16, *([torch.float16] if scheme.keeps_dtype else [])):
        for x in (each.to(dtype) for each in matrices(columns)):
            if x.isfinite().all():
                assert_same(quantised(x, scheme.weight), TORCHAO[name](x))


@pytest.mark.parametrize("name", [name for name in TORCHAO if SCHEMES[name].activation.is_scaled])
def test_activations_are_torchaos(name):
    def theirs(x):
        if name == "fp8-rows":
            return Float8Tensor.from_hp(x, granularity=PerRow(), hp_value_lb=1e-12).dequantize()
        return TORCHAO[name](x)

    for x in (each.bfloat16() for each in matrices(128)):
        assert_same(quantised(x.view(4, 16, 128), SCHEMES[name].activation).view_as(x), theirs(x))
