"""Replaying a narrow run beside an exact one, to find each op's own rounding error and where that error goes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fplint.numerics.magnitudes import norm, peak
from fplint.ops.flags import default_dtype
from fplint.ops.private import tree_leaves
from fplint.ops.table import MASK_VALUE, is_dense, is_elementwise
from fplint.profiler.blame.pullbacks import (
    LinearPullback,
    MidpointPullback,
    Pullback,
    SecantPullback,
    Weight,
    along,
    compressed,
    difference,
    evaluate,
    inner,
    is_complex,
    is_linear,
)
from fplint.profiler.capture.graph import Trace, info
from fplint.profiler.capture.recorder import is_matrix
from fplint.profiler.capture.replay import Replay, Values
from fplint.profiler.hazards.faults import Faults, not_finite
from fplint.profiler.hazards.values import SUMS

_MAGNIFIES = 16.0  # an op that multiplies its operands' relative error by this is worth naming


@dataclass(frozen=True)
class Rounding:
    """Describes what one op's own error did to its result."""

    relative: float
    flushed: float  # the share of the elements that it made 0
    distinct: tuple[int, int] | None  # where it merged whole numbers: how many there were, and how many are left


@dataclass(frozen=True)
class Cancelled:
    """Holds the elements of a sum that are far smaller than its terms."""

    places: Tensor
    drift: Tensor
    gains: Tensor  # by how much the terms are larger


@dataclass(frozen=True)
class Shares:
    """Holds shares of the weighted error, by op."""

    own: Mapping[fx.Node, float]  # what its own rounding causes
    through: Mapping[fx.Node, float]  # all that passes through it, if it flips a choice or magnifies
    cancelled: Mapping[fx.Node, tuple[float, float]]  # what passes through a sum's cancelling elements, and their gain


class Sweep:
    """Replays the trace as soon as it is made, and takes the recorded results out of it to free their memory.

    `originals` has the unrounded values of the constants that the run rounded. The exact and the narrow value are
    kept only for the nodes in `wanted`.
    """

    def __init__(
        self, trace: Trace, originals: Mapping[fx.Node, Tensor], wanted: Collection[fx.Node], dtype: torch.dtype
    ) -> None:
        self.trace, self.dtype, self.faults = trace, dtype, Faults()
        self.exact: Values = {}
        self.narrow: Values = {}  # the same object as the exact one, where no error has reached it
        self.roundings: dict[fx.Node, Rounding] = {}
        self.flips: dict[fx.Node, tuple[int, int]] = {}  # how many elements of an integer or a mask differ, of how many
        self.gains: dict[fx.Node, float] = {}  # by how much an op magnifies its operands' relative error
        self.cancelled: dict[fx.Node, Cancelled] = {}
        self.out_of_range: set[fx.Node] = set()  # their dtypes could not hold their exact values either
        self.drifts: dict[fx.Node, Tensor] = {}  # of the nodes that flip or magnify
        self.at_poles: dict[fx.Node, dict[fx.Node, Tensor]] = {}  # the drift of the elements that make an op fail
        self._replay = Replay(trace, list(wanted), dtype)
        self._errors: dict[fx.Node, Tensor] = {}
        self._pullbacks: dict[fx.Node, Pullback] = {}
        self._relative: dict[fx.Node, float] = {}
        results = dict(trace.results)
        trace.results.clear()
        with torch.no_grad(), default_dtype(dtype):
            for node, value in trace.constants.items():
                self._add_constant(node, value, originals.get(node, value))
            for node in trace.steps:
                self._step(node, results.pop(node, None))
                self._replay.free(self.exact, node)
                self._replay.free(self.narrow, node)

    def drift(self, node: fx.Node) -> Tensor:
        return difference(self.narrow[node], self.exact[node], self.dtype)

    def shares(self, weights: Mapping[fx.Node, Tensor]) -> Shares:
        """Split the sum of these weights times their nodes' drifts among the ops whose rounding caused it."""
        pending: dict[fx.Node, Weight] = {node: self._replay.widen(each) for node, each in weights.items()}
        own, through, cancelled = {}, {}, {}
        with torch.no_grad(), default_dtype(self.dtype):
            for node in reversed(self.trace.graph.nodes):
                if (weight := pending.pop(node, None)) is None:
                    continue
                if isinstance(weight, Tensor) and node in self._errors:
                    own[node] = inner(weight, self._errors[node])
                if isinstance(weight, Tensor) and node in self.drifts:
                    through[node] = inner(weight, self.drifts[node])
                if isinstance(weight, Tensor) and (part := self.cancelled.get(node)):
                    each = weight.reshape(-1)[part.places] * part.drift
                    cancelled[node] = float(each.sum()), float(part.gains[each.abs() >= each.abs().mean() / 2].median())
                if node in self._pullbacks:
                    for source, passed in self._pullbacks[node](weight).items():
                        pending[source] = _added(pending[source], passed) if source in pending else passed
        return Shares(own, through, cancelled)

    def weights_along(self, drifts: Mapping[fx.Node, Tensor], total: float = 1.0) -> dict[fx.Node, Tensor]:
        """Return weights under which these drifts count alike, and add up to the total."""
        return {node: along(drift, self.dtype) * (total / len(drifts)) for node, drift in drifts.items()}

    def _add_constant(self, node: fx.Node, value: Tensor, original: Tensor) -> None:
        self.exact[node] = self.narrow[node] = original
        is_large = node in self.trace.weights and is_matrix(node)
        if not is_dense(value) or (is_large and not_finite(value) is None):
            return
        if original is not value:
            self._keep(node, value, original)
        self._note_faults(node, original)

    def _step(self, node: fx.Node, result: Tensor | None) -> None:
        exact = wide = self.exact[node] = self.narrow[node] = evaluate(self._replay, node, self.exact)
        drifting = [source for source in node.all_input_nodes if self.narrow[source] is not self.exact[source]]
        takes_values = not info(node).name.endswith("_like") and not info(node).name.startswith("new_")
        # The error of a sparse tensor goes to the op that makes a dense one of it.
        if drifting and takes_values and all(is_dense(each) for each in tree_leaves(exact) if isinstance(each, Tensor)):
            wide = self.narrow[node] = self._carry(node, drifting)
        if result is not None and result.shape == wide.shape:
            self._keep(node, result, wide)
        if info(node).shape is not None and self.narrow[node] is not exact:
            self._measure(node, drifting)
        elif drifting and self.narrow[node] is not exact:
            self._relative[node] = max(self._relative.get(source, 0.0) for source in drifting)
        self._note_faults(node, wide)

    def _carry(self, node: fx.Node, drifting: list[fx.Node]) -> Any:
        """Return the op's wide result on the narrow run's operands, and note how to pass blame back through it."""
        exact = self.exact[node]
        if info(node).name == "_to_copy" and info(node).floating and exact.is_complex() == is_complex(drifting[0]):
            self._pullbacks[node] = SecantPullback({drifting[0]: None})
            source = self.narrow[drifting[0]]
            return source.to(exact.device) if info(drifting[0]).floating else source.to(exact)
        if is_linear(node):
            self._pullbacks[node] = LinearPullback(self._replay, node, drifting)
            return evaluate(self._replay, node, self.narrow)
        drifts = {source: self.drift(source) for source in drifting}
        is_real = not any(map(is_complex, (node, *drifting)))
        if is_elementwise(node.target) and info(node).shape is not None and is_real:
            operands, slopes, wide = {source: self.exact[source] for source in node.all_input_nodes}, {}, exact
            for source, drift in drifts.items():
                operands[source] = self.narrow[source]
                before, wide = wide, evaluate(self._replay, node, operands)
                slopes[source] = difference(wide, before, self.dtype).div_(drift).nan_to_num_(0, 0, 0)
            self._pullbacks[node] = SecantPullback(slopes)
            return wide
        operands = {source: self.narrow[source] for source in node.all_input_nodes}
        wide = evaluate(self._replay, node, operands)
        carried = {at: compressed(difference(*pair, self.dtype)) for at, pair in _pairs(wide, exact)}
        drifts = {source: compressed(drift) for source, drift in drifts.items()}
        self._pullbacks[node] = MidpointPullback(self._replay, node, operands, drifts, carried)
        return wide

    def _keep(self, node: fx.Node, result: Tensor, wide: Tensor) -> None:
        """Go on from the result that the narrow run had, and note its own error."""
        error = difference(result, wide, self.dtype)
        size = norm(error)
        if size or self.narrow[node] is not self.exact[node] or not_finite(result) is not None:
            self.narrow[node] = result
        if size:
            self._errors[node] = compressed(error)
            may_flush = result.is_floating_point() and (result.itemsize == 1 or not result.all())
            flushed = float((error == -wide).logical_and_(wide != 0).float().mean()) if may_flush else 0.0
            self.roundings[node] = Rounding(
                size / (_size(wide, self.dtype) or size), flushed, _merged(node, result, wide)
            )

    def _measure(self, node: fx.Node, drifting: list[fx.Node]) -> None:
        """Note whether the op flips a choice, magnifies its operands' error, or is out of its dtype's range."""
        exact, dtype = self.exact[node], info(node).dtype
        before = max((self._relative.get(source, 0.0) for source in drifting), default=0.0)
        if info(node).moves and node not in self._errors and info(node).name not in ("getitem", "_to_copy"):
            self._relative[node] = before
            return
        drift = self.drift(node)
        if not info(node).floating:
            if flipped := int(drift.count_nonzero()):
                self.flips[node], self.drifts[node] = (flipped, drift.numel()), compressed(drift)
            else:
                self.narrow[node] = exact
            return
        size, own = _size(exact, self.dtype), self.roundings[node].relative if node in self.roundings else 0.0
        self._relative[node] = relative = norm(drift) / size if size else 0.0
        are_floats = all(info(source).floating or info(source).shape is None for source in drifting)
        if before and are_floats and relative > _MAGNIFIES * max(before, own):
            self.gains[node], self.drifts[node] = relative / before, compressed(drift)
        if info(node).name in SUMS and drifting and not exact.is_complex():
            self._note_cancelled(node, exact, drift)
        if dtype and not dtype.is_complex and size:
            limits = torch.finfo(dtype)
            if size < limits.tiny * exact.numel() ** 0.5 or (size > limits.max / 4 and _peak(exact) > limits.max / 4):
                self.out_of_range.add(node)

    def _note_cancelled(self, node: fx.Node, exact: Tensor, drift: Tensor) -> None:
        term = self.exact[node.all_input_nodes[0]].to(exact.dtype).expand_as(exact)
        places = (exact.abs().mul_(2 * _MAGNIFIES) < term.abs()).reshape(-1).nonzero()[:, 0]
        if len(places):
            terms, sums, drift = (each.reshape(-1)[places] for each in (term, exact, drift))
            self.cancelled[node] = Cancelled(places, drift, (terms / sums).abs())

    def _note_faults(self, node: fx.Node, wide: Any) -> None:
        exact, narrow = self.exact[node], self.narrow[node]
        is_suspect = node.op == "placeholder" or not info(node).moves or node in self._errors
        is_suspect |= info(node).name == "getitem" or any(map(self.faults.is_broken, node.all_input_nodes))
        marks = not_finite(narrow) if is_suspect and narrow is not exact else None
        if marks is not None and (also := not_finite(exact)) is not None:
            marks = marks & ~also if (marks & ~also).any() else None
        narrows, exacts = (fx.node.map_arg(node.args, values.__getitem__) for values in (self.narrow, self.exact))
        fault = self.faults.note(node, marks, narrow, wide, narrows, exacts)
        if fault and not fault.overflows and marks is not None:
            self.at_poles[node] = {}
            for source in node.all_input_nodes:
                if info(source).shape is not None and self.narrow[source] is not self.exact[source]:
                    drift = self.drift(source)
                    self.at_poles[node][source] = drift * marks if drift.shape == marks.shape else drift


def _pairs(wide: Any, exact: Any) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
    for place, (ours, theirs) in enumerate(zip(tree_leaves(wide), tree_leaves(exact), strict=True)):
        if isinstance(ours, Tensor) and ours.shape == theirs.shape:
            yield place, (ours, theirs)


def _merged(node: fx.Node, result: Tensor, wide: Tensor) -> tuple[int, int] | None:
    if any(info(source).floating for source in node.all_input_nodes) or node.op == "placeholder" or wide.is_complex():
        return None
    if not ((wide - wide.round()).abs() < 1e-3).all():
        return None
    counts = len(wide.unique()), len(result.float().unique())
    return counts if counts[1] < counts[0] else None


def _size(tensor: Tensor, dtype: torch.dtype) -> float:
    """Return the norm, without the huge values that fill an attention mask."""
    tensor = tensor if tensor.is_complex() else tensor.to(dtype)
    size = norm(tensor)
    return size if size < 1e30 else norm(tensor.where(tensor.abs() < 1e30, 0))


def _peak(tensor: Tensor) -> float:
    return peak(tensor.where(tensor.isfinite() & (tensor > 4 * MASK_VALUE), 0))


def _added(left: Weight, right: Weight) -> Weight:
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return left + right
    assert isinstance(left, dict) and isinstance(right, dict)
    return left | {place: left[place] + each if place in left else each for place, each in right.items()}
