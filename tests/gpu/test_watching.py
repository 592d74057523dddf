"""The watcher on the device."""

import copy
import linecache
import time
from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fplint
from fplint.domain.schemes import SCHEMES
from fplint.ops.private import function_modes, push_function_mode, remove_function_mode

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
TARGET, LONG_STEP = 1.05, 0.025  # the watcher's cost is mostly fixed, so the target is for steps of this many seconds


@contextmanager
def watching(training):
    with ExitStack() as stack:
        for mode in function_modes():  # the stand-in's, under which the watcher would not record the loss
            remove_function_mode(mode)
            stack.callback(push_function_mode, mode)
        yield stack.enter_context(fplint.watch(training.model, training.optimizer))


def assert_uneventful(watch, steps):
    run = watch.to_dict()
    assert (run["steps"], run["failure"], list(run["notes"])) == (steps, None, []), run


class Training:
    def __init__(self, model, half, loss=lambda output, x: F.mse_loss(output.float(), x)):
        self.model, self.dtype, self.loss = model.cuda(), HALVES[half], loss
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        self.scaler = torch.amp.GradScaler("cuda", 2**15, enabled=half == "fp16")

    def run(self, x, steps):
        """Return the seconds that a step took."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cuda", self.dtype):
                output = self.model(x)
            loss = self.loss(output, x)
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))


@pytest.mark.parametrize("half", HALVES)
def test_watching_changes_no_weight(half, needs):
    needs(SCHEMES[half])
    model, x = mlp(), torch.randn(64, 32).cuda()
    bare, watched = Training(copy.deepcopy(model), half), Training(model, half)
    bare.run(x, 10)
    with watching(watched) as watch:
        watched.run(x, 10)
    assert_uneventful(watch, 10)
    torch.testing.assert_close(watched.model.state_dict(), bare.model.state_dict(), rtol=0, atol=0)


def test_a_late_failure_is_replayed_and_explained():
    def loss(output, _):
        return -(1 - output.sigmoid()).log().mean()

    training, x = Training(mlp(), "fp16", loss), torch.randn(64, 32).cuda()
    with watching(training) as watch:
        training.run(x, 3)
        training.model[2].bias.data[0] = 10  # its sigmoid rounds to 1 in fp16
        training.run(x, 1)
    failure = watch.failure
    assert failure, watch.to_dict()["notes"]
    assert (failure.step, failure.cause) == (3, "precision"), failure.reason
    assert "sigmoid" in linecache.getline(failure.file, failure.line)


@pytest.mark.parametrize("half", HALVES)
def test_watching_costs_little(half, needs, stand_in, figures):
    def seconds(x, steps):
        before = training.run(x, steps // 8)
        with watching(training) as watch:
            watched = training.run(x, steps)
        assert_uneventful(watch, steps)
        return {"bare": (before + training.run(x, steps // 8)) / 2, "watched": watched}

    needs(SCHEMES[half])
    width, steps, long_step = (16, 8, 0) if stand_in else (512, 400, LONG_STEP)
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True, norm_first=True) for _ in range(2))
    training, x = Training(nn.Sequential(*layers), half), torch.randn(2, width // 4, width).cuda()
    seconds(x, 8)  # imports, and the choice of kernels
    figures.note("seconds of a short step", seconds(x, steps))
    while min(training.run(x, 2) for _ in range(2)) < long_step:
        x = torch.randn(len(x) * 3 // 2, *x.shape[1:], device="cuda")
    long = seconds(x, steps)
    figures.note("seconds of a long step", long)
    figures.expect("long step, watched over bare", long["watched"] / long["bare"], 0, TARGET, hardware_only=True)
