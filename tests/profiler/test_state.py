"""Profiling leaves the caller's world as it was, and gives the same answer again."""

import copy
import random
from types import SimpleNamespace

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
    assert ("taken as exact" in str(report)) == (dtype == torch.bfloat16)
    assert ("model.float()" in str(report)) == (dtype == torch.float64)
    assert model[0].weight.dtype == dtype


def test_a_model_under_a_plan_keeps_it():
    model, x = fplint.apply(network(), {"recipe": "autocast-bf16"}), torch.randn(16, 256)
    assert fplint.profile(model, x, formats="tf32").to_dict()["recipes"]["highest"]["error"] < 1e-6
    assert model(x).dtype == torch.bfloat16


class Statistics:
    def __init__(self):
        self.calls, self.total, self.recent, self.norm = 0, torch.zeros(8), [], nn.BatchNorm1d(8)


class Slotted:
    __slots__ = ("calls",)


class WithHelpers(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.statistics, self.others = Statistics(), (Slotted(), SimpleNamespace(counts=np.zeros(2)))
        self.others[0].calls = 0
        self.statistics.owner = self

    def forward(self, x):
        self.statistics.calls += 1
        self.statistics.total += x.sum(0)
        self.statistics.recent.append(x)
        self.statistics.last = x
        self.others[0].calls += 1
        self.others[1].counts += 1
        return super().forward(self.statistics.norm(x.float()).to(x.dtype))


def test_state_on_helper_objects_is_put_back():
    model = WithHelpers()
    total = model.statistics.total
    fplint.profile(model, torch.randn(4, 8))
    statistics, (slotted, namespace) = model.statistics, model.others
    assert (statistics.calls, statistics.recent, slotted.calls, namespace.counts.sum()) == (0, [], 0, 0)
    assert (statistics.total is total, total.any(), hasattr(statistics, "last")) == (True, False, False)
    assert statistics.norm.num_batches_tracked == 0


def test_a_plan_for_a_fabric_module_applies_to_it():
    from lightning.fabric import Fabric

    wrapped, x = Fabric(accelerator="cpu", devices=1).setup(nn.Sequential(nn.Linear(64, 64))), torch.randn(8, 64)
    plan = fplint.profile(wrapped, x, formats="bf16").plan
    assert fplint.apply(wrapped, {**plan.to_dict(), "recipe": "autocast-bf16"})(x).equal(wrapped(x).bfloat16().float())
    assert not fplint.undo(wrapped)(x).equal(wrapped(x).bfloat16().float())


def test_an_output_is_judged_whatever_its_name_but_a_key_value_cache_is_not():
    class KeyValueCache(SimpleNamespace): ...

    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return {"out": y, "cached_feat": y * 1e6, "past_key_values": [y], "state": KeyValueCache(keys=y)}

    report = fplint.profile(Model(8, 8), torch.randn(4, 8)).to_dict()
    assert (report["judged"], report["recipes"]["fp16"]["verdict"]) == ("out, cached_feat", "unsafe")
