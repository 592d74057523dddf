"""Local errors, sensitivities and what they are errors of, against hooks and plain torch in double."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fplint
from fplint.numerics import tensor_core_dot

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def mlp():
    layers = [nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 48)]
    with torch.no_grad():
        layers[2].weight.mul_(0.02)  # its bias then dominates, and the layers before it matter little
    return nn.Sequential(*layers)


def convnet():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU(), nn.Conv2d(8, 8, 3, 2, 1, groups=2), nn.ConvTranspose2d(8, 4, 2))


CASES = {"mlp": (mlp, (16, 32)), "convnet": (convnet, (2, 3, 12, 12))}


def by_hook(model, x, name, dtype, relative):
    """The local and the final error with one layer's operands, bias and result rounded."""
    exact, local = copy.deepcopy(model).double(), []
    narrow = copy.deepcopy(model.get_submodule(name)).to(dtype).float()

    def hook(module, inputs, output):
        result = narrow(inputs[0].to(dtype).float()).to(dtype).double()
        local.append(relative(result, output))
        return result

    with torch.no_grad():
        expected = exact(x.double())
        exact.get_submodule(name).register_forward_hook(hook)
        final = relative(exact(x.double()), expected)
    return local[0], final


@pytest.mark.parametrize("case", CASES)
def test_the_exact_method_agrees_with_forward_hooks(case, relative):
    model, x = CASES[case][0](), torch.randn(CASES[case][1])
    layers = fplint.profile(model, x, method="exact").layers
    assert len(layers) == 3
    for layer in layers:
        for name, dtype in HALVES.items():
            local, final = by_hook(model, x, layer.name, dtype, relative)
            assert layer.local_error[name] == pytest.approx(local, rel=0.01)
            assert layer.sensitivity[name] == pytest.approx(final, rel=0.01)


@pytest.mark.parametrize("case", CASES)
def test_probes_agree_with_the_exact_method(case):
    model, x = CASES[case][0](), torch.randn(CASES[case][1])
    estimated, exact = fplint.profile(model, x), fplint.profile(model, x, method="exact")
    assert estimated.to_dict()["method"] == "adjoint"
    for ours, theirs in zip(estimated.layers, exact.layers, strict=True):
        for name in ("fp32", "tf32", "bf16", "fp16"):
            assert 0.5 < ours.sensitivity[name] / theirs.sensitivity[name] < 2


class Then(nn.Module):
    def __init__(self, function, features=32):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(32, 32), nn.Linear(32, features), function

    def forward(self, x):
        return self.function(self, x)


def test_a_step_that_no_derivative_sees_is_measured_directly(relative):
    model, x = Then(lambda self, x: self.last(self.first(x).sign())), torch.randn(256, 32)
    report = fplint.profile(model, x)
    assert report.to_dict()["method"] == "direct"
    assert "measured directly" in report.text(verbose=True).replace("\n ", "")
    _, expected = by_hook(model, x, "first", torch.bfloat16, relative)
    assert report.layers[0].sensitivity["bf16"] == pytest.approx(expected, rel=0.1)


def test_a_detached_path_still_counts(relative):
    model, x = Then(lambda self, x: self.last(self.first(x).detach())), torch.randn(64, 32)
    _, expected = by_hook(model, x, "first", torch.bfloat16, relative)
    assert 0.5 < fplint.profile(model, x).layers[0].sensitivity["bf16"] / expected < 2


def centred(logits):
    return logits - logits.mean(-1, keepdim=True)


TARGETS = torch.arange(64) % 32


@pytest.mark.parametrize(
    ("finish", "options"),
    [
        (lambda y: {"logits": y}, {}),
        (lambda y: y, {"logits": True}),
        (lambda y: F.cross_entropy(y, TARGETS), {}),
        (lambda y: {"loss": F.nll_loss(y.log_softmax(1), TARGETS)}, {}),
    ],
    ids=["named", "marked", "loss", "two-step loss"],
)
def test_logits_are_judged_without_their_mean(finish, options, relative):
    def forward(self, x):
        logits = self.last(self.first(x))
        return finish(logits)

    model, x = Then(forward), torch.randn(64, 32)
    model.last.bias.data -= 20
    plain = nn.Sequential(model.first, model.last)
    exact = copy.deepcopy(plain).double()(x.double()).detach()
    with fplint.emulate("autocast-bf16"):
        rounded = plain(x).detach().double()
    found = fplint.profile(model, x, **options).to_dict()["recipes"]["autocast-bf16"]
    assert found["error"] == pytest.approx(relative(centred(rounded), centred(exact)), rel=1e-3)
    assert found["error"] > 10 * relative(rounded, exact)
    assert found["top1_agreement"] == (rounded.argmax(1) == exact.argmax(1)).double().mean()
    kl = F.kl_div(rounded.log_softmax(1), exact.log_softmax(1), log_target=True, reduction="batchmean")
    assert found["kl"] == pytest.approx(float(kl), rel=1e-6)


def test_each_output_counts_over_its_own_norm(relative):
    model, x = Then(lambda self, x: (1e6 * self.first(x), self.last(x))), torch.randn(64, 32)
    exact = copy.deepcopy(model).double()(x.double())
    with fplint.emulate("high"):
        errors = [relative(ours.detach(), theirs.detach()) for ours, theirs in zip(model(x), exact, strict=True)]
    found = fplint.profile(model, x, formats="tf32").to_dict()["recipes"]["high"]["error"]
    assert found == pytest.approx(sum(error**2 for error in errors) ** 0.5, rel=1e-3)


def test_long_positive_sums_are_corrected_to_the_tensor_cores(relative):
    model, x = nn.Linear(8192, 16, bias=False), torch.rand(16, 8192)
    model.weight.data.uniform_()
    real = relative(
        tensor_core_dot(x[:, None], model.weight, gpu="a100", fmt="tf32"), x.double() @ model.weight.double().T
    )
    report = fplint.profile(model, x, formats="tf32", gpu="a100")
    layer = report.layers[0]
    assert layer.corrected["tf32"] > 10
    for figure in (layer.local_error["tf32"], report.to_dict()["recipes"]["high"]["error"]):
        assert figure == pytest.approx(real, rel=0.1)
    assert 0.5 < layer.sensitivity["tf32"] / real < 2
    assert "tensor-core model corrected tf32" in report.text(verbose=True)


def test_convolutions_are_sampled_too():
    model, x = nn.Conv2d(1024, 4, 3, stride=2, padding=1, groups=2, bias=False), torch.rand(1, 1024, 9, 9)
    model.weight.data.uniform_()
    assert fplint.profile(model, x, formats="tf32", gpu="a100").layers[0].corrected["tf32"] > 3


def test_ordinary_data_needs_no_correction():
    assert fplint.profile(nn.Linear(768, 64), torch.randn(32, 768)).layers[0].corrected.keys() <= {"fp32"}


@pytest.mark.parametrize("scale", [1.0, 1e-6])
def test_errors_lie_under_their_bounds(scale):
    model, x = nn.Linear(256, 32, bias=False), scale * torch.randn(16, 256)
    (matmul,) = fplint.profile(model, x, gpu="h100", formats="tf32,bf16,fp16,fp8").layers[0].matmuls
    weight = model.weight.detach().double()
    condition = (x.double().abs() @ weight.abs().T).norm() / (x.double() @ weight.T).norm()
    assert matmul.condition == pytest.approx(float(condition), rel=1e-4)
    assert matmul.flops == 2 * 16 * 256 * 32
    for name, error in matmul.local_error.items():
        assert 0 < error <= matmul.probable_bound[name] <= matmul.worst_case_bound[name]


def test_a_path_through_numpy_still_counts(relative):
    def forward(self, x):
        hidden = self.first(x)
        return self.last(torch.from_numpy(hidden.detach().double().numpy()).to(hidden.dtype) - 0.9 * self.first.bias)

    model, x = Then(forward), torch.randn(64, 32) / 100
    _, expected = by_hook(model, x, "first", torch.bfloat16, relative)
    assert fplint.profile(model, x, method="exact").layers[0].sensitivity["bf16"] == pytest.approx(expected, rel=0.1)


def test_a_sample_is_judged_on_its_probabilities():
    report = fplint.profile(Then(lambda self, x: self.last(x).softmax(1).multinomial(1)), torch.randn(64, 32))
    assert report.to_dict()["judged"] == "what enters `multinomial`"
    assert 1e-4 < report.layers[0].sensitivity["bf16"] < 1e-2


@pytest.mark.parametrize("name", ["logits", "scores"])
@pytest.mark.parametrize("least", [-1e4, -torch.inf, "finfo"])
def test_masks_do_not_hide_the_error(least, name):
    def forward(self, x):
        logits = self.last(x)
        return {
            name: logits.masked_fill(TARGETS[:32] < 5, torch.finfo(logits.dtype).min if least == "finfo" else least)
        }

    recipes = fplint.profile(Then(forward), torch.randn(64, 32)).to_dict()["recipes"]
    assert 1e-3 < recipes["bf16"]["error"] < 1e-2
    assert name == "scores" or recipes["fp16"]["kl"] < 1e-6
