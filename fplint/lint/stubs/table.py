"""Lists what torch's operations do to dtypes. tests/lint/test_table.py checks every entry against torch."""

from enum import Enum, auto


class DTypeRule(Enum):
    """An operation's result gets its dtype in one of these ways."""

    KEEP = auto()  # the first operand's dtype
    FLOATING = auto()  # the same, but integers become floats
    SUM = auto()  # the same, but booleans become integers
    PROMOTE = auto()  # by torch's promotion, over all operands
    DIVIDE = auto()  # the same, but integers become floats
    MATCH = auto()  # that of the floating operands, which have to agree
    JOIN = auto()  # by promotion, over a list
    BOOL = auto()
    INDEX = auto()
    PAIR = auto()  # values and indices
    SPLIT = auto()  # several of the first operand's dtype


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These share memory with their operand, or may.
VIEWS = _names(
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose swapaxes movedim t expand "
    "expand_as broadcast_to narrow select diagonal contiguous detach ravel unfold index"
)
# The result's elements are among the operand's.
SELECTIONS = VIEWS | _names(
    "clone cpu numpy gather index_select masked_select take take_along_dim repeat repeat_interleave tile flip roll "
    "diag pin_memory copy expand_dims rearrange split"
)
CONVOLUTIONS = _names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
MATMULS = _names("matmul mm bmm mv addmm baddbmm einsum linear")
MAX_POOLS = _names("max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d")
LOSSES = _names(
    "cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy_with_logits"
)
FACTORISATIONS = _names(
    "cholesky cholesky_ex cholesky_solve cholesky_inverse solve solve_ex solve_triangular triangular_solve lstsq inv "
    "inv_ex inverse pinv pinverse lu lu_factor lu_solve ldl_factor qr svd eig eigh eigvalsh logdet slogdet"
)
COMPARISONS = _names("eq ne lt le gt ge")
REDUCTIONS = _names("sum mean prod norm vector_norm var std amax amin max min logsumexp")

GROUPS = {
    DTypeRule.KEEP: SELECTIONS
    | MAX_POOLS
    | _names(
        "abs neg sign round floor ceil trunc relu relu6 leaky_relu hardtanh dropout pad tril triu "
        "masked_fill fill zero scatter scatter_add index_add index_fill nan_to_num amax amin unique setitem "
        "bitwise_not avg_pool1d avg_pool2d avg_pool3d"
    ),
    DTypeRule.FLOATING: _names(
        "exp expm1 exp2 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan sinh cosh tanh atanh erf "
        "sigmoid logit logsigmoid softplus softmax log_softmax logsumexp gelu silu elu mish mean var std norm "
        "vector_norm normalize layer_norm group_norm batch_norm instance_norm rms_norm interpolate "
        "adaptive_avg_pool1d adaptive_avg_pool2d"
    ),
    DTypeRule.SUM: _names("sum nansum cumsum prod cumprod square clamp"),
    DTypeRule.PROMOTE: _names(
        "add sub mul pow mod floor_divide maximum minimum outer where addcmul addcdiv lerp bitwise_and "
        "bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
    ),
    DTypeRule.DIVIDE: _names("div atan2 logaddexp cosine_similarity pairwise_distance mse_loss l1_loss"),
    DTypeRule.MATCH: MATMULS
    | CONVOLUTIONS
    | (LOSSES - {"mse_loss", "l1_loss"})
    | _names("dot cdist embedding scaled_dot_product_attention binary_cross_entropy"),
    DTypeRule.JOIN: _names("cat stack hstack vstack"),
    DTypeRule.BOOL: COMPARISONS
    | _names("isnan isinf isfinite isclose any all logical_and logical_or logical_not equal allclose"),
    DTypeRule.INDEX: _names("argmax argmin argsort nonzero argwhere bincount count_nonzero multinomial one_hot"),
    DTypeRule.PAIR: _names("max min sort topk median kthvalue cummax"),
    DTypeRule.SPLIT: _names("chunk split unbind"),
}
RESULTS = {name: result for result, names in GROUPS.items() for name in names}

ALIASES = {
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("divide", "true_divide"), "div"),
    **dict.fromkeys(("remainder", "fmod"), "mod"),
    "array_equal": "equal",
    "subtract": "sub",
    "multiply": "mul",
    "power": "pow",
    "negative": "neg",
    "absolute": "abs",
    "clip": "clamp",
    "not_equal": "ne",
    "greater": "gt",
    "less": "lt",
    "expit": "sigmoid",
    "arccos": "acos",
    "arcsin": "asin",
    "ger": "outer",
    "flatnonzero": "nonzero",
}

# CUDA's autocast runs these in its dtype, and those in float32.
AUTOCAST_NARROWS = MATMULS | CONVOLUTIONS | {"scaled_dot_product_attention"}
AUTOCAST_WIDENS = LOSSES | _names(
    "exp expm1 log log2 log10 log1p rsqrt reciprocal tan asin acos sinh cosh pow square softplus softmax log_softmax "
    "logsumexp sum cumsum prod cumprod norm vector_norm normalize layer_norm group_norm cosine_similarity cdist"
)
# What it does to these depends on torch's version or on their arguments.
AUTOCAST_VARIES = _names("rms_norm interpolate pairwise_distance")
