"""Emulation on the CPU against the device."""

import copy
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fplint.domain.plans import Plan
from fplint.domain.recipes import RECIPES
from fplint.domain.schemes import IN_TF32, SCHEMES
from fplint.ops.flags import exact_host, saved_flags, tf32_in_effect
from fplint.ops.private import TorchDispatchMode, base_name, tree_leaves, tree_map_only
from fplint.ops.table import MATMULS
from fplint.runtime.apply import apply
from fplint.runtime.emulate import emulate

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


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
    """Return the output and each weight's gradient, by name."""
    output = (model if forward is None else forward)(x)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    weights = dict(model.named_parameters())
    grads = torch.autograd.grad(output, list(weights.values()), grad.to(output))
    return {name: each.detach().cpu() for name, each in zip(["output", *weights], [output, *grads], strict=True)}


class MatmulErrors(TorchDispatchMode):
    """Finds each matmul's own error, which tells its format: about 3e-7 is FP32, 3e-4 TF32 or fp16, and 3e-3 bf16."""

    def __init__(self):
        super().__init__()
        self.found = defaultdict(list)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op in MATMULS:
            exact = op(*tree_map_only(torch.Tensor, torch.Tensor.double, args), **kwargs or {})
            shapes = ", ".join("x".join(map(str, each.shape)) for each in args if isinstance(each, torch.Tensor))
            parts = ("input", "weight", "bias") if isinstance(result, tuple) else ("result",)
            for part, ours, theirs in zip(parts, tree_leaves(result), tree_leaves(exact), strict=True):
                if ours is not None and theirs is not None:
                    error = (ours - theirs).norm() / theirs.norm()
                    self.found[f"{base_name(op)}({shapes}) {ours.dtype} {part}"].append(error)
        return result


def compare(figures, model, x, recipe, gpu, run, *, can_trace=True):
    """Compare `run("cpu")` under emulation with `run("cuda")`. On a miss, record what it takes to find the cause."""
    with emulate(recipe, gpu.name):
        emulated = run("cpu")
    measured = run("cuda")
    exact = both_passes(copy.deepcopy(model).cuda().double(), x.cuda().double() if x.is_floating_point() else x.cuda())
    runs = emulated, measured, exact
    figures.expect_same_error("forward", *(each["output"] for each in runs))
    figures.expect_same_error("backward", *(torch.cat([g.flatten() for g in list(each.values())[1:]]) for each in runs))
    assert emulated["output"].dtype == measured["output"].dtype
    if figures.misses:
        figures.note("errors by tensor", {name: figures.errors(*(each[name] for each in runs)) for name in exact})
    if figures.misses and can_trace:
        with MatmulErrors() as matmuls:
            run("cuda")
        figures.note("errors of the device's matmuls", matmuls.found)


def under_recipe(model, x, recipe, device):
    """Run the model as people write the recipe for a GPU. On the CPU, `emulate` has set it up."""
    dtype = HALVES.get(recipe, torch.float32)
    model, x = copy.deepcopy(model).to(device, dtype), x.to(device, dtype if x.is_floating_point() else x.dtype)
    if device == "cpu":
        return both_passes(model, x)
    autocast = torch.autocast("cuda", HALVES.get(recipe[-4:]), enabled=recipe.startswith("autocast"))
    with saved_flags():
        torch.set_float32_matmul_precision(recipe if RECIPES[recipe].kind == "flag" else "highest")
        return both_passes(model, x, autocast(model))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", MODELS)
def test_a_recipe_errs_as_much_as_on_the_device(name, recipe, gpu, needs, figures):
    needs(RECIPES[recipe].scheme)
    build, shape = MODELS[name]
    model, x = build(), torch.randn(shape)
    compare(figures, model, x, recipe, gpu, partial(under_recipe, model, x, recipe))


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


def case(name, plan, compiled):
    overrides = (f"{layer or 'all'}={scheme}" for layer, scheme in plan.overrides.items())
    return pytest.param(
        name, plan, compiled, id="-".join(["compiled" if compiled else "eager", name, plan.recipe, *overrides])
    )


# The compiler skips roundings between fused 16-bit ops, so a cast model is not expected to match.
CASES = [*(case(*each, False) for each in PLANS), *(case(*each, True) for each in PLANS if each[1].recipe != "bf16")]


@pytest.mark.parametrize(("name", "plan", "compiled"), CASES)
def test_a_plan_errs_as_much_as_on_the_device(name, plan, compiled, gpu, needs, figures):
    def run(device):
        applied = apply(copy.deepcopy(model).to(device), plan)
        if device == "cpu" or not compiled:
            return both_passes(applied, x.to(device))
        torch.compiler.reset()
        counts, is_whole = torch._dynamo.utils.counters["stats"], name != "lstm"  # the compiler leaves RNNs alone
        counts.clear()
        results = both_passes(applied, x.cuda(), torch.compile(applied, fullgraph=is_whole))
        if is_whole:
            figures.expect("compiled graphs", counts["unique_graphs"], 1, 1, hardware_only=True)
        return results

    needs(RECIPES[plan.recipe].scheme, *(SCHEMES[each] for each in plan.overrides.values()))
    build, shape = MODELS[name]
    model, x = build(), torch.randn(shape)
    compare(figures, model, x, plan.recipe, gpu, run, can_trace=not compiled)
    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("highest", True)


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x, **{"decoder_input_ids": x} if self.model.config.is_encoder_decoder else {})[0]


WORDS = {"vocab_size": 1024}
LLAMA = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
ARCHITECTURES = {
    "GPT2LMHeadModel": {"n_layer": 4, "n_embd": 256, "n_head": 4, **WORDS},
    "LlamaForCausalLM": {"num_key_value_heads": 2, **LLAMA, **WORDS},
    "T5ForConditionalGeneration": {"num_layers": 2, "d_model": 256, "d_ff": 512, **WORDS},
    "DistilBertModel": {"n_layers": 3, "dim": 256, "n_heads": 4, "hidden_dim": 512, **WORDS},
    "ResNetModel": {"depths": [1, 1, 1, 1]},
}


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "medium"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_errs_as_much_as_on_the_device(name, recipe, gpu, needs, figures):
    needs(RECIPES[recipe].scheme)
    kind = getattr(pytest.importorskip("transformers", reason="transformers is not installed"), name)
    model = FirstOutput(kind(kind.config_class(**ARCHITECTURES[name]))).eval()
    x = torch.randn(2, 3, 128, 128) if name == "ResNetModel" else torch.randint(1, 1000, (4, 64))
    compare(figures, model, x, recipe, gpu, partial(under_recipe, model, x, recipe))


def test_the_probe_tells_whether_tf32_is_used(needs):
    needs(IN_TF32)
    with exact_host():
        assert not tf32_in_effect()
        torch.set_float32_matmul_precision("high")
        assert tf32_in_effect()


@pytest.mark.parametrize("recipe", ["autocast-bf16", "autocast-fp16"])
def test_dtypes_that_fake_tensors_cannot_give(recipe, gpu, needs):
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

    needs(RECIPES[recipe].scheme)
    half = HALVES[recipe[-4:]]
    with emulate(recipe, gpu.name):
        emulated = dtypes("cpu")
    with torch.autocast("cuda", half):
        assert emulated == dtypes("cuda")
