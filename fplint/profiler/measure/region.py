"""Running some source lines wide, as if they had been edited, while every dtype that the program sees stays as it is.

An op on such a line keeps its unrounded result as a shadow of the storage, and reads its operands' shadows. Any other
op reads the rounded values, as it would after a cast back.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fplint.domain.formats import FP32
from fplint.domain.schemes import IN_FP32
from fplint.ops.flags import Pin, default_dtype, flags_for
from fplint.ops.private import OpOverload, tree_leaves
from fplint.ops.promotion import promoted_call, widened
from fplint.ops.sites import Site
from fplint.ops.table import Args, is_dense, is_draw, written_tensors
from fplint.runtime.emulate.arithmetic import forced

aten = torch.ops.aten
Call = Callable[[Args, dict[str, Any]], Any]


@dataclass(frozen=True, eq=False)
class Region:
    lines: frozenset[Site]
    dtype: torch.dtype
    tensors: frozenset[str] = frozenset()  # the weights, buffers and inputs that these lines read unrounded
    literals: Sequence[tuple[Tensor, Tensor]] = ()  # that the lines make from Python numbers, rounded and not


class Shadows:
    def __init__(self, region: Region, rounded: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        """`rounded` has each tensor from outside the run as it is now, and as it was before any cast."""
        self._region = region
        self._shadows: WeakKeyDictionary[torch.UntypedStorage, tuple[torch.dtype, Tensor]] = WeakKeyDictionary()
        self._borrowed: set[torch.UntypedStorage] = set()  # whose shadow is the model's own tensor, until it is written
        for name in region.tensors & rounded.keys():
            tensor, original = rounded[name]
            if (
                original.dtype == widened(tensor.dtype, region.dtype) != tensor.dtype
                and _fills(tensor)
                and _fills(original)
            ):
                self._shadows[tensor.untyped_storage()] = tensor.dtype, original.view(-1)
                self._borrowed.add(tensor.untyped_storage())
            else:
                self._keep(tensor, original)

    def wide(self, tensor: Tensor) -> Tensor:
        """Return the tensor's shadow, or the tensor if it has none."""
        dtype, flat = self._shadows.get(tensor.untyped_storage(), (None, None)) if is_dense(tensor) else (None, None)
        if flat is None or dtype != tensor.dtype:
            return tensor
        view = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.conj() if tensor.is_conj() else view

    def run(self, op: OpOverload, site: Site, args: Args, kwargs: dict[str, Any], observed: Call) -> Any:
        """Run an op. `observed` runs it so that the stream's observers see it."""
        if op is aten.lift_fresh.default:
            self._note_literal(args[0], site)
        written = written_tensors(op, args, kwargs)
        for storage in self._borrowed.intersection(each.untyped_storage() for each in written if is_dense(each)):
            dtype, flat = self._shadows[storage]
            self._shadows[storage] = dtype, flat.clone()
            self._borrowed.remove(storage)
        if site.source_line in self._region.lines and not (op.is_view or is_draw(op) or _changes_layout(op)):
            return self._run_wide(op, args, kwargs, written, observed)
        result = observed(args, kwargs)
        for tensor in written:
            if not _changes_layout(op) and (shadow := self.wide(tensor)) is not tensor:
                shadow.copy_(tensor)
        return result

    def _run_wide(self, op: OpOverload, args: Args, kwargs: Any, written: list[Tensor], observed: Call) -> Any:
        def widen(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return widened(value, self._region.dtype)
            wide = widened(self.wide(value), self._region.dtype)
            return wide.clone() if wide is value and any(value is each for each in written) else wide

        wide_args, wide_kwargs = promoted_call(op, args, kwargs, widen, torch.float32)
        if op is aten.mm.default and is_dense(args[0]) and is_dense(args[1]) and args[0].dtype == args[1].dtype:
            result = args[0].new_empty(len(args[0]), args[1].shape[1])
        else:
            result = op(*args, **kwargs)  # for its dtypes and strides
        try:
            with self._wide_arithmetic():
                wide = observed(wide_args, wide_kwargs)
        except RuntimeError:  # it has no kernel at this width
            return op(*args, **kwargs) if op is aten.mm.default else result
        if isinstance(wide, int | float):
            return wide
        for ours, theirs in zip(written, written_tensors(op, wide_args, wide_kwargs), strict=True):
            ours.copy_(theirs.reshape(ours.shape))
        for ours, theirs in zip(tree_leaves(result), tree_leaves(wide), strict=True):
            is_new = isinstance(ours, Tensor) and not any(ours is each for each in written)
            if is_new and is_dense(ours) and ours.shape == theirs.shape:
                self._keep(ours.copy_(theirs), theirs)
        return result

    @contextmanager
    def _wide_arithmetic(self) -> Iterator[None]:
        with ExitStack() as stack:
            for context in (default_dtype(self._region.dtype), Pin(flags_for(FP32)), forced(IN_FP32)):
                stack.enter_context(context)
            yield

    def _keep(self, tensor: Tensor, wide: Tensor) -> None:
        dtype = widened(tensor.dtype, self._region.dtype)
        if dtype != tensor.dtype and is_dense(tensor):
            flat = tensor.new_zeros(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=dtype)
            self._shadows[tensor.untyped_storage()] = tensor.dtype, flat
            self.wide(tensor).copy_(wide.detach())

    def _note_literal(self, tensor: Tensor, site: Site) -> None:
        for rounded, exact in self._region.literals if site.source_line in self._region.lines else ():
            if rounded.dtype == tensor.dtype and rounded.equal(tensor):
                self._keep(tensor, exact)


def _fills(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _changes_layout(op: OpOverload) -> bool:
    return torch.Tag.inplace_view in op.tags
