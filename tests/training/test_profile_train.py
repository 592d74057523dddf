"""--train from end to end."""

import copy
import json
import textwrap

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import fplint
from fplint.cli import main

SOURCE = """
import torch
from torch import nn

def get_model():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

def get_inputs():
    return torch.randn(16, 16)

def get_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-5)
"""
LOSS = "\ndef get_loss(output, x):\n    return (output - x[:, :4]).square().mean()\n"


@pytest.fixture
def run(tmp_path, monkeypatch, without_worker):
    monkeypatch.chdir(tmp_path)

    def run(source, *options):
        (tmp_path / "model.py").write_text(source)
        return CliRunner().invoke(main, ["profile", "model.py", "--train", *options], catch_exceptions=False)

    return run


def loss(output, x):
    return (output - x[:, :4]).square().mean()


def test_the_text_says_that_bf16_weights_stall(run):
    result = run(SOURCE + LOSS, "--steps", "3", "--formats", "fp16", "--verbose")
    text = " ".join(result.stdout.split())
    assert result.exit_code == 0
    for part in ("bf16 weights stall", "AdamW at lr 1e-05", "GradScaler", "Scales from", "vs FP64"):
        assert part in text
    assert max(map(len, result.stdout.splitlines())) <= 80


@pytest.mark.parametrize("formats", ["bf16", "fp16"])
def test_the_code_to_paste_trains_even_with_a_loss_that_autocast_refuses(formats):
    def guarded(output, x):
        with torch.autocast("cpu", enabled=False):
            return nn.functional.binary_cross_entropy(output.float(), x[:, :4].sigmoid())

    model, x = nn.Sequential(nn.Linear(16, 256), nn.Linear(256, 4), nn.Sigmoid()), torch.randn(16, 16)
    report = str(fplint.profile(model, x, train=True, loss=guarded, formats=formats, gpu="a100"))
    code = textwrap.dedent(next(part for part in report.split("\n\n") if "torch.autocast" in part))
    names = {"torch": torch, "model": model, "inputs": (x,), "targets": x[:, :4].sigmoid(), "loss_fn": nn.BCELoss()}
    names["optimizer"] = torch.optim.SGD(model.parameters(), 0.1)
    expected = torch.autograd.grad(guarded(model(x), x), model[1].bias)[0]
    with fplint.emulate("highest"):
        exec(code.replace('GradScaler("cuda"', 'GradScaler("cpu"'), names)
    assert (model[1].bias.grad - expected).norm() < 0.05 * expected.norm()


def test_a_higher_rate_loses_less(run):
    low, high = (
        json.loads(run(SOURCE + LOSS, "--output-format", "json", "--formats", "bf16", *more).stdout)["training"]
        for more in ((), ("--lr", "1e-2"))
    )
    assert low["lost_updates"]["bf16"] > max(0.9, low["lost_updates"]["fp16"])
    assert high["lost_updates"]["bf16"] < 0.4
    assert high["optimizer"]["lr_source"] == "given"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (SOURCE, "needs a loss"),
        (SOURCE + LOSS.replace(".mean()", ""), "must be a scalar"),
        (SOURCE + LOSS.replace(".mean()", ".mean().item()"), "do not call .item()"),
        (SOURCE + LOSS.replace(".mean()", ".mean().detach()"), "does not depend"),
        (SOURCE + LOSS.replace(".mean()", ".mean() * 0"), "all zeros"),
        (SOURCE + LOSS.replace(".mean()", ".mean() * torch.nan"), "NaN"),
        (SOURCE.replace("4))", "4)).requires_grad_(False)") + LOSS, "no trainable parameter"),
    ],
)
def test_a_set_up_that_cannot_train_gets_a_clear_message(run, source, message):
    result = run(source)
    assert result.exit_code == 2
    assert message in " ".join(result.stderr.split())


def test_everything_comes_back_untouched():
    model = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
    x, outsider = torch.randn(16, 16), nn.Parameter(torch.ones(1))
    loss(model(x), x).backward()
    outsider.grad = torch.ones(1)

    def everything():
        return [*model.state_dict().values(), *(w.grad for w in model.parameters()), x, outsider, torch.get_rng_state()]

    def optimizer(twin):
        return torch.optim.AdamW([*twin.parameters(), outsider], 0.1)

    before = copy.deepcopy(everything())
    fplint.profile(model, x, train=True, loss=loss, optimizer=optimizer, steps=2)
    assert all(map(torch.equal, before, everything()))


def transformer():
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu")
    return nn.Sequential(nn.Linear(16, 16), block, nn.Linear(16, 4))


def relu_network():
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4))


@pytest.mark.parametrize(("build", "method"), [(transformer, "adjoint"), (relu_network, "direct")])
def test_gradient_errors_against_replays_and_plain_autograd(build, method):
    model, x = build(), torch.randn(64, 16)
    usual, exact = (
        fplint.profile(model, x, train=True, loss=loss, formats="bf16", method=name) for name in ("adjoint", "exact")
    )
    assert usual.to_dict()["method"] == method
    for ours, replayed in zip(usual.layers, exact.layers, strict=True):
        assert 0.5 < ours.sensitivity["bf16"] / replayed.sensitivity["bf16"] < 2
    assert set(usual.layers[-1].sensitivity_by_role) == {"forward", "input-gradient", "weight-gradient"}

    def gradient(model, x):
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss(model(x), x), list(model.parameters()))])

    reference = gradient(copy.deepcopy(model).double(), x.double())
    with fplint.emulate("autocast-bf16"):
        rounded = gradient(model, x)
    error = float((rounded - reference).norm() / reference.norm())
    assert usual.to_dict()["recipes"]["autocast-bf16"]["error"] == pytest.approx(error, rel=0.1)
