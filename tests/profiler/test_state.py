"""Profiling leaves the caller's world as it was, and gives the same answer again."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import fplint


class Restless(nn.Module):
    def __init__(self, fails_at=None):
        super().__init__()
        self.layer, self.norm, self.rnn = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GRU(8, 8)
        self.register_buffer("calls", torch.zeros(()))
        self.log, self.fails_at = [], fails_at

    def forward(self, x):
        self.calls += 1
        self.layer.weight.data.mul_(0.5)
        self.log.append(random.random() + np.random.rand())
        self.last = self.norm(self.layer(x.mul_(2))) + torch.rand(8).to(x.dtype)
        torch.backends.cudnn.allow_tf32 = False
        if self.fails_at is not None and self.last.dtype == self.fails_at:
            raise KeyboardInterrupt
        return self.rnn(self.last)[0]


def world(model, x):
    return {
        "state": copy.deepcopy(model.state_dict()),
        "input": x.clone(),
        "torch": torch.get_rng_state(),
        "others": [random.getstate()[1][-1], float(np.random.get_state()[1].sum()), np.random.get_state()[2]],
        "modules": [hash((type(each), each.training, *vars(each))) for each in model.modules()],
        "weights": [hash((id(each), each.requires_grad, each.grad)) for each in model.parameters()],
        "log": len(model.log),
        "flags": hash(
            (
                torch.get_float32_matmul_precision(),
                torch.backends.cudnn.allow_tf32,
                torch.backends.mkldnn.enabled,
                torch.backends.mha.get_fastpath_enabled(),
                torch.get_default_dtype(),
                torch.is_autocast_enabled("cpu"),
                torch.is_grad_enabled(),
            )
        ),
    }


@pytest.fixture
def medium():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("fails_at", [None, torch.float32, torch.float16])
def test_nothing_changes(fails_at, medium):
    model, x = Restless(fails_at), torch.randn(4, 8)
    before = world(model, x)
    if fails_at is None:
        assert fplint.profile(model, x).to_dict()["recipes"]["highest"]["error"] < 1e-5
    else:
        with pytest.raises(KeyboardInterrupt):
            fplint.profile(model, x)
    torch.testing.assert_close(world(model, x), before, rtol=0, atol=0)


def network():
    return nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256), nn.LayerNorm(256), nn.Linear(256, 8))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_report_is_the_same_in_any_mode(mode):
    model, x = network(), torch.randn(16, 256)
    first = fplint.profile(model, x, budget=2e-4).to_dict()
    with mode():
        assert fplint.profile(model, x.clone(), budget=2e-4).to_dict() == first


def test_another_thread_count_gives_the_same_plan():
    model, x = network(), torch.randn(64, 256)
    plans, before = [], torch.get_num_threads()
    for threads in (1, 2):
        torch.set_num_threads(threads)
        report = fplint.profile(model, x, budget=4e-4)
        plans.append((report.plan.recipe, report.plan.overrides, report.hazards))
    torch.set_num_threads(before)
    assert plans[0] == plans[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_model_of_another_dtype_is_profiled_from_fp32(dtype):
    model = network().to(dtype)
    report = fplint.profile(model, torch.randn(16, 256, dtype=dtype))
    assert 1e-8 < report.to_dict()["recipes"]["highest"]["error"] < 1e-6
    assert ("widened" in str(report)) == (dtype == torch.bfloat16)
    assert ("model.float()" in str(report)) == (dtype == torch.float64)
    assert model[0].weight.dtype == dtype


def test_a_model_under_a_plan_keeps_it():
    model, x = fplint.apply(network(), {"recipe": "autocast-bf16"}), torch.randn(16, 256)
    assert fplint.profile(model, x, formats="tf32").to_dict()["recipes"]["highest"]["error"] < 1e-6
    assert model(x).dtype == torch.bfloat16
