"""`fplint.compare` and `assert_equivalent` on code that can run in FP64."""

import copy
import inspect
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fplint
from fplint.testing import assert_equivalent


def test_the_package_can_be_called_and_costs_no_torch_until_then():
    code = "import sys, fplint; assert callable(fplint.compare) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert "train" in inspect.signature(fplint.compare).parameters


def test_results_are_compared_as_files_are(x):
    assert fplint.compare({"y": x}, {"y": x.bfloat16()}).verdict == "rounding"
    assert fplint.compare(x, x * 1.001).verdict == "different"
    assert_equivalent(x, x.bfloat16().float(), formats="bf16")
    with pytest.raises(AssertionError, match="only if bf16"):
        assert_equivalent(x, x.bfloat16().float())


def test_the_first_saved_activation_that_differs_is_named_beside_the_worst(x):
    a = {f"layer{n}": x + n for n in (10, 11, 2, 1)}
    b = {name: value * {"layer2": 1.01, "layer11": 2}.get(name, 1) for name, value in a.items()}
    report = fplint.compare(dict(sorted(a.items())), b)
    assert report.to_dict()["first"]["layer"] == "layer2"
    assert "The worst is layer11" in str(report)


def test_rounding_comes_with_the_closer_side_and_tolerances_that_pass(net, x):
    narrow = copy.deepcopy(net).bfloat16()
    found = fplint.compare(narrow, net, x).to_dict()
    exact, result = copy.deepcopy(net).double()(x.double()), narrow(x.bfloat16())
    assert (found["verdict"], found["explained_by"], found["closer"]) == ("rounding", "bf16", "b")
    assert found["reference_error"]["a"] == pytest.approx(((result - exact).norm() / exact.norm()).item())
    torch.testing.assert_close(result.float(), net(x), rtol=found["rtol"], atol=found["atol"])


def test_a_bug_far_below_bf16s_noise_fails_the_assertion(x):
    def port(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 1e-6).sqrt()

    assert_equivalent(lambda x: F.layer_norm(x, (16,), eps=1e-6), port, x.bfloat16())
    with pytest.raises(AssertionError, match=r"A uses 1e-05 in native_layer_norm, where B uses 1e-06"):
        assert_equivalent(lambda x: F.layer_norm(x, (16,)), port, x.bfloat16())


def test_sides_inputs_and_generators_are_left_as_they_were(x):
    model, cache = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.zeros(4)

    def port(x):
        cache.add_(1)
        return model(x.mul_(1)) * cache

    before, state, given = copy.deepcopy(model.state_dict()), torch.get_rng_state(), x.clone()
    assert fplint.compare(model, port, x, train=True).verdict == "identical"
    torch.testing.assert_close((model.state_dict(), x, cache), (before, given, torch.zeros(4)), rtol=0, atol=0)
    assert torch.get_rng_state().equal(state)
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


def test_both_sides_draw_the_same_numbers_in_any_dtype(x):
    assert_equivalent(
        lambda x: F.dropout(x + torch.randn_like(x)), lambda x: F.dropout(x.half() + torch.randn(24, 16)), x
    )
    report = fplint.compare(F.dropout, lambda x: x, x)
    assert report.verdict == "different"
    assert "A drew random numbers" in str(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_changed_weight_inside_a_fused_one_is_named(x, dtype):
    torch.manual_seed(0)
    split, fused = nn.ModuleDict({name: nn.Linear(16, 16, bias=False) for name in "qkv"}), nn.Linear(16, 48, bias=False)
    fused.weight.data = torch.cat([layer.weight.data for layer in split.values()]).to(dtype)

    def original(x):
        return torch.cat([layer(x) for layer in split.values()], -1)

    assert fplint.compare(original, fused, x).verdict != "different"
    fused.weight.data[20, 3] += 0.01
    found = fplint.compare(original, fused, x).to_dict()
    assert found["verdict"] == "different"
    assert [(each["a"], each["b"]) for each in found["weights"]] == [("k.weight", "weight")]


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounding"), (1.0001, "different")])
def test_the_rounding_of_stacked_and_padded_weights_excuses_nothing(x, factor, verdict):
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3)))
    stacked = F.pad(torch.stack([layer.weight.data for layer in layers]), (0, 0, 0, 4)).bfloat16()

    def port(x):
        for weight in stacked:
            x = F.linear(x.bfloat16(), weight)[:, :16] * factor
        return x

    found = fplint.compare(layers, port, x).to_dict()
    assert (found["verdict"], found["judged"]) == (verdict, [])


def test_a_folded_batch_norm_is_judged_and_not_called_proven(x):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))
    model(x * 3 + 1)
    folded = nn.utils.fuse_linear_bn_eval(*model.eval())
    found = fplint.compare(model, folded, x).to_dict()
    assert found["verdict"] == "rounding"
    assert {"a", "b"} == {part["side"] for part in found["judged"]}
    assert fplint.compare(model, lambda x: folded(x) * 1.0001, x).verdict == "different"


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slip):
        ctx.save_for_backward(x)
        ctx.slip = slip
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * x.sigmoid() * (1 + ctx.slip * x * (1 - x.sigmoid())), None


def test_a_wrong_backward_shows_only_in_the_gradients(net, x):
    def port(slip):
        return lambda x: net[2:](Swish.apply(net[0](x), slip))

    assert_equivalent(net, port(1.001), x)
    assert_equivalent(net, port(1), x, train=True, loss=lambda output, x: output.square().mean())
    found = fplint.compare(net, port(1.001), x, train=True).to_dict()
    lines, start = inspect.getsourcelines(Swish.backward)
    assert found["first"]["b"]["backward"]
    assert found["first"]["b"]["lines"][0]["line"] == start + len(lines) - 1
    wrong = {entry["name"] for entry in found["entries"] if entry["verdict"] == "different"}
    assert wrong == {"gradient of input 0", "gradient of 0.weight", "gradient of 0.bias"}


def test_right_maths_that_overflows_is_different_and_one_that_cancels_gets_a_warning(x):
    found = fplint.compare(
        lambda x: x.softmax(-1), lambda x: x.exp() / x.exp().sum(-1, True), (x * 10).half()
    ).to_dict()
    assert (found["verdict"], found["first"]["b"]["op"]) == ("different", "exp")
    found = fplint.compare(lambda x: x.var(-1, False), lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, x + 1000).to_dict()
    assert (found["verdict"], found["rtol"]) == ("rounding", None)
    assert "the precision is not enough" in found["warnings"][0]
    with pytest.raises(AssertionError, match="the precision is not enough"):
        assert_equivalent(lambda x: x.var(-1, False), lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, x + 1000)


def test_only_the_positions_that_are_padding_may_differ(x):
    def zeroing(rows):
        return lambda x, attention_mask: x.index_fill(1, torch.tensor(rows), 0)

    inputs = {"x": x.view(2, 12, 16), "attention_mask": (torch.arange(12) >= 2).expand(2, 12).long()}
    assert "marks as padding" in str(report := fplint.compare(zeroing([0]), zeroing([1]), **inputs, train=True))
    assert report.verdict == "identical"
    assert fplint.compare(zeroing([0]), zeroing([2]), **inputs).verdict == "different"


def test_nan_on_both_sides_gets_a_warning(x):
    assert "Both sides return NaN" in str(fplint.compare(torch.log, torch.log, x))


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        (lambda x: x @ x, {}, r"running B \(<lambda>\) failed"),
        (lambda x: (x, x), {}, r"(?s)differ in structure.*B returns \[0\]"),
        (lambda x: x[0], {}, r"(?s)differ in shape.*B returns output of shape \(16,\)"),
        (lambda x: None, {}, "B returns None"),
        (nn.ReLU, {}, "B is the class ReLU"),
        (torch.ones(2), {}, "A can be called and B cannot"),
        (torch.relu, {"loss": torch.sum}, "pass train=True"),
        (torch.relu, {"terms": 4}, "for two results"),
    ],
)
def test_a_mistake_gets_a_message_that_names_the_side(x, b, options, message):
    with pytest.raises(fplint.FplintError, match=message):
        fplint.compare(torch.relu, b, x, **options)
