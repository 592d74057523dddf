"""The graph is the model: its replay equals the eager run, and no matmul escapes it."""

import copy

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import fplint
from fplint.profiler.capture.graph import info
from fplint.profiler.capture.outputs import named_tensors
from fplint.profiler.capture.recorder import capture
from fplint.profiler.capture.replay import Replay
from fplint.profiler.isolation import isolated


class Around(nn.Module):
    """A linear layer, and a function of its output."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.layer, x)


def replayed(model, *args, dtype=torch.float64):
    with isolated(model):
        trace = capture(model, lambda: model(*args))
    return Replay(trace, list(trace.outputs.values()), dtype).run()


def written_through_a_view(layer, x):
    y = layer(x)
    row, flipped = y[1], y.T
    y[:, :3].mul_(2)
    row.add_(flipped[:4, 0].sum())
    return layer(y) + row + flipped.T


def filled_in_a_loop(layer, x):
    out = x.new_empty(3, *x.shape)
    for step in range(3):
        x = out[step] = layer(x).tanh_()
    return out


def into_out(layer, x):
    target = x.new_empty(0)
    torch.add(layer(x).detach(), x, out=target)
    return torch.mm(target, layer.weight.detach(), out=torch.empty_like(x)).addmm_(x, layer.weight.detach())


def until_small(layer, x):
    while x.abs().max() > 0.5:
        x = layer(x) * 0.5
    return x


def forces(layer, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(layer(x).tanh().square().sum(), x)[0]


def rotated(layer, x):
    pairs = torch.view_as_complex(layer(x).view(4, 4, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(x[0, :4]), x[0, :4])).flatten(1)


def selected(layer, x):
    y = layer(x)
    y[y < 0] = 0.25
    return layer(y[y.sum(1) > y.sum(1).median()])


FUNCTIONS = {
    "views": written_through_a_view,
    "loop": filled_in_a_loop,
    "out": into_out,
    "data-dependent": until_small,
    "forces": forces,
    "complex": rotated,
    "boolean indexing": selected,
    "in place": lambda layer, x: layer(layer(x).sigmoid_().mul_(3).t_().t_().relu_()),
    "called twice": lambda layer, x: layer(layer(x)),
    "tied": lambda layer, x: F.linear(layer(x), layer.weight.T),
    "cdist": lambda layer, x: torch.cdist(layer(x.repeat(8, 1)), x.repeat(8, 1)),
    "attention": lambda layer, x: F.scaled_dot_product_attention(*[layer(x)[None, None]] * 3, is_causal=True),
    "bilinear": lambda layer, x: F.bilinear(x, layer(x), layer.weight.expand(3, 8, 8)),
    "grid": lambda layer, x: F.affine_grid(layer(x)[:, :6].reshape(4, 2, 3), [4, 1, 5, 5], align_corners=False),
    "einsum": lambda layer, x: torch.einsum("ij,kj,kl->il", layer(x), x, x),
    "vectors": lambda layer, x: (layer.weight @ x[0]) * (x[1] @ x[2]),
    "mixed outputs": lambda layer, x: {"y": layer(x), "n": 3, "none": None, "ids": layer(x).argmax(1), "s": ["a"]},
    "rms norm": lambda layer, x: F.rms_norm(layer(x), [8], eps=1e-6),
    "sparse": lambda layer, x: layer(x).to_sparse().to_dense() * 2,
    "strided": lambda layer, x: layer(x).as_strided((3, 3), (2, 1), 1) + layer(x).unfold(1, 3, 2)[0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_reference_is_the_model_in_double(name):
    model, x = Around(FUNCTIONS[name]), torch.randn(4, 8)
    expected = [tensor for _, tensor in named_tensors(copy.deepcopy(model).double()(x.double()))]
    torch.testing.assert_close(replayed(model, x), expected, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_awkward_models_profile_with_nothing_uncovered(name):
    report = fplint.profile(Around(FUNCTIONS[name]), torch.randn(4, 8), formats="bf16").to_dict()
    assert report["uncovered"] == []
    assert report["recipes"]["highest"]["error"] < 1e-5
    assert 1e-4 < max(layer["sensitivity"]["bf16"] for layer in report["layers"]) < 0.1
    assert report["method"] == "adjoint"


def test_the_reference_sees_through_the_models_own_casts():
    model, x = Around(lambda layer, x: layer(x).float().half().float().exp() * (torch.arange(8) / 7)), torch.randn(4, 8)
    exact = F.linear(x.double(), model.layer.weight.double(), model.layer.bias.double()).exp()
    torch.testing.assert_close(replayed(model, x)[0], exact * torch.arange(8).double() / 7, rtol=1e-13, atol=0)


def test_random_draws_are_the_same_at_every_precision():
    def noisy(layer, x):
        return torch.normal(F.dropout(layer(x), 0.5, training=True), 0.1) + torch.randn_like(x) + torch.rand(8)

    recipes = fplint.profile(Around(noisy), torch.randn(64, 8)).to_dict()["recipes"]
    assert recipes["highest"]["error"] < 1e-6
    assert recipes["autocast-bf16"]["error"] < 1e-2


STEPS = {
    "linear": lambda layer, x: layer(x),
    "relu_": lambda layer, x: x.relu_(),
    "residual": lambda layer, x: x.add_(layer(x)),
    "half of it": lambda layer, x: (x[:, :4].mul_(x[:, 4:].tanh()), x)[1],
    "transposed": lambda layer, x: x.T.contiguous().T,
    "reversed": lambda layer, x: x.flip(0),
    "softmax": lambda layer, x: x.softmax(1),
    "scores": lambda layer, x: (x @ x.T).softmax(1) @ x,
    "norm": lambda layer, x: F.layer_norm(x, [8]),
    "chunks": lambda layer, x: torch.cat(x.chunk(2, 1)[::-1], 1),
    "masked": lambda layer, x: x.masked_fill_(x > 1, 0.5),
    "row": lambda layer, x: (x[0].copy_(x[1] * 2), x)[1],
    "sorted": lambda layer, x: x.sort(1).values,
}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=8))
def test_a_replay_equals_the_eager_run(names):
    def chain(layer, x):
        kept = x = layer(x)
        for name in names:
            x = STEPS[name](layer, x)
        return x, kept

    model, x = Around(chain).requires_grad_(False), torch.randn(4, 8)
    torch.testing.assert_close(replayed(model, x, dtype=torch.float32), list(model(x)), rtol=1e-4, atol=1e-5)


def _ids():
    return torch.randint(50, (1, 9))


TEXT = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WHISPER = {"d_model": 16, "num_mel_bins": 4, "max_source_positions": 6, "decoder_start_token_id": 0} | {
    f"{side}_{what}": size
    for side in ("encoder", "decoder")
    for what, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
# Each with its inputs, and the matmuls and convolutions that its architecture calls for.
ARCHITECTURES = {
    "gpt2": lambda: (
        hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, **TEXT)),
        {"input_ids": _ids()},
        7,
    ),
    "distilbert": lambda: (
        hf.DistilBertModel(hf.DistilBertConfig(n_layers=1, dim=16, n_heads=2, hidden_dim=32, **TEXT)),
        {"input_ids": _ids()},
        8,
    ),
    "llama": lambda: (
        hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **SIZES, **TEXT)),
        {"input_ids": _ids()},
        10,
    ),
    "t5": lambda: (
        hf.T5Model(hf.T5Config(d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, **TEXT)),
        {"input_ids": _ids(), "decoder_input_ids": _ids()},
        22,
    ),
    "resnet": lambda: (
        hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])),
        {"pixel_values": torch.randn(1, 3, 16, 16)},
        5,
    ),
    "whisper": lambda: (
        hf.WhisperModel(hf.WhisperConfig(**WHISPER, **TEXT)),
        {"input_features": torch.randn(1, 4, 12), "decoder_input_ids": _ids()},
        24,
    ),
    "lstm": lambda: (nn.LSTM(8, 8), {"input": torch.randn(5, 2, 8)}, 6),
    "gru": lambda: (nn.GRU(8, 8, bidirectional=True), {"input": torch.randn(3, 2, 8)}, 8),
    "encoder": lambda: (
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1),
        {"src": torch.randn(2, 5, 8), "src_key_padding_mask": torch.arange(5) > torch.tensor([[9], [2]])},
        6,
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_real_architectures_show_every_matmul(name):
    model, inputs, least = ARCHITECTURES[name]()
    report = fplint.profile(model, **inputs, formats="bf16").to_dict()
    assert report["uncovered"] == []
    assert sum(matmul["calls"] for layer in report["layers"] for matmul in layer["matmuls"]) >= least
    assert {layer["name"] for layer in report["layers"]} <= dict(model.named_modules()).keys()
    assert report["recipes"]["highest"]["error"] < 1e-3 < report["recipes"]["bf16"]["error"] < 0.05
    assert report["hazards"] == []


def test_nodes_keep_their_module_and_the_users_line():
    model = nn.Sequential(Around(FUNCTIONS["tied"]))
    with isolated(model):
        trace = capture(model, lambda: model(torch.randn(4, 8)))
    sites = [info(node).site for node in trace.matmuls]
    assert [site.layer for site in sites] == ["0.layer", "0"]
    assert {(site.file, site.line) for site in sites} == {(__file__, FUNCTIONS["tied"].__code__.co_firstlineno)}


def test_an_op_that_cannot_be_opened_is_listed():
    model = Around(lambda layer, x: torch.sparse.mm(torch.eye(4).to_sparse(), layer(x)))
    report = fplint.profile(model, torch.randn(4, 8), formats="tf32")
    assert [each["layer"] for each in report.to_dict()["uncovered"]] == [""]
    assert "Not covered" in str(report)
