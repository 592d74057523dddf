"""Profiles with low-bit schemes: sensitivities, plans, costs, and the code that is printed."""

import copy
import io
import json

import pytest
import torch
from scipy.stats import spearmanr
from torch import nn
from torch.nn import functional

import fplint
from fplint.testing import assert_plan_holds

WEIGHTS_ONLY = "int8-weights,int4-weights"

pytestmark = pytest.mark.filterwarnings("ignore:this device has no kernel")


class Residual(nn.Module):
    """The blocks have the same local errors, and matter less and less to the output."""

    def __init__(self, count=6, width=128):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x):
        for place, block in enumerate(self.blocks):
            x = x + 2.0**-place * functional.gelu(block(functional.layer_norm(x, x.shape[-1:])))
        return x


def bytes_on_disk(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return file.tell()


def pasted(report):
    return "\n".join(line[4:] for line in str(report).split("\n\n")[2].splitlines())


@pytest.mark.parametrize("scheme", ["int8", "int4-weights", "fp8-rows", "mxfp4", "nvfp4"])
def test_sensitivities_match_a_run_for_each_layer(scheme, relative):
    model, x = Residual(), torch.randn(64, 128)
    exact = copy.deepcopy(model).double()(x.double())
    layers = fplint.profile(model, x, formats=scheme, gpu="b200", budget=0.5).layers
    plans = [{"recipe": "highest", "overrides": {layer.name: scheme}} for layer in layers]
    measured = [relative(fplint.apply(Residual(), plan)(x), exact) for plan in plans]
    assert [layer.sensitivity[scheme] for layer in layers] == pytest.approx(measured, rel=0.2)
    assert spearmanr([layer.sensitivity[scheme] for layer in layers], measured)[0] > 0.99


class Pooled(Residual):
    def forward(self, x):
        return super().forward(x).mean(0)


def test_a_weights_error_adds_up_over_rows_that_are_alike(relative):
    model, x = Pooled(), torch.randn(128) + 0.3 * torch.randn(64, 128)
    exact = copy.deepcopy(model).double()(x.double())
    layers = fplint.profile(model, x, formats="int4-weights", budget=0.5).layers
    plans = [{"recipe": "highest", "overrides": {layer.name: "int4-weights"}} for layer in layers]
    measured = [relative(fplint.apply(Pooled(), plan)(x), exact) for plan in plans]
    assert [layer.sensitivity["int4-weights"] for layer in layers] == pytest.approx(measured, rel=0.2)


def test_the_plan_gives_the_fewest_bits_to_the_layers_that_matter_least(relative):
    model, x = Residual(), torch.randn(64, 128)
    report = fplint.profile(model, x, formats=WEIGHTS_ONLY, optimize="memory", budget=1.2e-2)
    assert list(report.plan.overrides.values()) == ["int8-weights"] * 2 + ["int4-weights"] * 4
    data, other = report.to_dict(), torch.randn(64, 128)
    assert [data["uniform"][name]["verdict"] for name in WEIGHTS_ONLY.split(",")] == ["within budget", "over budget"]
    assert all(f"all {name}" in view for name in data["uniform"] for view in (str(report), report._repr_html_()))
    assert relative(fplint.apply(Residual(), report.plan)(other), model.double()(other.double())) < 1.2e-2


@pytest.mark.parametrize("formats", ["int8", "bf16,int8-weights", WEIGHTS_ONLY, "bf16,int8-weights,int4-weights"])
def test_the_printed_code_needs_only_torchao_and_gives_the_error_shown(formats, relative):
    model, x = Residual(), torch.randn(64, 128)
    report = fplint.profile(model, x, formats=formats, optimize="memory", budget=1.5e-2)
    code, scope = pasted(report), {"torch": torch, "model": Residual()}
    assert "fplint" not in code
    assert code == report.to_dict()["torchao"]
    with fplint.emulate("highest"):
        exec(code, scope)
        output = scope["model"](x.to(scope["model"].blocks[0].bias.dtype))
    assert relative(output, model.double()(x.double())) == pytest.approx(report.plan.error, rel=0.02)


@pytest.mark.parametrize("scheme", ["fp8-rows", "mxfp8", "mxfp4", "nvfp4"])
def test_the_printed_configs_for_a_gpu_can_be_built(scheme):
    report = fplint.profile(Residual(2), torch.randn(32, 128), formats=scheme, gpu="b200", optimize="memory", budget=1)
    *building, last = report.to_dict()["torchao"].splitlines()
    exec("\n".join(building), scope := {"torch": torch, "model": Residual(2)})
    assert sorted(scope["configs"]) == ["blocks.0", "blocks.1"]
    assert last.startswith("quantize_(model")
    assert "an emulated kernel" in " ".join(str(report).split())


@pytest.mark.parametrize("scheme", ["int8", "int8-weights", "int4-weights", "fp8-rows", "mxfp8", "mxfp4", "nvfp4"])
def test_a_saved_model_is_within_its_limit_and_as_large_as_reported(scheme, tmp_path, relative):
    model, x = Residual(2, 512), torch.randn(32, 512)
    report = fplint.profile(model, x, formats=scheme, gpu="b200", optimize="memory", budget=0.2)
    assert set(report.plan.overrides.values()) == {scheme}
    report.plan.save(tmp_path / "plan.json")
    torch.save(fplint.apply(Residual(2, 512), tmp_path / "plan.json"), tmp_path / "model.pt")
    loaded, plan = torch.load(tmp_path / "model.pt", weights_only=False), report.to_dict()["plan"]
    assert relative(loaded(x), model.double()(x.double())) == pytest.approx(plan["error"], rel=0.02)
    assert bytes_on_disk(loaded) == pytest.approx(plan["held_bytes"], abs=6000)  # the archive's own headers
    if scheme == "int4-weights":
        assert plan["weight_bytes"] == 2 * (512 * 512 // 2 + 512 * 4 * 2 + 512 * 4)
        assert "holds each INT4 weight in a whole byte" in " ".join(str(report).split())
    else:
        assert plan["held_bytes"] == pytest.approx(plan["weight_bytes"], rel=0.01)


def test_without_torchao_the_profile_is_emulated(monkeypatch):
    def profile():
        torch.manual_seed(0)
        return fplint.profile(Residual(), torch.randn(64, 128), formats="int8,int4-weights", optimize="memory")

    real = profile()
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *_: None)
    emulated = profile()
    assert emulated.plan.overrides == real.plan.overrides != {}
    assert emulated.plan.error == pytest.approx(real.plan.error, rel=1e-3)
    assert "fplint[quantize]" in str(emulated)


def test_schemes_are_candidates_only_when_named_and_where_the_gpu_has_them():
    model, x = Residual(2), torch.randn(32, 128)
    assert fplint.profile(model, x, gpu="b200", optimize="memory", budget=1).to_dict()["uniform"] == {}
    data = fplint.profile(model, x, gpu="a100", formats="int8,fp8-rows,nvfp4", budget=1).to_dict()
    assert list(data["uniform"]) == ["int8"]
    assert "The A100 has no fp8-rows or nvfp4." in data["notes"]


def test_a_layer_that_cannot_take_a_scheme_has_its_reason():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.conv = nn.Embedding(96, 64), nn.Conv1d(8, 8, 1)
            self.fine, self.read, self.head = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 96)
            self.head.weight = self.table.weight

        def forward(self, ids):
            return self.head(self.read(self.fine(self.conv(self.table(ids)))) * self.read.weight.std())

    report = fplint.profile(Model(), torch.randint(96, (4, 8)), formats="int8-weights", optimize="memory", budget=0.1)
    reasons = {layer.name: layer.cannot_take.get("int8-weights", "") for layer in report.layers}
    assert reasons.pop("read").startswith("its weight is also used at")
    assert reasons == {"conv": "a Conv1d is no nn.Linear", "fine": "", "head": "it shares its weight with table"}
    assert report.plan.overrides == {"fine": "int8-weights"}
    assert "Layer head cannot take int8-weights" in str(report)


def test_weights_only_wins_at_a_small_batch_and_int8_at_a_large_one():
    model, x = nn.Sequential(nn.Linear(2048, 2048, bias=False)), torch.randn(4, 2048)
    small, large = (
        fplint.profile(model, x, formats="bf16,int8,int4-weights", budget=0.5, batch_size=size) for size in (1, 8192)
    )
    assert (small.plan.overrides, large.plan.overrides) == ({"0": "int4-weights"}, {"0": "int8"})
    # For one sample the time is that of reading the weights: 4 bytes, against half a byte and 2 for each 128.
    assert small.plan.speedup == pytest.approx(4 / (0.5 + 2 / 128), rel=0.02)


def test_eager_fp8_is_slower_than_bf16():
    model, x = nn.Sequential(nn.Linear(1024, 1024, bias=False)), torch.randn(16, 1024)
    data = fplint.profile(model, x, formats="bf16,e4m3", gpu="h100", budget=0.5).to_dict()
    assert data["uniform"]["e4m3"]["speedup"] < data["recipes"]["bf16"]["speedup"]
    assert data["plan"]["overrides"] == {}


def test_a_saved_plan_is_checked(profile_file, tmp_path):
    source = """
        def get_model():
            torch.manual_seed(0)
            return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    """
    options = ("--input", "16x64", "--formats", "int8-weights", "--optimize", "memory", "--save-plan", "plan.json")
    assert "quantize_(model" in profile_file(source, *options).stdout
    assert profile_file(source, "--input", "16x64", "--check", "plan.json").exit_code == 0
    plan = json.loads((tmp_path / "plan.json").read_text())
    (tmp_path / "plan.json").write_text(json.dumps(plan | {"overrides": {"0": "int4-weights"}}))
    assert profile_file(source, "--input", "16x64", "--check", "plan.json").exit_code == 1
    (tmp_path / "plan.json").write_text(json.dumps(plan | {"overrides": {"0": "nvfp4"}}))
    assert "the A100 has no nvfp4" in profile_file(source, "--input", "16x64", "--check", "plan.json").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formats": "int8", "train": True}, "int8 is for inference"),
        ({"optimize": "size"}, "choose from speed, memory"),
        ({"batch_size": 0}, "--batch-size is a count from 1"),
        ({"formats": "int3"}, "choose from tf32, .*int4-weights"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(fplint.FplintError, match=message):
        fplint.profile(nn.Linear(4, 4), torch.randn(2, 4), **options)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.busy, self.idle, self.unused = (nn.Linear(64, 256) for _ in range(3))

    def forward(self, x):
        return torch.cat([self.busy(x), self.idle(x[:0])])


def test_an_idle_or_unused_layer_stays_and_the_others_are_quantised():
    x = torch.randn(8, 64)
    report = fplint.profile(Experts(), x, formats="int8", optimize="memory", budget=0.1)
    assert report.plan.overrides == {"busy": "int8"}
    assert "empty input" in report.layers[1].cannot_take["int8"]
    assert any(note.startswith("unused did not run") for note in report.to_dict()["notes"])
    assert fplint.apply(Experts(), {"recipe": "highest", "overrides": {"idle": "int8"}})(x).shape == (8, 256)


def test_low_bit_on_fp16_is_not_checked_without_torchao(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *_: None)
    plan = {"recipe": "fp16", "overrides": {"blocks.0": "int8-weights"}}
    with pytest.raises(fplint.FplintError, match="overflow fp16"):
        assert_plan_holds(Residual(), plan, torch.randn(8, 128))


def test_the_printed_code_keeps_torchs_encoder_off_its_fast_path():
    model = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    report = fplint.profile(model, torch.randn(2, 8, 64), formats="int8", optimize="memory", budget=0.1)
    assert "set_fastpath_enabled(False)" in report.to_dict()["torchao"]
    assert not any("did not run" in note for note in report.to_dict()["notes"])


def test_a_layer_that_torchao_has_quantised_is_left_alone():
    model, x = Residual(), torch.randn(8, 128)
    report = fplint.profile(model, x, formats="int8-weights", optimize="memory")
    exec(report.to_dict()["torchao"], {"torch": torch, "model": model})
    before = model(x)
    with pytest.warns(UserWarning, match="already quantised"):
        assert torch.equal(fplint.apply(model, report.plan)(x), before)
