import copy

import pytest
import torch
from torch import nn

from fplint.profiler.training import lost


def really_unmoved(case, make, dtype=torch.bfloat16):
    """By parameter, the share of steps 46 to 55 that left each element of a cast model as it was."""
    model = copy.deepcopy(case.model).to(dtype)
    optimizer = make(model)
    unmoved = {name: torch.zeros(weight.shape) for name, weight in model.named_parameters() if weight.requires_grad}
    for step in range(55):
        before, x = copy.deepcopy(model.state_dict()), case.inputs[step % len(case.inputs)]
        optimizer.zero_grad()
        case.loss(model(x.to(dtype)), x).backward()
        optimizer.step()
        for name in unmoved if step >= 45 else ():
            unmoved[name] += (model.get_parameter(name) == before[name]) / 10
    return unmoved


def mean(unmoved, prefix=""):
    return torch.cat([part.flatten() for name, part in unmoved.items() if name.startswith(prefix)]).mean().item()


@pytest.mark.parametrize(
    ("kind", "lr", "batches"),
    [("sgd", 1e-3, 1), ("sgd", 1e-2, 3), ("sgd", 1e-1, 1), ("adamw", 1e-5, 3), ("adamw", 1e-4, 1), ("adamw", 1e-3, 3)],
)
def test_the_share_is_what_real_bf16_steps_lose(setup, request, kind, lr, batches):
    make = request.getfixturevalue(kind)(lr)
    case = setup(make, batches=batches)
    result, real = case.assess(), really_unmoved(case, make)
    assert result.lost_updates["bf16"] == pytest.approx(mean(real), abs=0.03)
    assert [(layer.name, layer.elements) for layer in result.layers] == [("0", 816), ("2", 2352), ("4", 196)]
    for layer in result.layers:
        assert layer.lost["bf16"] == pytest.approx(mean(real, layer.name), abs=0.05)


def test_the_share_is_what_real_fp16_steps_lose(setup, sgd):
    case = setup(sgd(1e-3))
    real = really_unmoved(case, sgd(1e-3), torch.float16)
    assert case.assess().lost_updates["fp16"] == pytest.approx(mean(real), abs=0.03)


def test_a_large_model_is_sampled_and_run_once(setup, sgd, monkeypatch):
    monkeypatch.setattr(lost, "_COSTLY_STEP", -1)
    model = nn.Sequential(nn.Linear(16, 400), nn.Tanh(), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 4))
    case = setup(sgd(1e-3), model, inputs=[torch.randn(4, 16) for _ in range(8)])
    result = case.assess()
    assert result.lost_updates["bf16"] == pytest.approx(mean(really_unmoved(case, sgd(1e-3))), abs=0.03)
    assert result.lost_updates["fp16"] < result.lost_updates["bf16"]
    assert result.layers[1].elements == 160_400


def test_frozen_weights_are_not_counted(setup, adamw):
    case = setup(adamw(1e-3))
    case.model[2].requires_grad_(False)
    result = case.assess()
    assert [layer.name for layer in result.layers] == ["0", "4"]
    assert result.lost_updates["bf16"] == pytest.approx(mean(really_unmoved(case, adamw(1e-3))), abs=0.03)


def test_rows_that_no_batch_uses_are_idle_and_raise_no_alarm(setup, sgd):
    model = nn.Sequential(nn.Embedding(2000, 4), nn.Linear(4, 4), nn.Flatten(1))
    nn.init.normal_(model[0].weight, std=0.01)
    result = setup(sgd(0.3), model, inputs=[torch.randperm(2000)[:10, None] for _ in range(2)]).assess()
    assert result.idle == pytest.approx(1980 * 4 / 8020, abs=0.005)
    assert result.lost_updates["bf16"] >= result.idle
    assert result.verdicts["bf16"] == "keeps"


@pytest.mark.parametrize(
    ("lr", "verdict", "cheapest"), [(1e-6, "stalls", "ecc"), (1e-4, "stalls", "stochastic"), (1e-1, "keeps", "nearest")]
)
def test_smaller_steps_need_dearer_storage(setup, adamw, lr, verdict, cheapest):
    result = setup(adamw(lr, betas=(0.9, 0.95), weight_decay=0), nn.Linear(16, 4), batches=54).assess()
    assert (result.verdicts["bf16"], result.storage.cheapest) == (verdict, cheapest)
    assert result.storage.schemes["master"].progress == pytest.approx(1, abs=0.01)
    compile("\n".join(result.storage.code), "advice", "exec")


def test_advice_keeps_the_optimizers_own_settings(setup, adamw, sgd):
    code = " ".join(setup(adamw(1e-4, betas=(0.8, 0.95), weight_decay=0.1)).assess().storage.code)
    assert all(part in code for part in ("heavyball.AdamW", "lr=0.0001", "0.95", "weight_decay=0.1"))
    # HeavyBall would decouple this decay, and neither library has Nesterov's momentum.
    assert setup(sgd(1e-3, weight_decay=1e-4)).assess().storage.advised == "kahan"
    storage = setup(sgd(1e-3, nesterov=True)).assess().storage
    assert (storage.advised, storage.code) == ("master", ())


def test_a_memorised_batch_is_not_called_a_stall(setup, sgd):
    result = setup(sgd(0.05), inputs=[torch.randn(2, 16)]).assess()
    assert result.memorised
    assert result.verdicts["bf16"] != "stalls"


def test_a_run_that_diverges_is_measured_up_to_there(setup, sgd):
    result = setup(sgd(30.0)).assess()
    assert result.diverged
    assert result.measured_at[1] < 45


def test_steps_that_fp32_loses_too(setup, sgd):
    result = setup(sgd(1e-20)).assess()
    assert (result.lost_updates, result.idle) == ({"bf16": 1, "fp16": 1}, 1)


def test_a_gpu_without_bf16_is_not_told_to_use_it(setup, adamw):
    storage = setup(adamw(1e-5), gpu="v100").assess().storage
    assert (storage.format, storage.advised, storage.code) == ("fp16", "master", ())
