"""Tracing a NaN or an infinity back to the op that made it, and saying why it did."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fplint.numerics.rounding import format_of
from fplint.ops.private import tree_leaves
from fplint.ops.sites import Site
from fplint.ops.table import MASK_VALUE, MATMULS, is_elementwise
from fplint.profiler.capture.graph import ancestors, info
from fplint.profiler.hazards.seen import number

_SPOKEN = {
    "to_copy": "the cast",
    "copy": "the copy",
    "constant": "the value",
    "scaled_dot_product": "attention",
    "rsub": "`sub`",
}


@dataclass(frozen=True)
class Fault:
    node: fx.Node
    why: str  # a clause
    overflows: bool
    may_be_mask: bool  # it gives only -inf, which a softmax turns into 0


def not_finite(value: Any) -> Tensor | None:
    """Mark the elements that are NaN or infinite, if there are any."""
    if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()) or value.is_nested:
        return None
    value = value.to_dense() if value.itemsize > 1 else value.float()
    if value.sum(dtype=torch.promote_types(value.dtype, torch.float32)).isfinite():
        return None
    marks = ~value.isfinite()
    return marks if marks.any() else None


class Faults:
    """Collects the values of one run that are not finite, and should be."""

    def __init__(self) -> None:
        self._broken: set[fx.Node] = set()
        self._made: dict[fx.Node, Fault] = {}

    def is_broken(self, node: fx.Node) -> bool:
        return node in self._broken

    def made_by(self, node: fx.Node) -> Fault | None:
        return self._made.get(node)

    def note(
        self,
        node: fx.Node,
        marks: Tensor | None,
        result: Any,
        wide: Any,
        args: Sequence[Any],
        exact: Sequence[Any] = (),
    ) -> Fault | None:
        """Note an op whose result is wrong at the marks, and return its fault if it is the first to go wrong.

        `wide` is the same op's result in a wider dtype, and `exact` is what its arguments would be without rounding.
        """
        is_inherited = not self._broken.isdisjoint(node.all_input_nodes)
        if marks is not None or (is_inherited and info(node).shape is None):
            self._broken.add(node)
        if marks is None or "empty" in info(node).name:
            return None
        found, wide = (each.to_dense().to(torch.complex128)[marks] for each in (result, wide))
        overflows = bool(wide.isfinite().any())
        # An operand that is -inf on purpose may meet the real fault.
        if is_inherited and not overflows and (info(node).moves or not self._has_only_masks(node) or _is_low(found)):
            return None
        why = _overflow(node, result.dtype, wide) if overflows else _pole(node, found, marks, args, exact, is_inherited)
        is_written = node.op == "placeholder" or -math.inf in tree_leaves((node.args, node.kwargs))
        may_be_mask = _is_low(found) and (bool((wide.real <= MASK_VALUE).all()) if overflows else is_written)
        self._made[node] = Fault(node, why, overflows, may_be_mask)
        return self._made[node]

    def _has_only_masks(self, node: fx.Node) -> bool:
        """Whether all that is wrong with its operands is -inf that was written as such."""
        takes_masks = "softmax" in info(node).name or "attention" in info(node).name
        return all(
            each.may_be_mask and not each.overflows and (takes_masks or each.node.op != "placeholder")
            for each in self._behind(node.all_input_nodes)
        )

    @property
    def overflows(self) -> list[fx.Node]:
        return [node for node, fault in self._made.items() if fault.overflows and not fault.may_be_mask]

    def _behind(self, nodes: Iterable[fx.Node]) -> list[Fault]:
        reached = set(ancestors(filter(self.is_broken, nodes), self.is_broken))
        return [fault for node, fault in self._made.items() if node in reached]

    def first(self, outputs: Iterable[fx.Node] | None = None) -> Fault | None:
        """Return the first fault that reaches these outputs, or the first of all."""
        faults = self._made.values() if outputs is None else self._behind(outputs)
        return min(faults, key=lambda fault: fault.may_be_mask, default=None)


def _is_low(values: Tensor) -> bool:
    return bool(values.real.isneginf().all())


def op_name(node: fx.Node) -> str:
    """Name the op as a reader of the source would."""
    if info(node).name == "getitem":
        node = node.all_input_nodes[0]
    name = info(node).name.removeprefix("_").removeprefix("native_").removeprefix("linalg_")
    name = name.removesuffix("_flash_attention_for_cpu").removesuffix("_ex").removesuffix("_forward")
    if node.target in MATMULS:
        return "the convolution" if "conv" in name else "the matmul"
    return "the FFT" if name.startswith("fft_") else _SPOKEN.get(name, f"`{name}`")


def which_pass(site: Site) -> str:
    """Return a clause for an op of the backward pass, which the user never wrote, or else nothing."""
    return f", in the backward pass{f' of `{site.forward_op}`' if site.forward_op else ''}" if site.backward else ""


def _overflow(node: fx.Node, dtype: torch.dtype, wide: Tensor) -> str:
    fmt, size = format_of(dtype.to_real()), float(wide[wide.isfinite()].abs().max())
    if size < fmt.max:
        return f"{op_name(node)} is not finite in {fmt.name}, since a value inside it is out of range"
    return f"{op_name(node)} overflows {fmt.name}: it reaches {number(size)}, and the largest is {number(fmt.max)}"


def _pole(
    node: fx.Node, found: Tensor, marks: Tensor, args: Sequence[Any], exact: Sequence[Any], is_masked: bool
) -> str:
    gives = f"{op_name(node)} gives {'NaN' if found[0].isnan() else 'infinity'}"
    if node.op == "placeholder":
        return f"an input, weight or buffer holds {gives.rpartition(' ')[2]}"
    if not is_elementwise(node.target):
        return f"{gives} from -inf, as where a whole row is masked" if is_masked else f"{gives} from finite operands"
    place = tuple(marks.nonzero()[0].tolist())

    def spelt(values: Sequence[Any], digits: int = 9) -> str:
        tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
        numbers = [each.to_dense().expand(marks.shape)[place].item() for each in tensors]
        numbers += [each for each in values if type(each) in (int, float)]
        return " and ".join(f"{each:.{digits}g}" for each in numbers)

    instead = f", which would be {spelt(exact, 6)} without rounding" if exact and spelt(exact) != spelt(args) else ""
    return f"{gives}: it is given {spelt(args)}{instead}"
