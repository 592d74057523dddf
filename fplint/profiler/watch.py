"""Watching the real model run under a plan, op by op.

The captured graph cannot say which ops a recipe runs in 16 bits: in FP32 a model's `.float()` calls leave no trace.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fplint.domain.formats import Format
from fplint.profiler.graph import Call, name_of, only_moves
from fplint.profiler.hardware import Corrections, Group
from fplint.profiler.sites import Locator, Site
from fplint.runtime.arithmetic import is_cudnn_rnn, product_format
from fplint.runtime.fused import opener
from fplint.runtime.private import OpOverload, TorchDispatchMode, tree_leaves, written_arguments
from fplint.runtime.products import product_of, value_of


@dataclass(frozen=True)
class Event:
    op: OpOverload
    call: Call
    args: Sequence[Any]  # as they were before the op wrote into any
    kwargs: dict[str, Any]
    result: Any
    format: Format | None  # of its matmuls, if it has any
    operands: Sequence[Tensor]  # the dense tensors that it was given

    @cached_property
    def results(self) -> list[Tensor]:
        return _dense(self.result)

    @property
    def moves(self) -> bool:
        return only_moves(self.op)


def _dense(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


class Watch(TorchDispatchMode):
    """Enter it inside the emulation, so that it sees each op first, with the dtypes that autocast gave it."""

    def __init__(
        self, locator: Locator, observers: Sequence[Callable[[Event], None]], corrections: Corrections
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.site = Site("")  # of the latest op, which is the one to blame for an exception
        self._locator = locator
        self._observers = observers
        self._corrections = corrections
        self._seen: Counter[tuple[Site, str]] = Counter()

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        self.site = site = self._locator.site()
        call = Call(site, name_of(op), self._seen[site, name_of(op)])
        self._seen[site, call.name] += 1
        before = args
        if written_arguments(op) and args and isinstance(args[0], Tensor):
            before = (args[0].clone(), *args[1:])
        product = product_of(op, args)
        fmt = product_format(op, args) if product or opener(op, args) or is_cudnn_rnn(op) else None
        result = op(*args, **kwargs)
        if product and fmt and (correction := self._corrections.get((Group(site, product.terms(args)), fmt))):
            value_of(result).add_(correction.excess(value_of(result)))
        event = Event(op, call, before, kwargs, result, fmt, _dense((args, kwargs)))
        for observer in self._observers:
            observer(event)
        return result
