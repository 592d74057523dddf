"""Each caution is checked against what torch really does in that dtype."""

import pytest
import torch
from torch import nn

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def formats(result, kind):
    return {name for caution in result.cautions if caution.kind == kind for name in caution.formats}


def stepped(make, dtype, *gradients):
    layer = nn.Linear(500, 1, bias=False)
    layer.weight.data = torch.linspace(1, 2, 500)[None].to(dtype)
    optimizer, states = make(layer), []
    for gradient in gradients:
        layer.weight.grad = torch.full_like(layer.weight, gradient)
        optimizer.step()
        states.append(optimizer.state[layer.weight]["exp_avg_sq"].clone())
    return layer.weight, states


@pytest.mark.parametrize(("lr", "decay"), [(1e-6, 1e-2), (1e-3, 1e-2), (1e-2, 0.1), (1e-2, 0.5)])
def test_weight_decay(setup, adamw, lr, decay):
    make = adamw(lr, weight_decay=decay, eps=1e-4)
    still = {name for name, dtype in DTYPES.items() if stepped(make, dtype, 0)[0].equal(stepped(make, dtype)[0])}
    assert formats(setup(make).assess(), "weight decay") == still


def test_decay_that_joins_the_gradient_is_left_alone(setup, sgd):
    assert not setup(sgd(1e-3, weight_decay=1e-4)).assess().cautions


@pytest.mark.parametrize("beta", [0.95, 0.999, 0.9999])
def test_moment_decay(setup, adamw, beta):
    make = adamw(1e-3, betas=(0.9, beta), eps=1e-4)
    stuck = {name for name, dtype in DTYPES.items() if torch.equal(*stepped(make, dtype, 37.0, 0)[1])}
    assert formats(setup(make).assess(), "moment decay") == stuck


@pytest.mark.parametrize("eps", [1e-8, 1e-6])
def test_adam_in_fp16(setup, adamw, eps):
    case = setup(adamw(1e-3, eps=eps))
    messages = [caution.message for caution in case.assess().cautions if caution.kind == "epsilon"]
    optimizer = adamw(1e-3, eps=eps)(case.model.half())
    case.loss(case.model(case.inputs[0].half()), case.inputs[0]).backward()
    optimizer.step()
    broken = 1 - nn.utils.parameters_to_vector(case.model.parameters()).isfinite().float().mean().item()
    assert [int(message.split()[4][:-1]) for message in messages] == (
        [pytest.approx(100 * broken, abs=3)] if broken else []
    )


def test_running_statistics(setup, sgd):
    model = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4))
    [caution] = setup(sgd(1e-2), model).assess().cautions
    norm, means = nn.BatchNorm1d(64).bfloat16(), torch.linspace(1, 2, 64).bfloat16()
    for _ in range(200):
        norm(means.expand(2, 64))
    assert 0.03 < (1 - norm.running_mean.float() / means).max() < 0.04
    assert "up to 4% short" in caution.message
    model[1].eval()
    assert not setup(sgd(1e-2), model).assess().cautions
