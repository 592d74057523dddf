"""The dtypes that the interpreter predicts, against those that torch gives."""

import contextlib
import warnings

import pytest

import fplint
from fplint.lint.interpreter.driver import Interpreter, interpret
from fplint.lint.source import parse
from fplint.lint.stubs import table

SETUP = """\
import torch
import torch.nn.functional as F
x = torch.ones(2, 2, dtype=torch.{first})
y = torch.ones(2, 2, dtype=torch.{second})
i = torch.zeros(2, 2, dtype=torch.long)
"""
# How to call the operations that take more than one tensor. `{}` is the name.
CALLS = {
    "x.{}(4)": "view reshape",
    "x.{}(y)": "view_as reshape_as expand_as",
    "x.{}(0, (1, 2))": "unflatten",
    "x.{}(0)": "unsqueeze softmax log_softmax logsumexp cumsum cumprod flip roll",
    "x.{}(1, 0)": "permute transpose swapaxes movedim select",
    "x.{}((2, 2))": "expand broadcast_to repeat tile",
    "x.{}(0, 1, 1)": "narrow unfold",
    "x[0]": "index",
    "x.{}(0, i)": "gather",
    "x.{}(0, i[0])": "index_select",
    "x.{}(i > 0)": "masked_select",
    "x.{}(i)": "take take_along_dim",
    "x.{}(1)": "repeat_interleave multinomial",
    "x.{}(1)[0]": "split chunk unbind max min sort topk median kthvalue cummax",
    "x.{}(min=0)": "clamp",
    "x.{}(i > 0, 0)": "masked_fill",
    "x.clone().fill_(1)": "fill",
    "x.clone().zero_()": "zero",
    "x.{}(0, i, x)": "scatter scatter_add",
    "x.{}(0, i[0], x)": "index_add",
    "x.{}(0, i[0], 1)": "index_fill",
    "F.{}(x, (1, 1))": "pad",
    "F.{}(x, (2,))": "layer_norm rms_norm",
    "F.{}(x, 1)": "group_norm",
    "F.{}(x, None, None, training=True)": "batch_norm",
    "F.{}(x[None])": "instance_norm",
    "F.{}(x[None], 1)": "interpolate max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_max_pool1d "
    "adaptive_max_pool2d adaptive_avg_pool1d adaptive_avg_pool2d",
    "F.{}(x[None, None], 1)": "max_pool3d avg_pool3d",
    "F.{}(x)": "relu6 leaky_relu hardtanh dropout logsigmoid softplus gelu silu elu mish normalize one_hot",
    "torch.linalg.{}(x)": "vector_norm",
    "torch.{}(x, y)": "add sub mul div pow floor_divide maximum minimum atan2 logaddexp matmul mm cdist eq ne lt le gt "
    "ge isclose logical_and logical_or bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift",
    "x % y": "mod",
    "torch.{}(x[0], y[0])": "outer dot",
    "torch.{}(x, y[0])": "mv",
    "torch.{}(x[0])": "bincount",
    "torch.{}(i > 0, x, y)": "where",
    "torch.{}(x, y, y)": "addcmul addcdiv addmm",
    "torch.{}(x, y, 0.5)": "lerp",
    "torch.{}(x[None], y[None])": "bmm",
    "torch.{}(x[None], x[None], y[None])": "baddbmm",
    "torch.{}('ij,jk->ik', x, y)": "einsum",
    "torch.{}([x, y])": "cat stack hstack vstack",
    "F.{}(x, y)": "linear cosine_similarity pairwise_distance mse_loss l1_loss smooth_l1_loss huber_loss kl_div "
    "binary_cross_entropy binary_cross_entropy_with_logits",
    "F.{}(x, i[0])": "cross_entropy nll_loss",
    "F.{}(i, x)": "embedding",
    "F.{}(x[None], y[None], y[None])": "scaled_dot_product_attention",
    "F.{}(x[:, :, None], y[:, :, None])": "conv1d conv_transpose1d",
    "F.{}(x[:, :, None, None], y[:, :, None, None])": "conv2d conv_transpose2d",
    "F.{}(x[:, :, None, None, None], y[:, :, None, None, None])": "conv3d conv_transpose3d",
}
SPELLINGS = {name: call.format(name) for call, names in CALLS.items() for name in names.split()}
NOT_TORCH_TENSORS = {"numpy", "copy", "expand_dims", "rearrange", "setitem", "pin_memory", "equal", "allclose"}
OPERATIONS = sorted(table.RESULTS.keys() - NOT_TORCH_TENSORS)
SAME = [(name, name) for name in ("float16", "bfloat16", "float32", "float64", "int64", "bool")]
MIXED = [("float16", "float32"), ("float32", "bfloat16"), ("float16", "bfloat16"), ("int64", "float16")]


def compare(expression, first, second, autocast=False):
    """The predicted dtype and the real one, or None if torch refuses these operands."""
    body = f"with torch.autocast('cuda', dtype=torch.float16, enabled={autocast}):\n    keep({expression})\n"
    source, results = SETUP.format(first=first, second=second) + body, []
    try:
        with (
            fplint.emulate("highest") if autocast else contextlib.nullcontext(),
            warnings.catch_warnings(action="ignore"),
        ):
            exec(source, {"keep": results.append})
    except (RuntimeError, TypeError, ValueError):
        return None
    real = str(results[0].dtype).removeprefix("torch.").replace("int64", "int")
    return interpret(Interpreter(parse(source, "program.py")))[-1].args[1].dtype, real


def agreeing(expression, dtypes, autocast=False):
    outcomes = {pair: found for pair in dtypes if (found := compare(expression, *pair, autocast))}
    for pair, (predicted, real) in outcomes.items():
        assert predicted == real or (predicted == "floating-point" and "float" in real), pair
    return len(outcomes)


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(name):
    takes_two = "y" in SPELLINGS.get(name, "").replace(name, "") and table.RESULTS[name] is not table.DTypeRule.MATCH
    assert agreeing(SPELLINGS.get(name, f"x.{name}()"), SAME + MIXED * takes_two)


@pytest.mark.parametrize("name", sorted(set(OPERATIONS) - table.SELECTIONS - {"binary_cross_entropy"}))
def test_operation_under_cuda_autocast(name):
    expression = SPELLINGS.get(name, f"x.{name}()")
    needs_integers = name.startswith("bitwise") or name in ("bincount", "one_hot")
    assert agreeing(expression, [SAME[0], SAME[2]], autocast=True) or needs_integers


@pytest.mark.parametrize(
    "expression",
    [
        "x * 2.5",
        "x + 1",
        "2 / x",
        "x * y.sum()",
        "x + torch.tensor(1.5)",
        "x + torch.tensor([1.5])",
        "x.sum(dtype=torch.float64)",
        "x.to(y)",
        "x.type_as(y)",
        "x.to('cpu', y.dtype)",
        "x.type(torch.HalfTensor)",
        "x.new_zeros(2)",
        "torch.zeros_like(x)",
        "torch.full((2,), 1) * torch.arange(2)",
        "torch.arange(0, 1, 0.5)",
        "torch.tensor([[1, 2.0]])",
        "torch.as_tensor(x)",
        "x.clone().add_(y)",
        "x.max(0)[1]",
        "torch.max(x, y)",
    ],
)
def test_scalars_casts_and_factories(expression):
    assert agreeing(expression, SAME + MIXED)
