"""Running ops in a wider dtype than they ask for, which is how every FP64 reference is made."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fplint.ops.decompositions import SPLIT_DRAWS, Decomposition
from fplint.ops.events import Observer, OpId, OpStream
from fplint.ops.flags import default_dtype
from fplint.ops.private import (
    OpOverload,
    dispatch_modes_off,
    named_arguments,
    result_count,
    tree_map,
    written_arguments,
)
from fplint.ops.sites import Locator
from fplint.ops.table import Args, is_draw

aten = torch.ops.aten


def widened(value: Any, dtype: torch.dtype = torch.float64) -> Any:
    """Return a floating or complex tensor, or dtype, at least as wide as `dtype`. Anything else is left as it is."""
    if isinstance(value, Tensor):
        return value.to(widened(value.dtype, dtype))
    return _wider_dtype(value, dtype) if isinstance(value, torch.dtype) else value


@cache  # promote_types is itself an op, which every active mode would handle
def _wider_dtype(own: torch.dtype, least: torch.dtype) -> torch.dtype:
    if not (own.is_floating_point or own.is_complex):
        return own
    return torch.promote_types(own, least) if own.itemsize > 1 else least


def promoted_call(
    function: Any, args: Args, kwargs: dict[str, Any], widen: Callable[[Any], Any], written_for: torch.dtype
) -> tuple[Args, dict[str, Any]]:
    """Return a call's arguments widened, with those whose meaning depends on the dtype made explicit."""
    if function in (aten._softmax.default, aten._log_softmax.default):
        args = (*args[:2], False)  # half_to_float
    elif "rms_norm" in getattr(function, "__name__", "") and "backward" not in function.__name__:
        names = ("input", "normalized_shape", "weight", "eps")
        is_op = isinstance(function, OpOverload)
        kwargs = named_arguments(function, args, kwargs) if is_op else dict(zip(names, args, strict=False)) | kwargs
        args, eps = (), kwargs.get("eps")
        kwargs["eps"] = torch.finfo(written_for).eps if eps is None else eps
    args, kwargs = tree_map(widen, (args, kwargs))
    return args, kwargs


def is_plain_draw(op: OpOverload) -> bool:
    """Whether a draw can be reused. A custom op, or a gamma sample, also computes, and its error must stay visible."""
    return (
        is_draw(op) and op.namespace == "aten" and result_count(op) == 1 and not re.search("gamma|dirichlet", op.name())
    )


class Promotion(OpStream):
    """Runs live code in FP64, whatever casts are written into it. Enter it through `active`.

    Random ops draw other numbers in another dtype. They give the next of `draws`, or else what FP32 would draw.
    `written_for` is the dtype that the code's own kernels compute in: FP32, unless the code is in FP64.
    """

    def __init__(
        self,
        observers: Sequence[Observer] = (),
        locator: Locator | None = None,
        draws: Sequence[Tensor] | None = None,
        written_for: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(observers, locator, views=True)
        self._draws = None if draws is None else iter(draws)
        self._written_for = written_for
        self._copies: Any = WeakIdKeyDictionary()

    @contextmanager
    def active(self) -> Iterator[None]:
        with default_dtype(torch.float64), _AboveAutograd(self._promoted), self:
            yield

    def stand_in(self, tensor: Tensor) -> Tensor:
        """Return the one FP64 copy of a tensor from outside, which can be written to and leaves the original alone."""
        if tensor not in self._copies:
            with dispatch_modes_off():  # these ops are not the code's own
                self._copies[tensor] = self.copy_of(tensor).requires_grad_(tensor.requires_grad)
        stand_in: Tensor = self._copies[tensor]
        return stand_in

    def copy_of(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(widened(tensor.dtype), copy=True)

    def _promoted(self, function: Any, args: Args, kwargs: dict[str, Any]) -> tuple[Args, dict[str, Any]]:
        def widen(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return widened(value)
            return value if widened(value.dtype) == value.dtype else self.stand_in(value)

        return promoted_call(function, args, kwargs, widen, self._written_for)

    def decompose(self, op: OpOverload, args: Args) -> Decomposition | None:
        return SPLIT_DRAWS.get(op)

    def execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        args, kwargs = self._promoted(op, args, kwargs)
        if not is_plain_draw(op):
            return op(*args, **kwargs)
        if self._draws is not None:
            return op(*args, **kwargs).copy_(next(self._draws))
        narrow_args, narrow_kwargs = tree_map(_in_fp32, (args, kwargs))
        with default_dtype(torch.float32):
            drawn = op(*narrow_args, **narrow_kwargs)
        return args[0].copy_(drawn) if written_arguments(op) else widened(drawn)


def _in_fp32(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.is_floating_point() else value
    return torch.float32 if value is torch.float64 else value


class _AboveAutograd(TorchFunctionMode):
    """Widens parameters and other captured tensors before autograd and composite ops see their dtypes."""

    def __init__(self, promoted: Callable[[Any, Args, dict[str, Any]], tuple[Args, dict[str, Any]]]) -> None:
        super().__init__()
        self._promoted = promoted

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        args, kwargs = self._promoted(func, args, kwargs or {})
        return (Tensor.double if func in (Tensor.float, Tensor.half, Tensor.bfloat16) else func)(*args, **kwargs)
