from pathlib import Path

import pytest
import torch

SOURCE = """
    def get_model():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        return model
"""
STATE = {"0.weight": torch.arange(16.0).view(4, 4), "0.bias": torch.ones(4), "1.bias": torch.ones(4)}


def prefixed(prefix):
    return {prefix + key: value for key, value in STATE.items()}


@pytest.mark.parametrize(
    "saved",
    [
        STATE,
        prefixed("module._orig_mod."),
        {"ema": {key: -value for key, value in STATE.items()}, "model": prefixed("_orig_mod."), "step": 3},
        {"state_dict": prefixed("net."), "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(4)}}}]},
    ],
)
def test_state_dicts_and_checkpoints(write, subject, saved):
    torch.save(saved, Path(write(SOURCE)).with_name("w.pt"))
    found = subject("model.py", weights=Path("w.pt"))
    assert torch.equal(found.model[1].weight, STATE["0.weight"])
    assert not any("weights" in warning for warning in found.warnings)


def test_a_bf16_checkpoint_is_widened(write, subject):
    torch.save({key: value.bfloat16() for key, value in STATE.items()}, Path(write(SOURCE)).with_name("w.pt"))
    found = subject("model.py", weights=Path("w.pt"))
    assert found.model[0].weight.dtype == torch.float32
    assert "stores bf16 weights. They were widened" in " ".join(found.assumptions)


def test_keys_that_do_not_fit_are_named(write, refusal):
    saved = {"0.weight": torch.ones(5, 4), "0.bias": torch.ones(4), "head": torch.ones(1)}
    torch.save(saved, Path(write(SOURCE)).with_name("w.pt"))
    message = refusal("model.py", weights=Path("w.pt"))
    assert "missing keys (1): 1.bias" in message
    assert "0.weight is [5, 4] there and [4, 4] in the model" in message
    assert "lacks (1): head" in message


def test_a_pickled_model_is_refused(write, refusal):
    torch.save(torch.nn.Linear(4, 4), Path(write(SOURCE)).with_name("w.pt"))
    assert "could run code" in refusal("model.py", weights=Path("w.pt"))
