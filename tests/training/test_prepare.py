import math

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import fplint
from fplint.domain.errors import FplintError


def gradient(case, x, scale=1.0, recipe="highest"):
    with fplint.emulate(recipe):
        parts = torch.autograd.grad(case.loss(case.model(x), x) * scale, list(case.model.parameters()))
    return torch.cat([part.flatten() for part in parts]) / scale


def test_the_budget_is_a_third_of_the_noise_and_at_most_a_tenth(setup):
    assert setup(batches=2).prepare().budget == 0.1
    case = setup(inputs=[torch.randn(1024, 16) for _ in range(2)])
    one, two = (gradient(case, x) for x in case.inputs)
    assert case.prepare().budget == pytest.approx(float((one - two).norm() / one.norm()) / 3, rel=0.15)


@pytest.mark.parametrize("real", [{"full_batch": 512, "batch": 32}, {"training": {"accumulation": 16}}])
def test_the_noise_is_that_of_the_real_batch_size(setup, real):
    case = setup(batches=8, subject=real)
    pairs = [[gradient(case, torch.randn(512, 16)) for _ in range(2)] for _ in range(4)]
    noise = sum(float((one - two).norm() / one.norm()) for one, two in pairs) / 4
    assert case.prepare().noise == pytest.approx(noise, rel=0.25)


def test_the_budget_without_noise(setup):
    assert setup().prepare().budget == 0.1
    assert setup(inputs=[torch.ones(4, 16)] * 3).prepare().budget == 0.1
    assert setup(batches=2, budget=1e-3).prepare().budget == 1e-3


@pytest.mark.parametrize(("weight", "verdict"), [(1e-6, "underflows"), (1.0, "fits"), (1e8, "overflows")])
def test_the_range_of_loss_scales_is_tight(setup, weight, verdict):
    case = setup(weight=weight, formats="fp16")
    prepared, x = case.prepare(), case.inputs[0]
    found, exact = prepared.scaling, gradient(case, x)

    def error(scale):
        return ((gradient(case, x, scale, "autocast-fp16") - exact).norm() / exact.norm()).item()

    assert found.verdict == verdict
    assert max(error(found.lowest), error(found.highest), error(prepared.task.loss_scale)) < 0.05
    assert not math.isfinite(error(2 * found.highest))
    assert error(found.lowest / 8) > 0.05
    assert found.lost == pytest.approx((gradient(case, x, 1.0, "autocast-fp16") == 0).float().mean().item(), abs=0.01)
    assert found.lowest <= (found.init_scale or 2**16) <= found.highest


def test_every_batch_bounds_the_scale(setup):
    x, model = torch.randn(32, 16), nn.Linear(16, 4)
    alone, both = (setup(None, model, inputs=xs, formats="fp16").prepare().scaling for xs in ([x], [x, 16 * x]))
    assert both.highest <= alone.highest / 32


def test_a_gradient_that_is_only_rounding_noise_raises_no_alarm(setup):
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 4))
    assert setup(None, model, formats="fp16").prepare().scaling.verdict == "fits"


def test_gradients_too_far_apart_for_any_scale(setup):
    class TwoBranches(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.quiet = nn.Linear(16, 4), nn.Linear(16, 4)

        def forward(self, x):
            return self.loud(x).float() + 1e-14 * self.quiet(x).float()

    found = setup(None, TwoBranches(), formats="fp16").prepare().scaling
    assert (found.verdict, found.lowest, found.lost_when_scaled) == ("no scale fits", None, 0.5)


def test_no_scale_mends_the_forward_pass(setup):
    case = setup(None, nn.Linear(16, 4), inputs=[1e6 * torch.randn(8, 16)], formats="fp16")
    assert case.prepare().scaling.verdict == "forward fails"


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 1000),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 3e-3, 1000),
    ],
)
def test_a_warm_up_is_judged_at_its_peak(setup, adamw, schedule):
    used = setup(lambda model: schedule(adamw(3e-3)(model)).optimizer).prepare().optimizer
    assert (used.lr, used.lr_source) == (3e-3, "schedule")


def test_a_given_rate_wins_and_groups_keep_their_ratio(setup):
    def grouped(lr):
        return lambda m: torch.optim.SGD(
            [{"params": m[0].parameters(), "lr": lr / 10}, {"params": m[4].parameters()}], lr
        )

    case = setup(grouped(1.0), subject={"training": {"peak_lr": 0.5}}, lr=1e-2)
    given, own = case.assess(), setup(grouped(1e-2), case.model, inputs=case.inputs).assess()
    assert (given.optimizer.lr_source, own.optimizer.lr_source) == ("given", "optimizer")
    assert given.lost_updates == pytest.approx(own.lost_updates, abs=0.002)


def test_an_optimizer_is_assumed_and_suits_sparse_gradients(setup):
    used = setup().prepare().optimizer
    assert (used.name, used.assumed, used.lr_source) == ("AdamW", True, "assumed")
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 4), nn.Flatten(1))
    assert setup(None, model, inputs=[torch.arange(9)[:, None]]).assess().optimizer.name == "Adagrad"


def test_an_optimizer_that_cannot_train_is_refused(setup, sgd):
    with pytest.raises(FplintError, match="give its peak with --lr"):
        setup(sgd(0.0)).prepare()
    with pytest.raises(FplintError, match="holds no trainable parameter"):
        setup(lambda _: sgd(0.1)(nn.Linear(2, 2))).prepare()
    with pytest.raises(FplintError, match=r"(?s)with SparseAdam failed.*dense gradients"):
        setup(lambda model: torch.optim.SparseAdam(model.parameters())).prepare()
