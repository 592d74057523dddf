"""A GPU's arithmetic on any device: which format each product runs in, and the dispatch mode that runs it so."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fplint.domain.formats import FP32, FP64, TF32, Format
from fplint.domain.gpus import DEFAULT_GPU, Gpu
from fplint.numerics.rounding import format_of
from fplint.runtime import attention, halves
from fplint.runtime.flags import allows_tf32, autocast_off, autocast_set
from fplint.runtime.fused import OPENERS, hides_product, opener
from fplint.runtime.private import OpOverload, TorchDispatchMode, backend_kernel, tree_leaves
from fplint.runtime.products import PRODUCTS, Args, as_result, is_dense, multiply, product_of

aten = torch.ops.aten


class _State(threading.local):
    mode: "Arithmetic | None" = None  # of the innermost `emulate`
    outer_regions: int = 0  # the torch.autocast contexts that were open when it began
    forced: Format | None = None
    casting: bool = False


state = _State()


@contextmanager
def forced(fmt: Format) -> Iterator[None]:
    """Emulated products run in this format, whatever their dtypes and the flags say."""
    before, state.forced = state.forced, fmt
    try:
        yield
    finally:
        state.forced = before


@contextmanager
def casting() -> Iterator[None]:
    """Autocast has dealt with an op, and is off for whatever that op calls."""
    before, state.casting = state.casting, True
    try:
        with autocast_off():
            yield
    finally:
        state.casting = before


def permitted(kind: Any) -> Format:
    """What the flags and the emulated GPU make of an FP32 "matmul", "conv" or "rnn"."""
    return TF32 if allows_tf32(kind) and (state.mode.gpu if state.mode else DEFAULT_GPU).has(TF32) else FP32


def product_format(op: OpOverload, args: Args) -> Format:
    """The format in which the GPU would run the matmuls of this product or fused op right now.

    Under `emulate` every layer's matmuls, overridden or not, reach a dispatch mode as plain ATen ops. Ask about fused
    attention as a whole and pass it on unopened: its parts have FP32 operands in every format.
    """
    product = PRODUCTS.get(op)
    operands = [args[product.operands(args)[0]]] if product else args
    held = next((format_of(x.dtype) for x in operands if isinstance(x, Tensor) and x.is_floating_point()), FP32)
    if op in attention.KERNELS:
        query, key = args[1:3] if "backward" in op.name() else args[:2]
        return held if held is not FP32 or fuses_attention(query, key) else permitted("matmul")
    if state.forced and held is not FP64:
        return state.forced
    if held is not FP32 or (product and not product.uses_tf32) or _is_depthwise(op, args):
        return held
    return permitted(product.kind if product else "rnn" if is_cudnn_rnn(op) else "matmul")


def is_cudnn_rnn(op: OpOverload) -> bool:
    """The one op with matmuls inside that a run on the GPU itself meets, and that cannot be opened."""
    return op in (aten._cudnn_rnn.default, aten._cudnn_rnn_backward.default)


def fuses_attention(query: Tensor, key: Tensor) -> bool:
    """Whether CUDA has a fused kernel for these. The FP32 one ignores the flags, and is as accurate as FP32."""
    if query.dim() != 4:
        return False
    return query.element_size() == 2 or (query.shape[1] == key.shape[1] and query.shape[-1] % 4 == 0)


def _is_depthwise(op: OpOverload, args: Args) -> bool:
    """torch runs these with its own FP32 kernels, not cuDNN's."""
    if op is aten.convolution.default:
        return bool(not args[6] and 1 < args[8] == args[0].shape[1])
    return op is aten.convolution_backward.default and not args[7] and 1 < args[9] == args[1].shape[1]


def _custom_kernel(op: OpOverload, args: Args) -> Callable[..., Any] | None:
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    is_custom = op.namespace != "aten" and hides_product(op) and bool(tensors)
    if is_custom and all(type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu and is_dense(x) for x in tensors):
        return partial(backend_kernel, op)
    return None


def _context_inside(op: OpOverload, args: Args) -> AbstractContextManager[None]:
    if op in attention.KERNELS:
        return nullcontext() if product_format(op, args) is TF32 else forced(FP32)
    # A dispatch mode runs with autocast off, but on the GPU it reaches the ops that these call.
    if not state.casting and (op not in OPENERS or op is aten.affine_grid_generator.default):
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
        if self is not state.mode:  # an inner `emulate` has done the rounding
            return op(*args, **kwargs)
        if opened := self._kernels.get(op) or opener(op, args) or _custom_kernel(op, args):
            with self, _context_inside(op, args):
                return opened(*args, **kwargs)
        if product_of(op, args) is None:
            return halves.run(op, args, kwargs)
        dtypes = {arg.dtype for arg in args if isinstance(arg, Tensor)}
        if len(dtypes) > 1 or (dtype := dtypes.pop()).itemsize not in (2, 4):  # torch refuses mixed dtypes
            return op(*args, **kwargs)
        fmt = product_format(op, args)
        if (
            op is aten.convolution.default
            and dtype.itemsize == 2
            and args[2] is not None
            and not _is_depthwise(op, args)
        ):
            # torch adds the bias to cuDNN's rounded result.
            result = multiply(op, (*args[:2], None, *args[3:]), kwargs, fmt, self.gpu)
            return result.add_(args[2].view(-1, *[1] * (result.dim() - 2))).to(dtype)
        return as_result(op, args, multiply(op, args, kwargs, fmt, self.gpu).to(dtype))
