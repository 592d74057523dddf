"""A GPU's arithmetic on any device: which scheme each matmul runs in, and the dispatch mode that runs it so."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fplint.domain.formats import TF32
from fplint.domain.gpus import DEFAULT_GPU, Gpu
from fplint.domain.schemes import (
    IN_FP16,
    IN_FP32,
    IN_FP64,
    IN_TF32,
    Scheme,
    scheme_of,
)
from fplint.numerics.rounding import format_of
from fplint.ops import attention
from fplint.ops.decompositions import DECOMPOSITIONS, decomposition_of, hides_matmul, may_multiply
from fplint.ops.flags import allows_fp16_sums, allows_tf32, autocast_off, autocast_set
from fplint.ops.private import OpOverload, TorchDispatchMode, backend_kernel, tree_leaves
from fplint.ops.table import MATMULS, Args, as_result, is_dense, is_quantised_call, matmul_of
from fplint.runtime.emulate import halves
from fplint.runtime.emulate.matmul import multiply, multiply_with_fp16_sums, true_fp32

aten = torch.ops.aten
_GEMMS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)


class _State(threading.local):
    mode: "Arithmetic | None" = None  # of the innermost `emulate`
    outer_regions: int = 0  # the torch.autocast contexts that were open when it began
    forced: Scheme | None = None
    casting: bool = False


state = _State()


@contextmanager
def forced(scheme: Scheme) -> Iterator[None]:
    """Run emulated matmuls in this scheme, whatever their dtypes and the flags say."""
    before, state.forced = state.forced, scheme
    try:
        yield
    finally:
        state.forced = before


@contextmanager
def casting() -> Iterator[None]:
    """Switch autocast off inside an op whose arguments it has already cast."""
    before, state.casting = state.casting, True
    try:
        with autocast_off():
            yield
    finally:
        state.casting = before


def _emulated_gpu() -> Gpu:
    return state.mode.gpu if state.mode else DEFAULT_GPU


def permitted(kind: Any) -> Scheme:
    """Return the scheme that the flags and the emulated GPU give an FP32 "matmul", "conv" or "rnn"."""
    return IN_TF32 if allows_tf32(kind) and _emulated_gpu().has(TF32) else IN_FP32


def matmul_scheme(op: OpOverload, args: Args) -> Scheme:
    """Return the scheme in which the GPU would run the matmuls of this matmul or fused op right now.

    Under `emulate` every layer's matmuls, overridden or not, reach a dispatch mode as plain ATen ops. Ask about fused
    attention as a whole and pass it on undecomposed: its parts have FP32 operands in every format.
    """
    matmul = MATMULS.get(op)
    operands = [args[matmul.operands(args)[0]]] if matmul else args
    held = next(
        (scheme_of(format_of(x.dtype)) for x in operands if isinstance(x, Tensor) and x.is_floating_point()), IN_FP32
    )
    if op in attention.KERNELS:
        query, key = args[1:3] if "backward" in op.name() else args[:2]
        return held if held is not IN_FP32 or fuses_attention(query, key) else permitted("matmul")
    if state.forced and held is not IN_FP64:
        return state.forced
    if held is not IN_FP32 or (matmul and not matmul.takes_tf32(args, _emulated_gpu())) or _is_depthwise(op, args):
        return held
    return permitted(matmul.kind if matmul else "rnn" if is_cudnn_rnn(op) else "matmul")


def is_cudnn_rnn(op: OpOverload) -> bool:
    """Whether it is cuDNN's RNN: the one op with matmuls inside that a native run meets and cannot decompose."""
    return op in (aten._cudnn_rnn.default, aten._cudnn_rnn_backward.default)


def fuses_attention(query: Tensor, key: Tensor) -> bool:
    """Whether CUDA has a fused kernel for these. The FP32 one ignores the flags, and is as accurate as FP32."""
    if query.dim() != 4:
        return False
    return query.element_size() == 2 or (query.shape[1] == key.shape[1] and query.shape[-1] % 4 == 0)


def _is_depthwise(op: OpOverload, args: Args) -> bool:
    """Whether it is a depthwise convolution, which torch runs with its own FP32 kernels and not cuDNN's."""
    if op is aten.convolution.default:
        return bool(not args[6] and 1 < args[8] == args[0].shape[1])
    return op is aten.convolution_backward.default and not args[7] and 1 < args[9] == args[1].shape[1]


def _custom_kernel(op: OpOverload, args: Args) -> Callable[..., Any] | None:
    if op.namespace == "aten" or not hides_matmul(op):
        return None
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    if tensors and all(type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and is_dense(x) for x in tensors):
        return partial(backend_kernel, op)
    return None


def _context_inside(op: OpOverload) -> AbstractContextManager[None]:
    # A dispatch mode runs with autocast off, but on the GPU it reaches the ops that these call.
    if not state.casting and (op not in DECOMPOSITIONS or op is aten.affine_grid_generator.default):
        with torch.overrides.enable_reentrant_dispatch():
            enabled = torch.is_autocast_enabled("cpu")
        return autocast_set(enabled)
    return nullcontext()


class Arithmetic(TorchDispatchMode):
    """Widen, multiply in FP32, round: the CPU's own 16-bit kernels are slow, and round in other places."""

    def __init__(self, gpu: Gpu, kernels: dict[OpOverload, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.gpu, self._kernels = gpu, kernels

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_quantised_call(types):
            return NotImplemented
        if self is not state.mode:  # an inner `emulate` has done the rounding
            return op(*args, **kwargs)
        if not may_multiply(op):
            return halves.run(op, args, kwargs)
        if decomposition := self._kernels.get(op) or decomposition_of(op, args) or _custom_kernel(op, args):
            if op in attention.KERNELS and matmul_scheme(op, args) is not IN_TF32:
                with true_fp32(args[0]):  # its parts do their own rounding
                    return decomposition(*args, **kwargs)
            with self, _context_inside(op):
                return decomposition(*args, **kwargs)
        if matmul_of(op, args) is None:
            return halves.run(op, args, kwargs)
        dtypes = {arg.dtype for arg in args if isinstance(arg, Tensor)}
        if len(dtypes) > 1 or (dtype := dtypes.pop()).itemsize not in (2, 4):  # torch refuses mixed dtypes
            return op(*args, **kwargs)
        scheme = matmul_scheme(op, args)
        # An RNN's fp16 matmuls arrive here in FP32. They are cuDNN's, which the flag does not govern.
        is_fp16_gemm = scheme is IN_FP16 and dtype == torch.float16 and op in _GEMMS
        if is_fp16_gemm and allows_fp16_sums() and (core := self.gpu.tensor_cores.get("fp16")):
            return multiply_with_fp16_sums(op, args, kwargs, core.block)
        if (
            op is aten.convolution.default
            and dtype.itemsize == 2
            and args[2] is not None
            and not _is_depthwise(op, args)
        ):
            # torch adds the bias to cuDNN's rounded result.
            result = multiply(op, (*args[:2], None, *args[3:]), kwargs, scheme, self.gpu)
            return result.add_(args[2].view(-1, *[1] * (result.dim() - 2))).to(dtype)
        return as_result(op, args, multiply(op, args, kwargs, scheme, self.gpu, any_order=bool(state.forced)).to(dtype))
