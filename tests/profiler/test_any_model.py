"""Kinds of model that once gave a wrong figure, a slow fallback or an error."""

import gc
import math

import pytest
import torch
from scipy.stats import spearmanr
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fplint
from fplint.profiler.measure import adjoint, sensitivity


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.function, self.last = nn.Linear(64, 64), function, nn.Linear(64, 8)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def profiled(function, train=False, **options):
    training = {"train": True, "loss": lambda output, _: output.square().mean()} if train else {}
    return fplint.profile(Around(function), torch.randn(2, 16, 64), **training, **options).to_dict()


def errors(report):
    return {name: each["error"] for name, each in report["recipes"].items() if name != "highest"}


def attend(x):
    return (x @ x.transpose(-1, -2)).softmax(-1) @ x


def flexibly(x):
    heads = x.view(2, 16, 4, 16).transpose(1, 2)
    causal = create_block_mask(lambda b, h, i, j: i >= j, None, None, 16, 16, device="cpu")
    output = flex_attention(heads, heads, heads, lambda score, b, h, i, j: score - (i - j) / 8, causal)
    return output.transpose(1, 2).flatten(2)


def with_a_mask(x):
    heads, distance = x.view(2, 16, 4, 16).transpose(1, 2), torch.arange(16)[:, None] - torch.arange(16)
    mask = (-distance / 8).masked_fill(distance < 0, -math.inf).to(x.dtype)
    return functional.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).flatten(2)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_helper_errs_as_the_plain_one_does():
    assert errors(profiled(torch.jit.script(attend))) == pytest.approx(errors(profiled(attend)), rel=0.01)


@pytest.mark.parametrize("train", [False, True])
def test_flex_attention_errs_as_fused_attention_does(train):
    flex, fused = profiled(flexibly, train), profiled(with_a_mask, train)
    assert flex["recipes"]["highest"]["error"] < 1e-6
    assert errors(flex) == pytest.approx(errors(fused), rel=0.3)


@pytest.mark.parametrize(
    ("function", "plain"),
    [
        (lambda x: torch.cond(x.abs().sum() > 0, lambda y: y.sin(), lambda y: y.cos(), (x,)), torch.sin),
        (
            lambda x: while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y.tanh()), (torch.tensor(0), x))[1],
            lambda x: x.tanh().tanh(),
        ),
    ],
)
def test_control_flow_ops_err_as_python_does(function, plain):
    assert errors(profiled(function)) == pytest.approx(errors(profiled(plain)))


@pytest.mark.parametrize("train", [False, True])
def test_a_ctc_loss_under_cudnns_flags(train):
    def with_ctc(x):
        with torch.backends.cudnn.flags(enabled=False):
            chances = x.float().log_softmax(-1).transpose(0, 1)
            return x + functional.ctc_loss(chances, torch.ones(2, 3).long(), [16, 16], [3, 3])

    assert profiled(with_ctc, train)["recipes"]["highest"]["error"] < 1e-5
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("function", [functional.silu, functional.mish, lambda x: functional.group_norm(x, 4)])
def test_a_backward_op_without_a_derivative_is_still_probed(function):
    probed, exact = (profiled(function, True, formats="bf16", method=method) for method in ("adjoint", "exact"))
    assert probed["method"] == "adjoint"
    for ours, theirs in zip(probed["layers"], exact["layers"], strict=True):
        assert ours["sensitivity"]["bf16"] == pytest.approx(theirs["sensitivity"]["bf16"], rel=0.4)


def test_an_op_that_cannot_be_traced_is_our_limit():
    def scanning(x):
        return scan(lambda total, row: (total + row, total * row), torch.zeros_like(x[0]), x)[1]

    with pytest.raises(fplint.FplintError, match=r"(?s)fplint cannot trace.*`scan`.*a limit of fplint's"):
        profiled(scanning)


def test_a_fault_of_the_model_is_not_our_limit():
    with pytest.raises(fplint.FplintError, match=r"(?s)calling Around failed.*invalid for input") as raised:
        profiled(lambda x: x.view(7, -1))
    assert "limit" not in str(raised.value)


def test_a_kernel_that_only_the_cpu_may_lack_is_our_limit():
    report = profiled(lambda x: torch.fft.irfft(torch.fft.rfft(x)))
    assert report["recipes"]["fp16"]["failure"].endswith("on a CPU, so fplint cannot emulate it")


def test_a_model_in_bf16_is_widened_first():
    model = Around(functional.gelu).bfloat16()
    assert "model.float()" in fplint.profile(model, torch.randn(32, 64).bfloat16(), budget=1e-4).text()


def uneven(activation, depth=12):
    torch.manual_seed(0)

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + self.weight * super().forward(x)

    blocks = [Residual(nn.Linear(32, 32), activation()) for _ in range(depth)]
    for block, weight in zip(blocks, 1.5 ** -torch.randperm(depth).float(), strict=True):
        block.weight = float(weight)
    return nn.Sequential(*blocks), torch.randn(64, 32)


def sensitivities(report):
    return [layer.sensitivity["bf16"] for layer in report.layers]


def test_the_few_probes_of_a_costly_model_are_enough(monkeypatch):
    monkeypatch.setattr(adjoint, "_SPARE_FLOPS", 0)
    probed, exact = (fplint.profile(*uneven(nn.Tanh), formats="bf16", method=m) for m in ("adjoint", "exact"))
    assert probed.to_dict()["method"] == "adjoint"
    assert sensitivities(probed) == pytest.approx(sensitivities(exact), rel=0.3)


def test_a_costly_model_is_measured_in_groups_where_first_order_fails(monkeypatch):
    monkeypatch.setattr(sensitivity, "_SPARE_FLOPS", 0)
    options = {"formats": "bf16", "train": True, "loss": lambda output, _: output.square().mean()}
    grouped, exact = (fplint.profile(*uneven(nn.ReLU), **options, method=m) for m in ("adjoint", "exact"))
    assert any("measured in 3 groups" in note for note in grouped.to_dict()["notes"])
    assert math.hypot(*sensitivities(grouped)) == pytest.approx(math.hypot(*sensitivities(exact)), rel=0.2)
    assert spearmanr(sensitivities(grouped), sensitivities(exact))[0] > 0.7


def test_the_garbage_collector_is_left_as_it_was():
    before = gc.get_threshold(), gc.get_freeze_count()
    profiled(torch.tanh)
    assert (gc.get_threshold(), gc.get_freeze_count()) == before
