"""Estimate a call's cost without paying it: ops run while that is cheap, and then only work out shapes."""

import math
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from fplint.ops import private
from fplint.ops.containers import map_tensors, tensors_in
from fplint.ops.decompositions import Decomposition, decomposition_of, unfused
from fplint.ops.events import OpId, OpStream
from fplint.ops.kernels import quickly
from fplint.ops.state import seeded
from fplint.ops.table import is_dense, matmul_of, patch_elements, written_tensors
from fplint.profiler.isolation import isolated
from fplint.profiler.subject import Batch

Forward = Callable[[nn.Module, Batch], Any]


@dataclass(frozen=True)
class Cost:
    """Counts the work of one forward pass. Bytes are those of FP64."""

    flops: float = 0  # of its matmuls and convolutions
    bytes: float = 0  # of its inputs and all its floating results
    products: float = 0  # the bytes of those results that are a matmul's
    gathered: float = 0  # the bytes of the patches that its convolutions copy out
    largest: float = 0  # the bytes of its largest tensor
    ops: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        sums = (self.flops + other.flops, self.bytes + other.bytes, self.products + other.products)
        return Cost(*sums, self.gathered + other.gathered, max(self.largest, other.largest), self.ops + other.ops)

    def __mul__(self, factor: float) -> "Cost":
        """Return the cost of a batch that is this many times as large."""
        sizes = (self.flops, self.bytes, self.products, self.gathered, self.largest)
        return Cost(*(size * factor for size in sizes), ops=self.ops)  # type: ignore[misc]

    def share_of(self, limit: "Cost") -> float:
        return max(self.flops / limit.flops, self.bytes / limit.bytes)


CHEAP = Cost(4e9, 5e8)
_SMALL = 2**22  # elements


@dataclass(frozen=True)
class DryRun:
    cost: Cost
    output: Any  # its tensors may have shapes and no values


class NeedsValues(Exception):
    """The call failed once it ran on shapes alone. It may depend on values, and may also be wrong."""

    @property
    def is_about_shapes(self) -> bool:
        return bool(re.search("same reduction dim|invalid for input of size|broadcast|must match", str(self)))


def dry_run(model: nn.Module, call: Forward, batch: Batch, *, train: bool, real_up_to: Cost = CHEAP) -> DryRun:
    """Return the call's cost and output. The model, the batch and the random generators are left as they were."""
    with isolated(model, train=train) as twin, seeded(), warnings.catch_warnings(action="ignore"), unfused():
        dtypes = {parameter.dtype for parameter in twin.parameters() if parameter.is_floating_point()}
        if dtypes & {torch.bfloat16, torch.float16}:
            twin.float()
        if train:
            twin.train()
        batch = batch.map(lambda tensor: _own_copy(tensor, dtypes))
        stream = _DryRunStream(real_up_to, {parameter.untyped_storage() for parameter in twin.parameters()})
        try:
            with stream:
                output = call(twin, batch)
        except Exception as error:
            if stream.left_values:
                raise NeedsValues(str(error)) from error
            raise
        return DryRun(stream.cost + _holding(batch.tensors()), output)


def _own_copy(tensor: torch.Tensor, weights: set[torch.dtype]) -> torch.Tensor:
    is_double = torch.float64 in (weights or {tensor.dtype})
    dtype = (torch.float64 if is_double else torch.float32) if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)


class _DryRunStream(OpStream):
    def __init__(self, real_up_to: Cost, weights: set[torch.UntypedStorage]) -> None:
        super().__init__()
        self.cost = Cost()
        self.left_values = False
        self._real_up_to = real_up_to
        self._weights = weights
        self._costs: dict[tuple[Any, str], Cost] = {}  # Most models repeat one block.

    @cached_property
    def _shapes_only(self) -> Any:
        return private.shapes_only_mode()

    def decompose(self, op: Any, args: Any) -> Decomposition | None:
        return None if op.namespace == "prim" else decomposition_of(op, args)

    def execute(self, op: Any, op_id: OpId, args: Any, kwargs: Any) -> Any:
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if any(map(private.has_no_values, private.tree_leaves((args, kwargs)))) or self._changes_weight(
            op, args, kwargs
        ):
            result = self._without_values(op, args, kwargs)
        else:
            result = self._with_values_if_cheap(op, args, kwargs)
        self.cost += _cost(op, args, result)
        return result

    def _changes_weight(self, op: Any, args: Any, kwargs: Any) -> bool:
        """Return whether the op writes to a weight. The stand-in weights share their storage with the caller's."""
        written = written_tensors(op, args, kwargs)
        return any(tensor.layout == torch.strided and tensor.untyped_storage() in self._weights for tensor in written)

    def _without_values(self, op: Any, args: Any, kwargs: Any) -> Any:
        # Given real tensors, the mode would run some ops on them, in-place ones too.
        args, kwargs = map_tensors(self._as_fake, (args, kwargs))
        with self._shapes_only:
            return op(*args, **kwargs)

    def _as_fake(self, tensor: torch.Tensor) -> Any:
        return tensor if private.has_no_values(tensor) else self._shapes_only.from_tensor(tensor)

    def _with_values_if_cheap(self, op: Any, args: Any, kwargs: Any) -> Any:
        with suppress(Exception):  # The real op then raises what the user would see, or needs values and has them.
            if not _is_surely_small(op, args) and self._is_too_much(self._foreseen(op, args, kwargs)):
                result = self._without_values(op, args, kwargs)
                self.left_values = True
                return result
        return quickly(op, *args, **kwargs)

    def _foreseen(self, op: Any, args: Any, kwargs: Any) -> Cost:
        key = (op, repr(map_tensors(lambda tensor: tensor.shape, (args, kwargs))))
        if key not in self._costs:
            self._costs[key] = _cost(op, args, self._without_values(op, args, kwargs))
        return self._costs[key]

    def _is_too_much(self, cost: Cost) -> bool:
        """Return whether to skip an op. Masks and positions stay real, since models branch on them and cache them."""
        return cost.share_of(CHEAP) > 0.01 and (self.cost + cost).share_of(self._real_up_to) > 1


def _is_surely_small(op: Any, args: Any) -> bool:
    """Bound the op's size cheaply, which spares most ops of a small model the cost of working out their shapes."""
    leaves = private.tree_leaves(args)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    if torch.Tag.pointwise in op.tags and len({tensor.shape for tensor in tensors if tensor.dim()}) <= 1:
        return max(map(torch.numel, tensors), default=1) <= _SMALL
    numbers = [abs(leaf) for leaf in leaves if isinstance(leaf, int) and leaf]
    return math.prod((*map(torch.numel, tensors), *numbers)) <= _SMALL


def _cost(op: Any, args: Any, result: Any) -> Cost:
    matmul = matmul_of(op, args)
    made = _holding([] if private.written_arguments(op) else tensors_in(result))
    if matmul is None:
        return replace(made, ops=1)
    flops = matmul.flops(args, result)
    gathered = 8 * patch_elements(args, result) if op is torch.ops.aten.convolution.default else 0
    return replace(made, flops=flops, products=made.bytes, gathered=gathered, ops=1)


def _holding(tensors: Iterable[torch.Tensor]) -> Cost:
    sizes = [8 * tensor.numel() for tensor in tensors if tensor.is_floating_point() and is_dense(tensor)]
    return Cost(bytes=sum(sizes), largest=max(sizes, default=0))
