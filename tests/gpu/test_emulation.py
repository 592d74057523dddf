"""Emulation on the CPU against the device. `pytest -s` prints each ratio of emulated to measured error."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fplint.domain.gpus import find_gpu
from fplint.domain.plans import Plan
from fplint.domain.recipes import RECIPES
from fplint.ops.flags import exact_host, saved_flags, tf32_in_effect
from fplint.runtime.apply import apply
from fplint.runtime.emulate import emulate

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@pytest.fixture
def gpu():
    found = find_gpu(torch.cuda.get_device_name())
    if found is None or "tf32" not in found.tflops:
        pytest.skip("needs a known GPU with TF32")
    torch.manual_seed(0)
    return found.name


class Attention(nn.Module):
    def __init__(self, key_heads=4):
        super().__init__()
        self.qkv, self.key_heads = nn.Parameter(torch.randn(3, 2, 4, 128, 64)), key_heads

    def forward(self, x):
        q, (k, v) = self.qkv[0] * x, self.qkv[1:, :, : self.key_heads]
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.key_heads < 4)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(128, 128, 2)

    def forward(self, x):
        return self.rnn(x)[0]


def transformer():
    layers = [nn.TransformerEncoderLayer(128, 4, 256, 0, "gelu", batch_first=True, norm_first=True) for _ in range(3)]
    return nn.Sequential(*layers, nn.LayerNorm(128), nn.Linear(128, 256))


def convnet():
    blocks = [(nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.GroupNorm(8, 64), nn.SiLU()) for _ in range(3)]
    return nn.Sequential(*(layer for block in blocks for layer in block))


MODELS = {
    "linear": (lambda: nn.Linear(256, 256), (256, 256)),
    "convolution": (lambda: nn.Conv2d(64, 64, 3, padding=1), (8, 64, 32, 32)),
    "depthwise": (lambda: nn.Conv2d(64, 64, 3, groups=64), (8, 64, 16, 16)),
    "attention": (Attention, (2, 4, 128, 64)),
    "grouped-attention": (lambda: Attention(2), (2, 4, 128, 64)),
    "lstm": (lambda: Recurrent(nn.LSTM), (16, 32, 128)),
    "gru": (lambda: Recurrent(nn.GRU), (16, 32, 128)),
    "transformer": (transformer, (4, 64, 128)),
    "convnet": (convnet, (8, 64, 32, 32)),
}


def both_passes(model, x, forward=None):
    output = (model if forward is None else forward)(x)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    grads = torch.autograd.grad(output, list(model.parameters()), grad.to(output))
    return output.detach().cpu(), torch.cat([each.flatten() for each in grads]).cpu()


def errors(results, exact):
    """Floored where FP32's order of summation, which is not emulated, would decide."""
    return [max(float((a.double() - b).norm() / b.norm()), 3e-6) for a, b in zip(results, exact, strict=True)]


def compare(label, model, x, emulated, measured):
    exact = both_passes(copy.deepcopy(model).cuda().double(), x.cuda().double())
    ratios = [a / b for a, b in zip(errors(emulated, exact), errors(measured, exact), strict=True)]
    print(f"\n{label}: forward {ratios[0]:.2f} backward {ratios[1]:.2f}", end=" ")
    assert emulated[0].dtype == measured[0].dtype
    assert all(2 / 3 < ratio < 3 / 2 for ratio in ratios), (errors(emulated, exact), errors(measured, exact))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", MODELS)
def test_a_recipe_errs_as_much_as_on_the_device(name, recipe, gpu):
    build, shape = MODELS[name]
    model, x, dtype = build(), torch.randn(shape), HALVES.get(recipe, torch.float32)
    with emulate(recipe, gpu):
        emulated = both_passes(copy.deepcopy(model).to(dtype), x.to(dtype))
    native = copy.deepcopy(model).to("cuda", dtype)
    autocast = torch.autocast("cuda", HALVES.get(recipe[-4:]), enabled=recipe.startswith("autocast"))
    with saved_flags():
        torch.set_float32_matmul_precision(recipe if RECIPES[recipe].kind == "flag" else "highest")
        measured = both_passes(native, x.to("cuda", dtype), autocast(native))
    compare(f"{name} {recipe}", model, x, emulated, measured)


PLANS = [
    ("linear", Plan("high")),
    *(("linear", Plan("highest", {"": fmt})) for fmt in ("tf32", "bf16", "fp16", "e4m3")),
    ("linear", Plan("high", {"": "fp32"})),
    ("linear", Plan("autocast-bf16", {"": "tf32"})),
    ("convolution", Plan("highest", {"": "fp32"})),
    ("lstm", Plan("autocast-fp16", {"rnn": "fp32"})),
    ("transformer", Plan("high")),
    ("transformer", Plan("highest", {"0.self_attn": "tf32"})),
    ("transformer", Plan("autocast-fp16", {"1.linear2": "e4m3", "4": "fp32"})),
    ("transformer", Plan("bf16", {"2.linear2": "tf32"})),
]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("name", "plan"), PLANS)
def test_an_applied_plan_errs_as_much_as_on_the_device(name, plan, compiled, gpu):
    if compiled and plan.recipe == "bf16":
        pytest.skip("the compiler skips roundings between fused 16-bit ops")
    build, shape = MODELS[name]
    model, x = build(), torch.randn(shape)
    with emulate(plan.recipe, gpu):
        emulated = both_passes(apply(copy.deepcopy(model), plan), x)
    native = apply(copy.deepcopy(model).cuda(), plan)
    torch.compiler.reset()
    measured = both_passes(native, x.cuda(), torch.compile(native, fullgraph=name != "lstm", disable=not compiled))
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("highest", True)
    compare(f"{name} {plan.recipe} {plan.overrides} {compiled=}", model, x, emulated, measured)


def test_the_probe_tells_whether_tf32_is_used(gpu):
    with exact_host():
        assert not tf32_in_effect()
        torch.set_float32_matmul_precision("high")
        assert tf32_in_effect()


@pytest.mark.parametrize("recipe", ["autocast-bf16", "autocast-fp16"])
def test_dtypes_that_fake_tensors_cannot_give(recipe, gpu):
    def dtypes(device):
        x, image = torch.ones(2, 8, device=device), torch.ones(1, 1, 2, 2, device=device)
        results = [
            *nn.LSTMCell(8, 8, device=device)(x),
            nn.GRUCell(8, 8, device=device)(x),
            nn.RNN(8, 8, device=device)(x)[0],
            F.grid_sample(image.to(half), image, align_corners=True),
            F.grid_sample(image.to(half), image.to(half), align_corners=True),
        ]
        return [result.dtype for result in results]

    half = HALVES[recipe[-4:]]
    with emulate(recipe, gpu):
        emulated = dtypes("cpu")
    with torch.autocast("cuda", half):
        assert emulated == dtypes("cuda")
