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
from fplint.ops.flags import Pin
from fplint.profiler.measure import native

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available() or not native.present_gpu(), reason="needs a known CUDA GPU"),
]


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


def convolutions():
    return nn.Sequential(*(part for _ in range(3) for part in (nn.Conv2d(128, 128, 3, padding=1), nn.ReLU())))


MODELS = {
    "mlp": lambda: (nn.Sequential(nn.Linear(2048, 4096), nn.GELU(), nn.Linear(4096, 2048)), torch.randn(256, 2048)),
    "transformer": lambda: (nn.Sequential(Block(), Block()), torch.randn(2, 128, 1024)),
    "convolutions": lambda: (convolutions(), torch.randn(4, 128, 28, 28)),
}


def emulated(*args, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fplint.profiler.options.local_gpu", lambda: "")
        return fplint.profile(*args, **options).to_dict()


@pytest.fixture(scope="module", params=MODELS)
def both(request):
    torch.manual_seed(0)
    model, x = MODELS[request.param]()
    real, made_up = fplint.profile(model, x).to_dict(), emulated(model, x)
    assert (real["execution"], made_up["execution"]) == ("native", "emulated")
    assert not next(model.parameters()).is_cuda
    for name, each in real["recipes"].items():
        other = made_up["recipes"][name]
        print(
            f"{request.param:13}{name:14} error {each['error']:.2e} (emulated {other['error']:.2e})"
            f"  speed-up {each['speedup']:.2f} (estimated {other['speedup']:.2f})"
        )
    return [(each, made_up["recipes"][name]) for name, each in real["recipes"].items()]


def test_emulated_errors_match_the_device(both):
    for real, made_up in both:
        # FP32's own error depends on the order of summation.
        assert made_up["error"] == pytest.approx(real["error"], rel=0.15, abs=2e-6)


def test_estimated_speed_ups_are_within_a_factor_of_2_of_timings(both):
    for real, made_up in both:
        assert 0.5 < made_up["speedup"] / real["speedup"] < 2


def test_the_tensor_core_correction_matches_the_device():
    torch.manual_seed(0)
    model, x = nn.Linear(8192, 2048, bias=False), torch.rand(2048, 8192)
    model.weight.data.uniform_()
    with Pin({"matmul": "tf32"}):
        on_device = x.cuda() @ model.weight.detach().cuda().T
    exact = x.cuda().double() @ model.weight.detach().cuda().double().T
    real = ((on_device - exact).norm() / exact.norm()).item()
    (layer,) = emulated(model, x[:16], formats="tf32")["layers"]
    print(
        f"positive data, K = 8192: error {real:.2e}, corrected {layer['local_error']['tf32']:.2e}", layer["corrected"]
    )
    assert layer["local_error"]["tf32"] == pytest.approx(real, rel=0.2)


@pytest.mark.parametrize(
    "build",
    [
        lambda: (nn.TransformerEncoderLayer(256, 4, batch_first=True), torch.randn(2, 64, 256)),
        lambda: (nn.LSTM(64, 64), torch.randn(8, 4, 64)),
        lambda: (nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16), nn.ReLU()), torch.randn(2, 16, 16, 16)),
    ],
    ids=["encoder", "lstm", "convolution"],
)
def test_a_model_on_the_device_gets_a_plan_that_holds_there(build):
    model, x = (each.cuda() for each in build())
    report = fplint.profile(model, x, budget=2e-4)
    assert (report.to_dict()["execution"], report.to_dict()["uncovered"]) == ("native", [])
    assert report.plan.meets_budget
    exact, planned = copy.deepcopy(model).eval().double()(x.double()), fplint.apply(model.eval(), report.plan)(x)
    exact, planned = (each[0] if isinstance(each, tuple) else each for each in (exact, planned))
    assert (planned - exact).norm() / exact.norm() < 2e-4


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_training_is_profiled_natively(device):
    model, x = Block(256).to(device), torch.randn(2, 32, 256, device=device)
    report = fplint.profile(model, x, train=True, loss=lambda output: output.square().mean(), steps=3).to_dict()
    assert report["execution"] == "native"
    assert report["recipes"]["highest"]["error"] < 1e-5 < report["recipes"]["autocast-bf16"]["error"] < 0.05


def test_another_gpu_is_emulated_and_the_report_says_so():
    other = "t4" if native.present_gpu().name != "t4" else "a100"
    report = fplint.profile(nn.Linear(256, 256).cuda(), torch.randn(64, 256).cuda(), gpu=other).to_dict()
    assert report["execution"] == "emulated"
    assert 1e-4 < report["recipes"]["autocast-fp16"]["error"] < 1e-3


def test_the_command_uses_the_device(tmp_path):
    (tmp_path / "model.py").write_text("from torch import nn\ndef get_model(): return nn.Linear(512, 512).cuda()\n")
    result = CliRunner().invoke(
        main, ["profile", str(tmp_path / "model.py"), "--input", "64x512", "--output-format=json"]
    )
    assert result.exit_code == 0, (result.stderr, result.exception)
    assert json.loads(result.stdout)["execution"] == "native"
