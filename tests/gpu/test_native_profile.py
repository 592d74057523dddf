"""Profiles run and timed on the device, against emulated ones and the cost model."""

import copy
import json

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.nn import functional as F

import fplint
from fplint.cli import main
from fplint.domain.schemes import IN_BF16, IN_TF32
from fplint.ops.flags import Pin

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


class Block(nn.Module):
    def __init__(self, width=1024):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def convolutions(width):
    return nn.Sequential(*(part for _ in range(3) for part in (nn.Conv2d(width, width, 3, padding=1), nn.ReLU())))


def mlp(width):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))


MODELS = {
    "mlp": lambda width: (mlp(2 * width), torch.randn(width // 4, 2 * width)),
    "transformer": lambda width: (nn.Sequential(Block(width), Block(width)), torch.randn(2, width // 8, width)),
    "convolutions": lambda width: (convolutions(width // 8), torch.randn(4, width // 8, 28, 28)),
}


def emulated(gpu, *args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fplint.profiler.options.local_gpu", lambda: "")
        return fplint.profile(*args, gpu=gpu.name, **options).to_dict()


def native(*args, **options):
    report = fplint.profile(*args, **options)
    assert report.to_dict()["execution"] == "native", report.to_dict()["notes"]
    return report


@pytest.mark.parametrize("name", MODELS)
def test_emulated_errors_and_estimated_speed_ups_match_the_device(name, gpu, stand_in, figures):
    model, x = MODELS[name](64 if stand_in else 1024)
    real, made_up = native(model, x).to_dict(), emulated(gpu, model, x)
    assert made_up["execution"] == "emulated"
    assert not next(model.parameters()).is_cuda
    figures.note("notes", list(real["notes"]))
    for recipe, each in real["recipes"].items():
        error, other = each["error"], made_up["recipes"][recipe]
        assert not each["failure"], each["failure"]
        margin = max(0.15 * error, 2e-6)  # FP32's own error depends on the order of summation
        figures.note(recipe, {"device's error": error, "timed speed-up": each["speedup"], "estimate": other["speedup"]})
        figures.expect(f"{recipe} emulated error", other["error"], error - margin, error + margin)
        ratio = other["speedup"] / each["speedup"]
        figures.expect(f"{recipe} speed-up, estimated over timed", ratio, 0.5, 2, hardware_only=True)


def test_the_tensor_core_correction_matches_the_device(gpu, needs, stand_in, figures):
    needs(IN_TF32)
    rows, terms = (16, 256) if stand_in else (2048, 8192)
    model, x = nn.Linear(terms, rows, bias=False), torch.rand(rows, terms)
    model.weight.data.uniform_()
    with Pin({"matmul": "tf32"}):
        on_device = x.cuda() @ model.weight.detach().cuda().T
    exact = x.cuda().double() @ model.weight.detach().cuda().double().T
    real = ((on_device - exact).norm() / exact.norm()).item()
    (layer,) = emulated(gpu, model, x[:16], formats="tf32")["layers"]
    figures.note("device's error", real)
    figures.expect("corrected error", layer["local_error"]["tf32"], 0.8 * real, 1.2 * real, hardware_only=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda: (nn.TransformerEncoderLayer(256, 4, batch_first=True), torch.randn(2, 64, 256)),
        lambda: (nn.LSTM(64, 64), torch.randn(8, 4, 64)),
        lambda: (nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()), torch.randn(2, 16, 16, 16)),
    ],
    ids=["encoder", "lstm", "convolution"],
)
def test_a_model_on_the_device_gets_a_plan_that_holds_there(build, figures):
    model, x = (each.cuda() for each in build())
    report = native(model, x, budget=2e-4)
    figures.note("plan", {"recipe": report.plan.recipe, **report.plan.overrides})
    assert not report.to_dict()["uncovered"]
    assert report.plan.meets_budget, report.text()
    exact, planned = copy.deepcopy(model).eval().double()(x.double()), fplint.apply(model.eval(), report.plan)(x)
    exact, planned = (each[0] if isinstance(each, tuple) else each for each in (exact, planned))
    figures.expect("error", ((planned - exact).norm() / exact.norm()).item(), 0, 2e-4)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_training_is_profiled_natively(device, needs, stand_in, figures):
    needs(IN_BF16)
    model, x = (mlp if stand_in else Block)(256).to(device), torch.randn(2, 32, 256, device=device)
    recipes = native(model, x, train=True, loss=lambda output: output.square().mean(), steps=3).to_dict()["recipes"]
    figures.expect("gradient's error under highest", recipes["highest"]["error"], 0, 1e-5)
    figures.expect("gradient's error under autocast-bf16", recipes["autocast-bf16"]["error"], 1e-5, 0.05)


def test_low_bit_layers_are_profiled_natively(gpu, figures):
    model, x = mlp(128), torch.randn(64, 128)
    options = {"formats": "int8-weights,int4-weights", "optimize": "memory", "budget": 0.03}
    real, made_up = native(model, x, **options).to_dict()["plan"], emulated(gpu, model, x, **options)["plan"]
    assert real["overrides"] == made_up["overrides"] == {"0": "int8-weights", "2": "int8-weights"}
    figures.expect("error, emulated over device", made_up["error"] / real["error"], 0.85, 1.15)


def test_another_gpu_is_emulated_and_the_report_says_so(gpu, figures):
    other = "t4" if gpu.name != "t4" else "a100"
    report = fplint.profile(nn.Linear(256, 256).cuda(), torch.randn(64, 256).cuda(), gpu=other).to_dict()
    assert report["execution"] == "emulated"
    figures.expect("error under autocast-fp16", report["recipes"]["autocast-fp16"]["error"], 1e-4, 1e-3)


def test_another_gpu_is_emulated_in_the_backward_pass_too(gpu, figures):
    """CUDA runs that pass in a thread of its own. These two cards have no TF32, which cuDNN would use here."""
    other, model, x = "t4" if gpu.name != "t4" else "v100", nn.Conv2d(64, 64, 3), torch.randn(8, 64, 32, 32)
    options = {"gpu": other, "formats": "fp32", "train": True, "loss": lambda output: output.square().mean()}
    report = fplint.profile(model.cuda(), x.cuda(), **options).to_dict()
    figures.expect("gradient's error under highest", report["recipes"]["highest"]["error"], 0, 1e-5)


def test_the_command_uses_the_device(tmp_path, stand_in, request):
    pytest.importorskip("rich", reason="rich is not installed")
    if stand_in:  # it does not reach into another process
        request.getfixturevalue("without_worker")
    (tmp_path / "model.py").write_text("from torch import nn\ndef get_model(): return nn.Linear(512, 512).cuda()\n")
    result = CliRunner().invoke(
        main, ["profile", str(tmp_path / "model.py"), "--input", "64x512", "--output-format=json"]
    )
    assert result.exit_code == 0, (result.stderr, result.exception)
    assert json.loads(result.stdout)["execution"] == "native"
