"""What fplint knows about ATen ops: which are matmuls or convolutions, which only move data, and which draw."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor

from fplint.domain.gpus import Gpu
from fplint.ops.private import OpOverload, base_name, tree_leaves, written_arguments

aten = torch.ops.aten
Args = Sequence[Any]


@dataclass(frozen=True)
class MatmulOp:
    kind: Literal["matmul", "conv"]
    operands: Callable[[Args], tuple[int, int]]  # positions of the two multiplied tensors
    terms: Callable[[Args], int]  # K: the matmuls summed into one output
    bias: int | None = None  # position of what is added; the argument there may be None
    uses_tf32: bool = True
    multiplications: Callable[[Args, Tensor], int] | None = None  # where it is not outputs times terms

    def is_thin(self, args: Args) -> bool:
        """Whether it is a matmul with one row, one column or one term in each sum."""
        left, right = (args[place] for place in self.operands(args))
        return self.kind == "matmul" and 1 in (*left.shape[-2:], *right.shape[-2:])

    def takes_tf32(self, args: Args, gpu: Gpu) -> bool:
        """Whether the call uses TF32 where the flags allow it. cuBLAS runs thin matmuls without tensor cores."""
        return self.uses_tf32 and (gpu.is_amd or not self.is_thin(args))

    def flops(self, args: Args, result: Any) -> int:
        value = value_of(result)
        return 2 * (self.multiplications(args, value) if self.multiplications else value.numel() * self.terms(args))


def value_of(result: Any) -> Tensor:
    """Return a matmul's one tensor: convolution_backward returns it among Nones."""
    return result if isinstance(result, Tensor) else next(part for part in result if part is not None)


def as_result(op: OpOverload, args: Args, value: Tensor) -> Any:
    """Put a matmul's one tensor into the form that the op returns."""
    return tuple(value if wanted else None for wanted in args[10]) if op is aten.convolution_backward.default else value


def _matmul(first: int, *, uses_tf32: bool = True) -> MatmulOp:
    return MatmulOp(
        "matmul", lambda _: (first, first + 1), lambda args: args[first].shape[-1], 0 if first else None, uses_tf32
    )


def _taps(weight: Tensor, stride: Sequence[int], groups: int, *, transposed: bool) -> int:
    """Count the terms in a convolution's output. A transposed one skips the taps that fall between strides."""
    if not transposed:
        return prod(weight.shape[1:])
    strides = list(stride) * (weight.dim() - 2)  # one stride may stand for all
    return weight.shape[0] // groups * prod(-(-size // by) for size, by in zip(weight.shape[2:], strides, strict=False))


def patch_elements(args: Args, result: Tensor) -> int:
    """Count the elements that a convolution copies out, or in if it is transposed, where it runs as a matmul."""
    return int((result if args[6] else args[0]).shape[1] * prod(args[1].shape[2:])) * _positions(
        args[0] if args[6] else result
    )


def _positions(tensor: Tensor) -> int:
    return tensor.shape[0] * prod(tensor.shape[2:])


def _backward_terms(args: Args) -> int:
    grad, source, weight, _, stride, _, _, transposed, _, groups, wanted = args
    if wanted[0]:
        return _taps(weight, stride, groups, transposed=not transposed)
    return _positions(source if transposed else grad)


MATMULS: dict[OpOverload, MatmulOp] = {
    aten.mm.default: _matmul(0),
    aten.bmm.default: _matmul(0),
    aten.addmm.default: _matmul(1),
    aten.baddbmm.default: _matmul(1),
    aten.addbmm.default: MatmulOp("matmul", lambda _: (1, 2), lambda args: args[1].shape[0] * args[1].shape[2], bias=0),
    aten.mv.default: _matmul(0, uses_tf32=False),
    aten.addmv.default: _matmul(1, uses_tf32=False),
    aten.dot.default: _matmul(0, uses_tf32=False),
    aten.vdot.default: _matmul(0, uses_tf32=False),
    aten.convolution.default: MatmulOp(
        "conv",
        lambda _: (0, 1),
        lambda args: _taps(args[1], args[3], args[8], transposed=args[6]),
        bias=2,
        multiplications=lambda args, out: (args[0] if args[6] else out).numel() * prod(args[1].shape[1:]),
    ),
    # Asked for one gradient, of the input or of the weight: decompositions.py splits any other call.
    aten.convolution_backward.default: MatmulOp(
        "conv",
        lambda args: (0, 2) if args[10][0] else (0, 1),
        _backward_terms,
        multiplications=lambda args, _: (args[1] if args[7] else args[0]).numel() * prod(args[2].shape[1:]),
    ),
}


def matmul_of(op: OpOverload, args: Args) -> MatmulOp | None:
    """Return the op's entry, if this call multiplies dense real floating-point tensors."""
    matmul = MATMULS.get(op)
    if matmul is None or (op is aten.convolution_backward.default and sum(args[10]) != 1):
        return None
    operands = [args[place] for place in matmul.operands(args)]
    return matmul if all(is_dense(operand) and operand.is_floating_point() for operand in operands) else None


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


# A constant this negative, added to scores, is an attention mask: it may overflow to -inf without harm.
MASK_VALUE = -1e4


def masked_outputs(matmul: MatmulOp, args: Sequence[Any]) -> Tensor | None:
    """Return where a matmul's bias is an attention mask, so that its result there means nothing."""
    bias = args[matmul.bias] if matmul.kind == "matmul" and matmul.bias is not None else None
    return bias <= MASK_VALUE if bias is not None and bias.numel() and bias.min() <= MASK_VALUE else None


# Ops that only move or convert elements, though their schemas do not call them views. The last three are the graph's.
_COPIES = frozenset({"_to_copy", "clone", "copy", "_unsafe_view", "unsafe_split", "getitem", "reread", "overwrite"})
# These are not tagged as pointwise.
_ELEMENTWISE = frozenset(
    {"_to_copy", "floor_divide", "hardswish", "polar", "_prelu_kernel", "leaky_relu_backward", "hardtanh_backward"}
)
# These are tagged as random, but mostly compute.
_NOT_ONLY_DRAWS = re.compile("attention|rnn|lstm|gru|rrelu")


@cache
def name_of(target: Any) -> str:
    """Return a name that an op's overloads and its in-place form share."""
    return base_name(target).rstrip("_") if isinstance(target, OpOverload) else str(target.__name__)


@cache
def only_moves(target: Any) -> bool:
    return name_of(target) in _COPIES or (isinstance(target, OpOverload) and target.is_view)


@cache
def is_elementwise(target: Any) -> bool:
    """Whether each element of the op's result depends only on the same elements of its operands."""
    return isinstance(target, OpOverload) and (torch.Tag.pointwise in target.tags or name_of(target) in _ELEMENTWISE)


@cache
def is_draw(op: OpOverload) -> bool:
    """Whether the op's results are random numbers."""
    return torch.Tag.nondeterministic_seeded in op.tags and not _NOT_ONLY_DRAWS.search(base_name(op))


def written_tensors(op: OpOverload, args: Args, kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the tensors that this call writes into."""
    written = [args[place] if place < len(args) else kwargs.get(name) for place, name, _ in written_arguments(op)]
    return [tensor for tensor in tree_leaves(written) if tensor is not None]


def is_quantised_call(types: Sequence[type]) -> bool:
    """Whether an op is given one of torchao's tensors. A mode that declines it sees the plain ops inside."""
    return bool(types) and any(each.__module__.startswith("torchao.") for each in types)
