import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fplint.domain.formats import BF16, E4M3, FP16, FP32, FP64, TF32
from fplint.domain.gpus import GPUS
from fplint.domain.schemes import scheme_of
from fplint.ops.table import MATMULS, value_of
from fplint.runtime.apply import pinned
from fplint.runtime.emulate import matmul
from fplint.runtime.emulate.matmul import multiply

aten = torch.ops.aten
A100 = GPUS["a100"]


def convolution(transposed):
    return [(2, 8, 9, 9), (8, 4, 2, 2), (8,), [2, 2], [0, 0], [1, 1], transposed, [0, 0], 2]


def backward(wanted):
    return [(2, 8, 7, 7), (2, 6, 9, 9), (8, 6, 3, 3), None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, wanted]


CALLS = [  # op, arguments with shapes for tensors, K
    (aten.mm.default, [(32, 48), (48, 16)], 48),
    (aten.addmm.default, [(16,), (32, 48), (48, 16)], 48),
    (aten.bmm.default, [(2, 32, 48), (2, 48, 16)], 48),
    (aten.baddbmm.default, [(16,), (2, 32, 48), (2, 48, 16)], 48),
    (aten.addbmm.default, [(16,), (2, 32, 48), (2, 48, 16)], 96),
    (aten.addmv.default, [(320,), (320, 48), (48,)], 48),
    (aten.convolution.default, convolution(False), 16),
    (aten.convolution.default, convolution(True), 4),
    (aten.convolution_backward.default, backward([True, False, False]), 72),
    (aten.convolution_backward.default, backward([False, True, False]), 98),
]


def filled(shapes, fill=torch.randn):
    return [fill(each, dtype=torch.float64) if isinstance(each, tuple) else each for each in shapes]


@pytest.mark.parametrize(("op", "shapes", "terms"), CALLS)
def test_errors_are_those_of_rounding_normal_data(op, shapes, terms, error):
    args = filled(shapes)
    exact = value_of(op(*args))
    expected = {FP16: 2.9e-4 * 1.22, BF16: 2.3e-3 * 1.22, E4M3: 3.7e-2, TF32: 2.9e-4 * (op is not aten.addmv.default)}
    for fmt, size in (expected | {FP32: 0}).items():
        result = multiply(op, args, {}, scheme_of(fmt), A100)
        assert result.dtype == torch.float32
        assert error(result, exact) == pytest.approx(size, rel=0.2, abs=1e-6)


@pytest.mark.parametrize(("op", "shapes", "terms"), CALLS)
def test_terms_and_flops(op, shapes, terms):
    args, product = filled(shapes, torch.ones), MATMULS[op]
    with FlopCounterMode(display=False) as counter:
        result = op(*args)
    assert product.terms(args) == terms == value_of(result).max().item() - (product.bias is not None)
    if op in (aten.addmv.default, aten.addbmm.default):  # torch's counter knows only the same work as a plain matmul
        with FlopCounterMode(display=False) as counter:
            args[1] @ (args[2] if op is aten.addbmm.default else args[2][:, None])
    assert product.flops(args, result) == counter.get_total_flops() > 0


def test_the_mi300x_truncates(error):
    args = filled([(64, 256), (256, 64)])
    assert error(
        multiply(aten.mm.default, args, {}, scheme_of(TF32), GPUS["mi300x"]), torch.mm(*args)
    ) == pytest.approx(7.6e-4, rel=0.1)


@pytest.mark.parametrize("fmt", [FP64, TF32, BF16, E4M3], ids=lambda fmt: fmt.name)
def test_slicing_a_large_weight_changes_nothing(fmt, monkeypatch, error):
    args = [each.float() for each in filled([(50,), (8, 16), (16, 50)])]
    whole = multiply(aten.addmm.default, args, {"alpha": 2}, scheme_of(fmt), A100)
    monkeypatch.setattr(matmul, "SLICE_ELEMENTS", 112)
    assert error(multiply(aten.addmm.default, args, {"alpha": 2}, scheme_of(fmt), A100), whole) < 1e-6


@pytest.mark.parametrize("bias", [None, (32,), (16, 32)])
def test_the_fp8_kernel_is_called_as_it_is_emulated(bias, monkeypatch, error):
    args = [each.bfloat16() for each in filled([*filter(None, [bias]), (16, 64), (64, 32)])]
    op = aten.addmm.default if bias else aten.mm.default
    monkeypatch.setattr(pinned, "_has_fp8_kernel", lambda *_: True)  # torch has a slow one for the CPU
    with pinned.Pinning(scheme_of(E4M3)):
        assert error(op(*args), multiply(op, args, {}, scheme_of(E4M3), A100)) < 5e-3
