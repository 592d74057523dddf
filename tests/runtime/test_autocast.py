"""Emulated autocast against the CUDA oracle: fake tensors on "cuda", which take CUDA's own autocast kernels."""

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from fplint.ops.private import aten_ops_with_kernel, base_name, tree_leaves, tree_map_only
from fplint.runtime.emulate import emulate

RECIPES = {"autocast-bf16": torch.bfloat16, "autocast-fp16": torch.float16}


def dtypes(result):
    return [leaf.dtype for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def on_fake_cuda(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")


def oracle(function, call, dtype, enabled=True):
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        with FakeTensorMode():
            args, kwargs = tree_map_only(torch.Tensor, on_fake_cuda, call)
            return dtypes(function(*args, **kwargs))
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


# A tuple is the shape of a floating tensor.
V, M, B, IMAGE, VOLUME = (4,), (4, 4), (4, 4, 4), (4, 4, 4, 4), (4, 4, 4, 4, 4)
LABELS, INDICES = torch.zeros(4, dtype=torch.long), torch.zeros(4, 4, dtype=torch.long)
CONVOLUTION = [B, B, None, [1], [0], [1], False, [0], 1]
ARGUMENTS = {
    "acos asin cosh erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt sinh softplus tan": [M],
    "pdist prod sum nuclear_norm linalg_vector_norm linalg_matrix_norm.str_ord norm.Scalar": [M],
    "softmax log_softmax cumsum cumprod prod.dim_int pow.Tensor_Scalar linalg_matrix_norm": [M, 1],
    "logsumexp frobenius_norm sum.dim_IntList nuclear_norm.dim": [M, [0, 1]],
    "layer_norm rms_norm": [M, [4]],
    "mm matmul linear linalg_vecdot atan2 pow dist cdist cosine_similarity binary_cross_entropy_with_logits": [M, M],
    "huber_loss kl_div l1_loss mse_loss smooth_l1_loss soft_margin_loss hinge_embedding_loss": [M, M],
    "addmm addcdiv addcmul margin_ranking_loss triplet_margin_loss": [M, M, M],
    "mv prelu": [M, V],
    "dot vdot": [V, V],
    "bmm conv1d conv_transpose1d": [B, B],
    "conv2d conv_transpose2d": [IMAGE, IMAGE],
    "conv3d conv_transpose3d": [VOLUME, VOLUME],
    "convolution": CONVOLUTION,
    "_convolution": [*CONVOLUTION, False, False, True, True],
    "_convolution.deprecated": [*CONVOLUTION, False, False, True],
    "conv_tbc": [B, B, V],
    "addbmm baddbmm": [M, B, B],
    "addmv": [V, M, V],
    "addr": [M, V, V],
    "bilinear": [M, M, B],
    "chain_matmul linalg_multi_dot": [[M, M, M]],
    "einsum": ["ij,jk", [M, M]],
    "tensordot": [M, M, [0], [0]],
    "cross": [(3,), (3,), 0],
    "scaled_dot_product_attention": [(1, 1, 8, 8)] * 3,
    "rnn_relu_cell rnn_tanh_cell": [M, M, M, M],
    "nll_loss multi_margin_loss": [M, LABELS],
    "nll_loss2d": [IMAGE, INDICES.expand(B)],
    "multilabel_margin_loss": [M, INDICES],
    "cosine_embedding_loss": [M, M, V],
    "poisson_nll_loss": [M, M, True, False, 1e-8, 1],
    "native_layer_norm": [M, [4], V, V, 1e-5],
    "group_norm": [B, 2],
    "linalg_matrix_sqrth": [torch.eye(4)],
    "renorm": [M, 2, 0, 1],
    "norm": [M, 2, [0]],
    "pow.Scalar": [2, M],
    "index_put": [M, [LABELS], M],
    "scatter_add": [M, 0, INDICES, M],
    "upsample_nearest1d _upsample_nearest_exact1d": [B, [8]],
    "upsample_nearest2d _upsample_nearest_exact2d": [IMAGE, [8, 8]],
    "upsample_nearest3d _upsample_nearest_exact3d": [VOLUME, [8, 8, 8]],
    "upsample_linear1d": [B, [8], False],
    "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa": [IMAGE, [8, 8], False],
    "upsample_trilinear3d": [VOLUME, [8, 8, 8], False],
}
ARGUMENTS = {name: args for names, args in ARGUMENTS.items() for name in names.split()}
# CUDA refuses the first, the next have no CPU kernel, and fake tensors cannot run the last three.
NOT_RUN = """binary_cross_entropy _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
    _cudnn_rnn cudnn_convolution cudnn_convolution_transpose grid_sampler gru_cell lstm_cell"""
NOT_RUN += " _convolution" * (torch.__version__ < "2.10")  # nor could they run this one
LISTED = sorted((op for op in aten_ops_with_kernel("AutocastCUDA") if base_name(op) not in NOT_RUN.split()), key=str)
LISTED = [op for op in LISTED if "name" not in op.name().lower()]  # older releases have overloads for named tensors


def filled(shapes, first, others):
    kinds = iter([first])

    def fill(each):
        return torch.rand(each).to(next(kinds, others)) if isinstance(each, tuple) else each

    return tree_map(fill, shapes, is_leaf=lambda each: isinstance(each, tuple))


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("op", LISTED, ids=str)
def test_every_op_on_cudas_lists(op):
    shapes = ARGUMENTS.get(op.name().removeprefix("aten::")) or ARGUMENTS[base_name(op)]
    for recipe, half in RECIPES.items():
        for mix in [(half, half), (half, torch.float32), (torch.float32, torch.float32), (torch.float64,) * 2]:
            args = filled(shapes, *mix)
            with emulate(recipe):
                actual = dtypes(op(*args))
            assert actual == oracle(op, (args, {}), half), mix


class Calls(TorchFunctionMode):
    """One call of each function with each mix of dtypes."""

    def __init__(self):
        self.seen = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given, enabled = dtypes((args, kwargs)), torch.is_autocast_enabled("cuda")
        if any(dtype.is_floating_point for dtype in given) and dtypes(result):
            self.seen[function, enabled, *given] = (args, kwargs or {}), dtypes(result)
        return result


TEXT = {"input_ids": torch.ones(2, 8, dtype=torch.long), "attention_mask": torch.ones(2, 8, dtype=torch.long).tril(5)}
SMALL = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "distilbert": ("AutoModel", SMALL, TEXT),
    "gpt2": ("AutoModelForCausalLM", SMALL, TEXT | {"labels": TEXT["input_ids"]}),
    "llama": ("AutoModelForCausalLM", SMALL | {"intermediate_size": 16, "num_key_value_heads": 1}, TEXT),
    "t5": ("AutoModel", SMALL | {"feed_forward_proj": "gated-gelu"}, TEXT | {"decoder_input_ids": TEXT["input_ids"]}),
    "resnet": ("AutoModel", {"depths": [1], "hidden_sizes": [16]}, {"pixel_values": torch.ones(2, 3, 16, 16)}),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_every_op_that_common_models_use(name, recipe):
    kind, config, inputs = MODELS[name]
    model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(name, **config)).eval()
    with emulate(recipe), Calls() as calls:
        model(**inputs)
    assert len(calls.seen) > 5
    for (function, enabled, *_), (call, actual) in calls.seen.items():
        if function.__name__ not in ("__getitem__", "contiguous", "to"):  # they need a device, and have no policy
            assert actual == oracle(function, call, RECIPES[recipe], enabled), function
