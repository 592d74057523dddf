"""Opened ops give what torch's own kernels give, and leave no matmul out of sight."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fplint.ops.decompositions import decomposition_of, hides_matmul, unfused
from fplint.ops.private import TorchDispatchMode, tree_leaves
from fplint.ops.table import matmul_of


class Opening(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.flops, self.hidden = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if decomposition := decomposition_of(op, args):
            with self:
                return decomposition(*args, **(kwargs or {}))
        result = op(*args, **(kwargs or {}))
        if matmul := matmul_of(op, args):
            self.flops += matmul.flops(args, result)
        elif hides_matmul(op, args):
            self.hidden.append(op)
        return result


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def with_gradients(function, *inputs):
    output = function(*inputs)
    return output, torch.autograd.grad(output.sin().sum(), inputs)


def attention(key_heads=4, **options):
    query = leaf(2, 5, 4, 8).transpose(1, 2)
    function = lambda *qkv: F.scaled_dot_product_attention(*qkv, **options).transpose(1, 2).view(2, 5, 32)  # noqa: E731
    return with_gradients(function, query, leaf(2, key_heads, 7, 8), leaf(2, key_heads, 7, 8))


@torch.no_grad()
def encoder(mask=None, padding=None, **options):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **options)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not options).eval()
    return model(torch.randn(2, 5, 16), mask, padding)


@torch.no_grad()
def multi_head(**options):
    x = torch.randn(2, 5, 16)
    return nn.MultiheadAttention(16, 2, batch_first=True).eval()(x, x, x, **options)


def grouped(left, right):
    return torch._grouped_mm(torch.randn(left), torch.randn(right), torch.tensor([8, 16], dtype=torch.int32))


PADDING = torch.arange(5) >= torch.tensor([[5], [3]])
CASES = {
    "attention": attention,
    "causal attention": lambda: attention(is_causal=True, scale=0.3),
    "grouped queries": lambda: attention(key_heads=2, enable_gqa=True),
    "fully masked row": lambda: attention(attn_mask=torch.ones(5, 7, dtype=torch.bool).tril(-1)),
    "additive mask": lambda: attention(attn_mask=torch.randn(2, 1, 5, 7)),
    "encoder": encoder,
    "padded encoder": lambda: encoder(padding=PADDING),
    "pre-norm encoder": lambda: encoder(padding=PADDING, norm_first=True, activation="gelu"),
    "causal encoder": lambda: encoder(mask=nn.Transformer.generate_square_subsequent_mask(5)),
    "multi-head": lambda: multi_head(key_padding_mask=PADDING),
    "multi-head weights": lambda: multi_head(average_attn_weights=False),
    "cdist": lambda: with_gradients(torch.cdist, leaf(30, 4), leaf(40, 4)),
    "bilinear": lambda: with_gradients(F.bilinear, leaf(3, 4), leaf(3, 5), leaf(6, 4, 5)),
    "grid": lambda: with_gradients(lambda theta: F.affine_grid(theta, [2, 1, 4, 5], False), leaf(2, 2, 3)),
    "3d grid": lambda: with_gradients(lambda theta: F.affine_grid(theta, [2, 1, 3, 4, 5], True), leaf(2, 3, 4)),
    "conv_tbc": lambda: with_gradients(lambda *x: torch.conv_tbc(*x, 1), leaf(6, 2, 3), leaf(3, 3, 4), leaf(4)),
    "convolution": lambda: with_gradients(F.conv2d, leaf(2, 3, 6, 6), leaf(4, 3, 3, 3), leaf(4)),
    "transposed": lambda: with_gradients(F.conv_transpose1d, leaf(2, 3, 6), leaf(3, 4, 3), leaf(4)),
    "activation": lambda: torch._addmm_activation(torch.randn(4), torch.randn(3, 5), torch.randn(5, 4), use_gelu=True),
    "grouped rows": lambda: grouped((16, 8), (2, 8, 8)),
    "grouped columns": lambda: grouped((2, 8, 8), (8, 16)),
    "grouped terms": lambda: grouped((8, 16), (16, 8)),
    "in place": lambda: torch.randn(3, 4).addmm_(torch.randn(3, 5), torch.randn(5, 4), beta=0.5),
    "out": lambda: torch.matmul(torch.randn(2, 3, 5), torch.randn(2, 5, 4), out=torch.empty(0)),
    "inference mode": torch.inference_mode()(lambda: nn.Linear(5, 4)(torch.randn(2, 3, 5)) @ torch.randn(4)),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("case", CASES)
def test_an_opened_op_agrees_with_its_kernel(case):
    torch.manual_seed(0)
    expected = CASES[case]()
    torch.manual_seed(0)
    with Opening() as mode:
        actual = CASES[case]()
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), rtol=1e-4, atol=1e-4)
    assert mode.flops > 0
    assert mode.hidden == []


def test_unfused_shows_the_matmuls_of_an_lstm():
    lstm, x = nn.LSTM(4, 8), torch.randn(3, 2, 4)
    with unfused(), Opening() as mode:
        lstm(x)
    assert (mode.flops, mode.hidden) == (2 * 3 * 2 * 32 * (4 + 8), [])
    assert torch.backends.mkldnn.enabled


@pytest.mark.parametrize(
    ("function", "hidden"),
    [
        (lambda x: torch.linalg.solve(x, x), True),
        (lambda x: x.to_sparse() @ x, True),
        (lambda x: x.cfloat() @ x.cfloat(), True),
        (lambda x: x.long() @ x.long(), False),
        (lambda x: (x.norm(), x.cummax(0), x.lgamma(), F.interpolate(x[None], 8, mode="linear")), False),
    ],
)
def test_what_cannot_be_opened_is_named(function, hidden):
    with Opening() as mode:
        function(torch.eye(4))
    assert bool(mode.hidden) == hidden
