"""Define the runs that `assert_accurate` takes its tolerance from: op by op, and in FP64 with simulated rounding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fplint.compare.distance import has_floats
from fplint.domain.formats import FP32, Format
from fplint.numerics.rounding import format_of
from fplint.ops.decompositions import SPLIT_DRAWS, Decomposition
from fplint.ops.events import OpEvent, OpId, OpStream
from fplint.ops.private import OpOverload, tree_leaves
from fplint.ops.promotion import Promotion, is_plain_draw
from fplint.ops.sites import Locator
from fplint.ops.table import Args, matmul_of

_CONSTANTS = {"arange", "linspace", "logspace", "_to_copy", "mul", "div", "pow"}  # when made without a float tensor


class ObservedRun(OpStream):
    """Runs the function in its own dtypes, and notes what the tolerance depends on."""

    def __init__(self) -> None:
        super().__init__([self._note], Locator(), views=True)
        self.draws: list[Tensor] = []
        self.generators: list[tuple[torch.Generator, Tensor]] = []  # the function's own, each with its earlier state
        self.ops = 0
        self.longest_sum = 1
        self._first_uses: dict[Format, str] = {}

    def decompose(self, op: OpOverload, args: Args) -> Decomposition | None:
        return SPLIT_DRAWS.get(op)

    def execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        self.generators += [(x, x.get_state()) for x in (*args, *kwargs.values()) if isinstance(x, torch.Generator)]
        return super().execute(op, op_id, args, kwargs)

    def _note(self, event: OpEvent) -> None:
        self.ops += 1
        if is_plain_draw(event.op):
            self.draws.append(event.result.clone())
        for output in _floats_in(event.result)[:1]:
            self.longest_sum = max(self.longest_sum, _terms(event, output))
            fmt = format_of(output.dtype.to_real())
            self._first_uses.setdefault(fmt, f" at {event.site}" if event.site.file else "")

    def narrowing(self, fmt: Format) -> tuple[Format, str] | None:
        """Return the first format in use with less precision or range than `fmt`, and where it appeared."""
        uses = self._first_uses.items()
        return next(((used, at) for used, at in uses if used.roundoff > fmt.roundoff or used.max < fmt.max / 2), None)


@dataclass(frozen=True)
class Noise:
    """Holds the relative size of the noise for each kind of value."""

    inputs: float  # arguments, parameters and buffers
    constants: float  # what the function makes from nothing, such as positions
    ops: float  # every other result


class PerturbedRun(Promotion):
    """Runs in FP64, scaling each floating value by 1 ± the noise for its kind."""

    def __init__(self, draws: list[Tensor], written_for: torch.dtype, seed: int, noise: Noise) -> None:
        super().__init__(draws=draws, written_for=written_for)
        self._generator = torch.Generator().manual_seed(seed)
        self._noise = noise

    def copy_of(self, tensor: Tensor) -> Tensor:
        copy = super().copy_of(tensor)
        self._perturb(copy, self._noise.inputs)
        return copy

    def execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        result = super().execute(op, op_id, args, kwargs)
        if op_id.name == "_log_softmax":
            # The kernel takes the log of a sum near 1, so its error is absolute. No formula of the user's avoids that.
            result.add_(self._signs(result.new_empty(())), alpha=min(self._noise.inputs, 2 * FP32.epsilon))
        noise = self._noise.constants if op_id.name in _CONSTANTS and not _floats_in(args) else self._noise.ops
        if noise and not op.is_view and not is_plain_draw(op):
            self._perturb(result, noise)
        return result

    def _perturb(self, tensors: Any, noise: float) -> None:
        for x in _floats_in(tensors):
            factors = 1 + noise * self._signs(x)
            # Rounding never carries a value past 1, and a probability must not go there.
            x.mul_(torch.where(x.abs() <= 1, factors.minimum(1 / x.abs()), factors))

    def _signs(self, like: Tensor) -> Tensor:
        return torch.randint(2, like.shape, generator=self._generator, device="cpu").to(like.device).double() * 2 - 1


def _floats_in(tree: Any) -> list[Tensor]:
    tensors = (x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.layout == torch.strided)
    return [x for x in tensors if has_floats(x)]


def _terms(event: OpEvent, output: Tensor) -> int:
    """Count the numbers that the op may add one after another."""
    name, args = event.name, event.args
    if matmul := matmul_of(event.op, args):
        return matmul.terms(args)
    largest = max((x.numel() for x in _floats_in(args)), default=1)
    if name == "cumsum":
        return int(output.shape[args[1]]) if output.ndim else 1
    if "softmax" in name:
        return output.size(-1) if output.ndim else 1
    gathered = largest // max(output.numel(), 1)
    # torch's sums are trees, and a view or a lookup adds nothing.
    adds_serially = any(word in name for word in ("norm", "backward", "add", "prod"))
    return gathered if adds_serially else min(gathered, 64)
