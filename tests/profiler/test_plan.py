"""Plans come true when they are applied, and are as fast as brute force can make them."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn

import fplint
from fplint.api.profiling import profile_with
from fplint.profiler.options import Options
from fplint.profiler.plan.knapsack import TIE, Option, choose
from fplint.targets.subjects import subject_of


class Branches(nn.Module):
    """Four layers, of which one dominates the output."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(4))
        for place in (0, 1, 3):
            self.parts[place].weight.data *= 0.01
            self.parts[place].bias.data *= 0.01

    def forward(self, x):
        return self.parts[0](x) + self.parts[1](x) + self.parts[3](x) + self.parts[2](x)


def error_when_applied(model, plan, x, relative):
    exact = copy.deepcopy(model).double()(x.double())
    with fplint.emulate(plan.recipe, gpu=plan.gpu):
        return relative(fplint.apply(copy.deepcopy(model), plan)(x), exact)


@pytest.mark.parametrize("budget", [1e-2, 1e-3, 1e-4, 2e-6])
def test_the_plans_error_is_what_applying_it_gives(budget, relative):
    model, x = Branches(), torch.randn(8, 1024)
    plan = fplint.profile(model, x, budget=budget, formats="tf32,bf16").plan
    assert plan.meets_budget
    # At 1e-7 the order of FP32 sums shows, and some CPUs vary it with the alignment of a copy.
    assert plan.error == pytest.approx(error_when_applied(model, plan, x, relative), rel=1e-3, abs=1e-9)
    assert error_when_applied(model, plan, torch.randn(8, 1024), relative) < budget


def test_only_the_layer_that_matters_is_overridden():
    report = fplint.profile(Branches(), torch.randn(8, 1024), budget=1e-3, formats="tf32,bf16", gpu="rtx4090")
    assert report.plan.overrides.keys() == {"parts.2"}
    assert [layer.recommended == "bf16" for layer in report.layers] == [True, True, True, False]
    assert report.plan.speedup > report.to_dict()["recipes"]["high"]["speedup"]


def test_a_budget_that_fp32_misses_needs_fp64():
    report = fplint.profile(nn.Linear(64, 64), torch.randn(8, 64), budget=1e-9)
    assert not report.plan.meets_budget
    assert "this needs FP64" in " ".join(str(report).split())


def test_convolutions_stay_on_tf32_unless_overridden():
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3)), torch.randn(2, 8, 8, 8)
    report = fplint.profile(model, x, budget=1e-5)
    assert report.to_dict()["recipes"]["highest"]["error"] > 1e-4
    assert (report.plan.overrides, report.plan.meets_budget) == ({"0": "fp32"}, True)


@pytest.mark.parametrize(("gpu", "formats"), [("v100", {"fp32", "fp16"}), ("a100", {"fp32", "tf32", "bf16", "fp16"})])
def test_a_format_that_the_gpu_lacks_is_never_advised(gpu, formats):
    report = fplint.profile(nn.Linear(64, 64), torch.randn(8, 64), gpu=gpu, formats="tf32,bf16,fp16,fp8", budget=0.5)
    assert report.layers[0].sensitivity.keys() == formats
    assert report.layers[0].recommended in formats
    assert f"e4m3: the {gpu.upper()} lacks it" in " ".join(str(report).split())


def test_slow_fp16_is_not_advised():
    assert fplint.profile(nn.Linear(512, 512), torch.randn(8, 512), gpu="gtx1080ti").plan.recipe == "highest"


def test_fp8_is_used_where_it_is_named_and_pays():
    model, x = nn.Sequential(nn.Linear(1024, 16384), nn.Linear(16384, 10)), torch.randn(4, 1024)
    assert fplint.profile(model, x, gpu="l4", formats="bf16,fp8", budget=0.1).plan.overrides == {"0": "e4m3"}


def test_an_override_in_fp32_is_priced_in_fp32():
    model, x = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)), torch.randn(8, 512)
    plan = fplint.Plan("high", {"1": "fp32"})
    options = Options.of(budget=None, gpu=None, formats=None, method="adjoint", check=plan)
    report = profile_with(options, subject_of(model, (x,), {}), None, None, None)
    assert report.plan.speedup == pytest.approx(2 / (1 + 1 / 8), abs=0.05)


def test_the_estimated_speed_up_is_bound_by_arithmetic_or_by_memory():
    recipes = fplint.profile(nn.Linear(512, 512), torch.randn(8, 512), gpu="a100").to_dict()["recipes"]
    # NVIDIA's data sheet gives the A100's TF32 eight times the peak of its FP32.
    assert recipes["high"]["speedup"] == pytest.approx(8)
    # A narrow layer waits for memory, where TF32 saves nothing.
    narrow = fplint.profile(nn.Linear(4, 4), torch.randn(8, 4), gpu="a100").to_dict()["recipes"]
    assert narrow["high"]["speedup"] == pytest.approx(1)
    assert recipes["bf16"]["weight_bytes"] * 2 == recipes["high"]["weight_bytes"] == 4 * 513 * 512
    assert recipes["medium"] == recipes["high"]


def test_a_held_out_batch_can_refuse_a_recipe():
    model = nn.Linear(1024, 1024)
    calm, overflowing = torch.randn(8, 1024), 1e5 * torch.randn(8, 1024)
    assert fplint.profile(model, calm, formats="tf32,fp16").layers[0].recommended == "fp16"
    report = fplint.profile(model, batches=[calm, overflowing], formats="tf32,fp16")
    assert (report.to_dict()["held_out"], report.layers[0].recommended) == (1, "tf32")


def test_the_users_metric_is_given_both_outputs(relative):
    report = fplint.profile(nn.Linear(64, 64), torch.randn(8, 64), metric=relative).to_dict()
    assert all(each["metric"] == pytest.approx(each["error"]) for each in report["recipes"].values())


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_against_brute_force(seed):
    draw = random.Random(seed).random
    layers = [[Option(draw(), draw()), Option(1 + draw(), draw() / 64, "tf32"), Option(9, 0, "fp32")] for _ in range(6)]
    limit = 2 * draw()

    def fastest(limit):
        fitting = (each for each in itertools.product(*layers) if sum(option.variance for option in each) <= limit)
        return min(sum(option.cost for option in each) for each in fitting)

    chosen = choose(layers, limit, 0.0)
    assert sum(option.variance for option in chosen) <= 1.002 * limit
    assert sum(option.cost for option in chosen) <= (1 + TIE) * fastest(0.998 * limit)
