"""A wide module is checked against the same model written out by hand."""

import copy
import io

import pytest
import torch
from torch import nn

from fplint.domain.errors import FplintError
from fplint.runtime.apply import apply, undo


class Phases(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 16)
        self.register_buffer("rates", 100 * torch.rand(16))

    def forward(self, x):
        return (self.inner(x) * self.rates).sin()


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), Phases(), nn.Linear(16, 16))


def planned(recipe, model=None):
    return apply(model or build(), {"recipe": recipe, "overrides": {"1": "wide"}})


@pytest.mark.parametrize("recipe", ["bf16", "autocast-bf16"])
def test_its_ops_weights_buffers_and_children_stay_in_fp32(recipe):
    (first, middle, last), x = build(), torch.randn(8, 16)
    by_hand = last.bfloat16()(middle(first.bfloat16()(x.bfloat16()).float()).bfloat16())
    model = planned(recipe)
    assert torch.equal(model(x), by_hand)
    assert {each.dtype for each in model[1].state_dict().values()} == {torch.float32}


def test_a_module_that_was_stored_in_16_bits_is_widened():
    model = planned("bf16", build().bfloat16())
    assert [each.weight.dtype for each in (model[0], model[1].inner)] == [torch.bfloat16, torch.float32]


def test_a_weight_that_is_tied_to_a_narrow_layer_stays_tied_and_wide():
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.Linear(16, 32, bias=False))
    model[2].weight, ids = model[0].weight, torch.arange(32)
    table, middle = model[0].weight.detach().clone(), copy.deepcopy(model[1]).bfloat16()
    apply(model, {"recipe": "bf16", "overrides": {"2": "wide"}})
    assert model[2].weight is model[0].weight
    assert torch.equal(model(ids), middle(table.bfloat16()).float() @ table.T)


@pytest.mark.parametrize("recipe", ["bf16", "autocast-bf16"])
def test_it_survives_compiling_and_saving(recipe):
    torch.compiler.reset()
    model, x, file = planned(recipe), torch.randn(8, 16), io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(x), model(x))
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


def test_undo_gives_back_the_model():
    x = torch.randn(8, 16)
    assert torch.equal(undo(planned("autocast-bf16"))(x), build()(x))


def test_an_fp32_override_still_governs_only_the_modules_own_matmuls():
    assert apply(build(), {"recipe": "bf16", "overrides": {"1": "fp32"}})[1].inner.weight.dtype == torch.bfloat16


def test_torchscript_cannot_be_kept_wide():
    model = build()
    model[1] = torch.jit.script(model[1])
    with pytest.raises(FplintError, match="TorchScript"):
        planned("bf16", model)
