"""Define the two FP64 runs. The leader runs first, and the follower takes from it what only rounding changed."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fplint.compare.distance import has_floats
from fplint.compare.implementations.constants import LARGEST_CONSTANT, Constants
from fplint.compare.implementations.eager import EagerRun
from fplint.compare.implementations.graph import (
    FLOAT_INPUT,
    INEXACT,
    QUANTISED,
    StorageState,
    Value,
    is_activation,
    is_constant,
    view_key,
)
from fplint.compare.implementations.inexact import ExactValues, RoundingCheck
from fplint.compare.implementations.runs import modes_off
from fplint.compare.implementations.sides import layer_name
from fplint.compare.implementations.trace import Fp64Run
from fplint.compare.implementations.weights import StoredValues, is_integral
from fplint.domain.formats import Format
from fplint.ops.containers import tensors_in
from fplint.ops.decompositions import Decomposition
from fplint.ops.private import OpOverload, written_arguments
from fplint.ops.table import MATMULS, Args, is_dense

_EXACT, _NEAR = 1e-9, 0.25  # between these relative distances, two FP64 values are the same one with a small bug


def _constants_in(op: OpOverload, operands: list[tuple[Tensor, StorageState]]) -> list[tuple[Tensor, StorageState]]:
    """Return the constants that this op is to combine with an activation."""
    if len(operands) < 2 or not any(is_activation(storage.origin) for _, storage in operands):
        return []
    read = operands[1:] if written_arguments(op) else operands
    return [
        (x, storage)
        for x, storage in read
        if is_constant(storage.origin) and has_floats(x) and 0 < x.numel() <= LARGEST_CONSTANT
    ]


def _matmul_then_bias(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = left @ right if alpha == 1 else left @ right * alpha
    return product if beta == 0 else product.add(bias, alpha=beta)


class Leader(Fp64Run):
    """Collects its constants for the follower and, with `keeps_values`, its activations too."""

    def __init__(
        self, eager: EagerRun, stored_values: StoredValues, unpromoted: Collection[str], *, keeps_values: bool
    ) -> None:
        super().__init__(eager, stored_values, unpromoted)
        self.constants = Constants()
        self.exact = ExactValues() if keeps_values else None

    def decomposition(self, op: OpOverload, args: Args) -> Decomposition | None:
        # Without this, a product that lacks only a small bias would pass for the sum.
        is_split = self.exact and op is torch.ops.aten.addmm.default
        return _matmul_then_bias if is_split else super().decomposition(op, args)

    def substitute(self, op: OpOverload, operands: list[tuple[Tensor, StorageState]]) -> dict[int, Tensor]:
        for tensor, storage in _constants_in(op, operands):
            if view_key(tensor) not in storage.substitutes:
                storage.substitutes[view_key(tensor)] = torch.empty(0)  # marks it as seen
                if not is_integral(tensor):
                    self.constants.add(tensor, storage.uncertainty)
        return {}

    def on_value(self, tensor: Tensor, value: Value) -> None:
        if self.exact and tensor.dtype == torch.float64 and is_activation(value.origin) and tensor.numel():
            is_repeat = value.moves and tensor.is_contiguous() and self._is_as_large_as_parent(value)
            if not is_repeat or value.op == "clone":
                self.exact.add(tensor.detach(), layer_name(value.site.layer), self.storage_of(tensor).writer)

    def on_layer_end(self, layer: str, outputs: Any) -> None:
        if self.exact:
            with modes_off():
                storages = (self.graph.storage(x) for x in tensors_in(outputs) if is_dense(x))
                self.exact.outputs.update(storage.writer for storage in storages if storage)

    def _is_as_large_as_parent(self, value: Value) -> bool:
        return any(self.graph.values[parent].shape.numel() == value.shape.numel() for parent in value.parents)


class Follower(Fp64Run):
    """Uses the leader's constants, and goes on from the leader's value after code that could not run in FP64."""

    def __init__(
        self, eager: EagerRun, stored_values: StoredValues, unpromoted: Collection[str], leader: Leader, fmt: Format
    ) -> None:
        super().__init__(eager, stored_values, unpromoted)
        self.objection: str | None = None  # why rounding does not explain an unpromoted part, or its input
        self.shares_constants = False  # some constant is the leader's
        self._leader, self._format = leader, fmt
        self.has_own_constants = self._has_same_constants = False

    @property
    def constants_differ(self) -> bool:
        return self._leader.constants.were_contradicted

    @property
    def has_leaders_constants(self) -> bool:
        return self._has_same_constants and not (self.has_own_constants or self._leader.constants.were_guessed)

    def check(self, origin: int) -> RoundingCheck:
        return RoundingCheck(self._format, bool(origin & QUANTISED))

    def substitute(self, op: OpOverload, operands: list[tuple[Tensor, StorageState]]) -> dict[int, Tensor]:
        found = {}
        for tensor, storage in _constants_in(op, operands):
            if (key := view_key(tensor)) not in storage.substitutes:
                storage.substitutes[key] = self._leaders_constant(tensor, storage)
            if storage.substitutes[key].numel():
                found[id(tensor)] = storage.substitutes[key]
        if not self._leader.exact:
            return found
        if any(storage.origin & QUANTISED and not is_activation(storage.origin) for _, storage in operands):
            self.on_kernel_input([tensor for tensor, _ in operands])
        if written_arguments(op):
            return found
        for tensor, _ in operands:
            # The other side may have the parts of a fused layer's result, and not the whole.
            is_part = tensor.nbytes < tensor.untyped_storage().nbytes()
            if (is_part or op in MATMULS) and (exact := self._exact(tensor)) is not None:
                found[id(tensor)] = self._standing_for(tensor, torch.empty_like(tensor).copy_(exact))
        return found

    def _leaders_constant(self, tensor: Tensor, storage: StorageState) -> Tensor:
        """Return the leader's form of the constant, or an empty tensor if this side is to keep its own."""
        if is_integral(tensor):
            return torch.empty(0)
        nearest = self._leader.constants.nearest(tensor, storage.uncertainty)
        self._has_same_constants |= nearest is not None
        self.has_own_constants |= nearest is None
        if nearest is None or nearest.equal(tensor):
            return torch.empty(0)
        self.shares_constants = True
        return self._standing_for(tensor, nearest)

    def _standing_for(self, tensor: Tensor, other: Tensor) -> Tensor:
        """Record `other` as the value that replaces `tensor`, and return it."""
        storage = self.storage_of(tensor)
        parents = self.graph.sources(tensor, storage)
        source = self.graph.values[parents[0]]
        origin = storage.origin & ~INEXACT | (FLOAT_INPUT if storage.origin & INEXACT else 0)
        self.record(other, Value(source.op, source.site, source.lines, parents, origin=origin))
        return other

    def on_layer_end(self, layer: str, outputs: Any) -> None:
        if not self._leader.exact:
            return
        with modes_off():
            for tensor in filter(is_dense, tensors_in(outputs)):
                if (exact := self._exact(tensor, layer)) is not None and not _overlaps_itself(tensor):
                    self._standing_for(tensor, tensor.data.copy_(exact))

    def _exact(self, tensor: Tensor, layer: str | None = None) -> Tensor | None:
        """Return the leader's value for an inexact one, if the two differ by rounding."""
        origin = self.storage_of(tensor).origin
        if not (self._leader.exact and origin & INEXACT and is_activation(origin)) or self.objection:
            return None
        found = self._leader.exact.nearest(tensor.detach()) if tensor.dtype == torch.float64 else None
        if found is None or found.distance > 0.5:
            return None
        objection = self.check(origin).objection(tensor.detach(), found.values)
        if objection and layer and (found.layer == layer or (found.is_output and not self._has_own_rounding())):
            self.objection = f"{self.side.label}'s layer {layer} ran in its own dtypes, and {objection}"
        return None if objection else found.values.to(tensor.device)

    def on_kernel_input(self, operands: list[Tensor]) -> None:
        """Object to an operand that is already a little off, since the kernel's own error would cover that up."""
        if not self._leader.exact or self._leader.inexact or self.objection or self._has_own_rounding():
            return
        for tensor in operands:
            origin = self.storage_of(tensor).origin
            if is_activation(origin) and not origin & INEXACT and tensor.dtype == torch.float64:
                found = self._leader.exact.nearest(tensor.detach())
                if found and _EXACT < found.distance < _NEAR and not self._leader.graph.fingerprints.include(tensor):
                    self.objection = f"in FP64, values that both compute differ by {found.distance:.1e}"

    def _has_own_rounding(self) -> bool:
        """Whether a constant or a weight that the leader lacks, such as a folded one, left rounding in the values."""
        weights = (not is_constant(self.graph.values[index].origin) for index in self.unshared)
        return (
            self.has_own_constants
            or self._leader.constants.were_guessed
            or (not self.eager.is_quantised and any(weights))
        )


def _overlaps_itself(tensor: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
