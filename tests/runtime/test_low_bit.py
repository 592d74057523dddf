"""`apply` with low-bit schemes, against torchao used directly."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torchao.prototype.mx_formats import NVFP4WeightOnlyConfig
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig, IntxWeightOnlyConfig, PerGroup, quantize_

import fplint
from fplint.domain.schemes import SCHEMES

LOW_BIT = [name for name, scheme in SCHEMES.items() if scheme.is_low_bit]
MIXED = {"recipe": "highest", "overrides": {"0": "int8-weights", "2": "int4-weights"}}

pytestmark = pytest.mark.filterwarnings("ignore:this device has no kernel")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 192), nn.GELU(), nn.Linear(192, 64), nn.Linear(64, 10))


def plan_of(scheme, recipe="bf16"):
    return {"recipe": recipe, "overrides": {"0": scheme, "2": scheme}}


def test_a_mixed_plan_is_what_torchao_makes():
    theirs, x = network(), torch.randn(8, 64)
    configs = {
        "0": Int8WeightOnlyConfig(set_inductor_config=False),
        "2": IntxWeightOnlyConfig(torch.int4, PerGroup(64)),
    }
    quantize_(theirs, FqnToConfig(configs), filter_fn=None)
    ours = fplint.apply(network(), MIXED)
    assert [type(each) for each in ours.parameters()] == [type(each) for each in theirs.parameters()]
    assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize("scheme", LOW_BIT)
@pytest.mark.parametrize("recipe", ["highest", "autocast-bf16", "bf16"])
def test_each_scheme_runs_on_each_kind_of_recipe(scheme, recipe, error):
    x = torch.randn(64, 4, 5).permute(2, 1, 0)
    found = error(fplint.apply(network(), plan_of(scheme, recipe))(x), network().double()(x.double()))
    low, high = (0.06, 0.3) if "4" in scheme else (0.02, 0.08) if "fp8" in scheme else (0.003, 0.02)
    assert low < found < high


@pytest.mark.parametrize("scheme", LOW_BIT)
def test_copies_and_saved_models_give_the_same(scheme):
    model, x = fplint.apply(network(), plan_of(scheme)), torch.randn(8, 64)
    whole, weights = io.BytesIO(), io.BytesIO()
    torch.save(model, whole)
    torch.save(model.state_dict(), weights)
    blank = network()
    nn.init.normal_(blank[0].weight)
    fplint.apply(blank, plan_of(scheme)).load_state_dict(torch.load(io.BytesIO(weights.getvalue())), assign=True)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(whole.getvalue()), weights_only=False), blank):
        assert torch.equal(other(x), model(x))


@pytest.mark.parametrize("scheme", ["int8", "int4-weights", "fp8-rows", "nvfp4"])
def test_it_compiles_to_one_graph(scheme):
    model, x = fplint.apply(network(), plan_of(scheme)), torch.randn(32, 64)
    with torch.no_grad():
        assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


def test_quantised_weights_stay_and_cannot_be_undone():
    model, x = fplint.apply(network(), MIXED), torch.randn(8, 64)
    before = model(x)
    assert torch.equal(fplint.apply(model, MIXED)(x), before)
    for change in (fplint.undo, lambda model: fplint.apply(model, plan_of("int8", "highest"))):
        with pytest.raises(fplint.FplintError, match=r"'0' was quantised to int8-weights.*load the model again"):
            change(model)
    assert torch.equal(model(x), before)


def test_without_torchao_the_model_is_untouched(monkeypatch):
    monkeypatch.setattr("fplint.runtime.apply.quantising.has_torchao", lambda: False)
    model = network()
    with pytest.raises(fplint.FplintError, match=r"pip install 'fplint\[quantize\]'"):
        fplint.apply(model, plan_of("int8"))
    assert [type(each) for each in model.modules()] == [type(each) for each in network().modules()]
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)


def tied():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight = model[0].weight
    return model


def pruned():
    model = nn.Sequential(nn.Linear(32, 32))
    nn.init.zeros_(model[0].weight[3])
    return model


@pytest.mark.parametrize(
    ("build", "scheme", "reason"),
    [
        (lambda: nn.Sequential(nn.Conv1d(32, 32, 1)), "int8", "a Conv1d is no nn.Linear"),
        (lambda: nn.Sequential(nn.Linear(32, 10)), "nvfp4", "its outputs are no multiple of 16"),
        (tied, "int8-weights", "it shares its weight with 1"),
        (pruned, "fp8-rows", "zeros in its weight would become NaN"),
        (lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))), "int8", "in its own way"),
    ],
)
def test_a_layer_that_cannot_take_a_scheme_stays_as_it_is(build, scheme, reason):
    model, x = build(), torch.randn(32, 32)
    before = model(x)
    with pytest.warns(UserWarning, match=f"'0' stays as it is: it cannot take {scheme}, since .*{reason}"):
        fplint.apply(model, {"recipe": "highest", "overrides": {"0": scheme}})
    assert torch.equal(model(x), before)


def test_a_missing_kernel_is_emulated_with_a_warning():
    theirs = network().bfloat16()
    quantize_(theirs, FqnToConfig({"0": NVFP4WeightOnlyConfig()}), filter_fn=None)
    with pytest.warns(UserWarning, match="no kernel for nvfp4"):
        ours = fplint.apply(network(), plan_of("nvfp4"))
    assert torch.equal(ours[0].weight.dequantize(), theirs[0].weight.dequantize())
    with warnings.catch_warnings(action="error", category=UserWarning):
        fplint.apply(network(), MIXED)


def test_the_fused_path_of_an_encoder_does_not_skip_the_scheme(error):
    layer, x = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval(), torch.randn(2, 8, 64)
    plan = {"recipe": "highest", "overrides": {"linear1": "int8", "linear2": "int8"}}
    with torch.no_grad():
        assert 1e-3 < error(fplint.apply(copy.deepcopy(layer), plan)(x), layer(x).double()) < 1e-2
