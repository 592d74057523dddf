"""The two FP64 runs. The leader runs first, and the follower takes from it what rounding alone made different."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fplint.compare.implementations.constants import LARGEST, Constants
from fplint.compare.implementations.eager import EagerRun
from fplint.compare.implementations.graph import (
    FLOAT_INPUT,
    INEXACT,
    QUANTISED,
    Memory,
    Value,
    is_activation,
    is_constant,
    view_key,
)
from fplint.compare.implementations.inexact import ExactValues, RoundingCheck
from fplint.compare.implementations.runs import unseen
from fplint.compare.implementations.sides import layer_name
from fplint.compare.implementations.trace import Trace
from fplint.compare.implementations.weights import StoredValues, is_whole
from fplint.domain.formats import Format
from fplint.ops.containers import tensors_in
from fplint.ops.decompositions import Decomposition
from fplint.ops.private import OpOverload, written_arguments
from fplint.ops.table import MATMULS, Args, is_dense

_EXACT, _NEAR = 1e-9, 0.25


def _constants_in(op: OpOverload, operands: list[tuple[Tensor, Memory]]) -> list[tuple[Tensor, Memory]]:
    """Return the constants that this op is to combine with an activation."""
    if len(operands) < 2 or not any(is_activation(memory.origin) for _, memory in operands):
        return []
    return [
        (x, memory)
        for x, memory in operands[bool(written_arguments(op)) :]
        if is_constant(memory.origin) and (x.is_floating_point() or x.is_complex()) and 0 < x.numel() <= LARGEST
    ]


def _matmul_then_bias(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = left @ right if alpha == 1 else left @ right * alpha
    return product if beta == 0 else product.add(bias, alpha=beta)


class Leader(Trace):
    def __init__(self, eager: EagerRun, holdings: StoredValues, real: Collection[str], *, keeps_values: bool) -> None:
        super().__init__(eager, holdings, real)
        self.constants = Constants()
        self.exact = ExactValues() if keeps_values else None

    def decomposition(self, op: OpOverload, args: Args) -> Decomposition | None:
        # Without this, a product that lacks only a small bias would pass for the sum.
        is_split = self.exact and op is torch.ops.aten.addmm.default
        return _matmul_then_bias if is_split else super().decomposition(op, args)

    def substitute(self, op: OpOverload, operands: list[tuple[Tensor, Memory]]) -> dict[int, Tensor]:
        for tensor, memory in _constants_in(op, operands):
            if view_key(tensor) not in memory.substitutes:
                memory.substitutes[view_key(tensor)] = torch.empty(0)  # marks it as seen
                if not is_whole(tensor):
                    self.constants.add(tensor, memory.uncertainty)
        return {}

    def recorded(self, tensor: Tensor, value: Value) -> None:
        if self.exact and tensor.dtype == torch.float64 and is_activation(value.origin) and tensor.numel():
            is_repeat = value.moves and tensor.is_contiguous() and self._is_as_large_as_parent(value)
            if not is_repeat or value.op == "clone":
                self.exact.add(tensor.detach(), layer_name(value.site.layer), self.memory_of(tensor).writer)

    def leaving(self, layer: str, outputs: Any) -> None:
        if self.exact:
            with unseen():
                memories = (self.graph.memory(x) for x in tensors_in(outputs) if is_dense(x))
                self.exact.outputs.update(memory.writer for memory in memories if memory)

    def _is_as_large_as_parent(self, value: Value) -> bool:
        return any(self.graph.values[parent].shape.numel() == value.shape.numel() for parent in value.parents)


class Follower(Trace):
    def __init__(
        self, eager: EagerRun, holdings: StoredValues, real: Collection[str], leader: Leader, fmt: Format
    ) -> None:
        super().__init__(eager, holdings, real)
        self.objection: str | None = None  # to a part that really ran, or to what it was given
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

    def substitute(self, op: OpOverload, operands: list[tuple[Tensor, Memory]]) -> dict[int, Tensor]:
        found = {}
        for tensor, memory in _constants_in(op, operands):
            if (key := view_key(tensor)) not in memory.substitutes:
                memory.substitutes[key] = self._leaders_constant(tensor, memory)
            if memory.substitutes[key].numel():
                found[id(tensor)] = memory.substitutes[key]
        if self._leader.exact and any(
            memory.origin & QUANTISED and not is_activation(memory.origin) for _, memory in operands
        ):
            self.entering_kernel([tensor for tensor, _ in operands])
        for tensor, _ in operands if self._leader.exact and not written_arguments(op) else ():
            # The other side may have the parts of a fused layer's result, and not the whole.
            is_part = tensor.nbytes < tensor.untyped_storage().nbytes()
            if (is_part or op in MATMULS) and (exact := self._exact(tensor)) is not None:
                found[id(tensor)] = self._standing_for(tensor, torch.empty_like(tensor).copy_(exact))
        return found

    def _leaders_constant(self, tensor: Tensor, memory: Memory) -> Tensor:
        if is_whole(tensor):
            return torch.empty(0)
        nearest = self._leader.constants.nearest(tensor, memory.uncertainty)
        self._has_same_constants |= nearest is not None
        self.has_own_constants |= nearest is None
        if nearest is None or nearest.equal(tensor):
            return torch.empty(0)
        self.shares_constants = True
        return self._standing_for(tensor, nearest)

    def _standing_for(self, tensor: Tensor, other: Tensor) -> Tensor:
        memory = self.memory_of(tensor)
        parents = self.graph.sources(tensor, memory)
        source = self.graph.values[parents[0]]
        origin = memory.origin & ~INEXACT | (FLOAT_INPUT if memory.origin & INEXACT else 0)
        self.record(other, Value(source.op, source.site, source.lines, parents, origin=origin))
        return other

    def leaving(self, layer: str, outputs: Any) -> None:
        if not self._leader.exact:
            return
        with unseen():
            for tensor in filter(is_dense, tensors_in(outputs)):
                if (exact := self._exact(tensor, layer)) is not None and not _overlaps_itself(tensor):
                    self._standing_for(tensor, tensor.data.copy_(exact))

    def _exact(self, tensor: Tensor, layer: str | None = None) -> Tensor | None:
        """Return the leader's value for an inexact one, if the two differ by rounding."""
        origin = self.memory_of(tensor).origin
        if not (self._leader.exact and origin & INEXACT and is_activation(origin)) or self.objection:
            return None
        found = self._leader.exact.nearest(tensor.detach()) if tensor.dtype == torch.float64 else None
        if found is None or found.distance > 0.5:
            return None
        objection = self.check(origin).objection(tensor.detach(), found.values)
        if objection and layer and (found.layer == layer or (found.is_output and not self._has_own_rounding())):
            self.objection = f"{self.side.label}'s layer {layer} ran in its own dtypes, and {objection}"
        return None if objection else found.values.to(tensor.device)

    def entering_kernel(self, operands: list[Tensor]) -> None:
        """Object to an operand that is already a little off, since the kernel's own error would cover that up."""
        if not self._leader.exact or self._leader.inexact or self.objection or self._has_own_rounding():
            return
        for tensor in operands:
            origin = self.memory_of(tensor).origin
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
