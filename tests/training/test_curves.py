import copy
import math

import pytest
import torch
from torch import nn

from fplint.domain.plans import Plan


def trained(case, make, dtype, steps):
    model = copy.deepcopy(case.model).to(dtype)
    optimizer, losses = make(model), []
    for step in range(steps):
        x = case.inputs[step % len(case.inputs)].to(dtype)

        def closure(x=x):
            optimizer.zero_grad()
            (loss := case.loss(model(x), x)).backward()
            return loss

        losses.append(optimizer.step(closure).item())
    return losses


def test_curves_are_real_runs_from_one_start(setup, adamw):
    case = setup(adamw(1e-3), batches=2, steps=8, formats="bf16,fp16")
    curves = case.assess(Plan("autocast-bf16", {"4": "fp32"})).curves
    assert list(curves) == ["fp64", "highest", "autocast-bf16", "autocast-fp16", "bf16", "the plan"]
    exact = trained(case, adamw(1e-3), torch.float64, 8)
    assert curves["fp64"].losses == pytest.approx(exact, rel=1e-12)
    gaps = {name: math.dist(curve.losses, exact) for name, curve in curves.items()}
    assert 0 < gaps["highest"] < 1e-5 < gaps["autocast-fp16"] < gaps["autocast-bf16"] < gaps["bf16"] < 0.05


def test_fp64_overrules_casts_and_meets_the_same_noise(setup, sgd):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 4)

        def forward(self, x):
            hidden = nn.functional.dropout(self.first(x.float()))
            return self.second(hidden + torch.randn_like(hidden) + torch.rand(32))

    curves = setup(sgd(1e-2), Noisy(), steps=4).assess().curves
    assert curves["fp64"].losses == pytest.approx(curves["highest"].losses, rel=1e-5)
    assert all(torch.tensor(loss).item() != loss for loss in curves["fp64"].losses)


def test_the_scaler_starts_where_gradients_survive(setup, sgd):
    curves = setup(sgd(1e11), weight=1e-12, steps=6, formats="fp16").assess().curves
    assert curves["fp64"].losses[-1] < 0.95 * curves["fp64"].losses[0]
    assert curves["autocast-fp16"].losses == pytest.approx(curves["fp64"].losses, rel=0.01, abs=0)


def test_the_scaler_skips_the_steps_that_overflow(setup):
    def ascent(model):
        return torch.optim.SGD(model.parameters(), 1.0, maximize=True)

    curve = setup(ascent, nn.Linear(16, 4), steps=12, formats="fp16").assess().curves["autocast-fp16"]
    assert curve.skipped - sum(map(float.__eq__, curve.losses, curve.losses[1:])) in (
        0,
        1,
    )  # the last step has no sequel
    assert curve.skipped > 1


def test_an_optimizer_that_needs_a_closure(setup):
    def lbfgs(model):
        return torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2)

    case = setup(lbfgs, steps=3, formats="fp16")
    result = case.assess()
    assert result.optimizer.needs_closure
    assert result.curves["fp64"].losses == pytest.approx(trained(case, lbfgs, torch.float64, 3), rel=1e-9)
    assert "closure" in result.curves["autocast-fp16"].failure
