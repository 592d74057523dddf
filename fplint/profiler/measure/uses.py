"""Judging outputs as they are used: by their differences, their ranking and their integers, which a norm hides."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, fx

from fplint.domain import hazards as kinds
from fplint.domain.formats import FP32, FP64
from fplint.numerics.magnitudes import norm
from fplint.ops.table import is_dense
from fplint.profiler.capture.graph import Trace, ancestors, info, producer
from fplint.profiler.hazards.choices import CHOICES
from fplint.profiler.hazards.seen import Seen, number, share
from fplint.profiler.measure.error import ErrorNorm
from fplint.profiler.subject import Batch

_OFFSET = 20  # an output's norm over its spread. Hidden states of trained models reach about 4
_ROWS = 16  # from which one column's spread means something
_FIELDS = 16  # columns, up to which each has a meaning of its own
_MANY = 0.25  # of a row's scores, or of an output's columns
_TIED = 3  # scores that share first place. Two tie by chance
_CHANGED = 0.1  # of an integer output. Fewer may lie near a boundary


@dataclass(frozen=True)
class _Offset:
    axes: tuple[int, ...]  # those of the rows
    spread: float
    ratio: float


@dataclass(frozen=True)
class Uses:
    trace: Trace
    batch: Batch
    error_norm: ErrorNorm
    outputs: Mapping[str, Tensor]  # in FP64

    @property
    def offset(self) -> float:
        """How many times larger than its spread an output is, where that counts."""
        return max((each.ratio for each in self._offsets.values()), default=1.0)

    def damage(self, judged: Sequence[Tensor], outputs: Mapping[str, Tensor], budget: float) -> Iterator[Seen]:
        """Yield what is wrong with the outputs of a run, whose judged tensors have the reference's shapes."""
        for name, exact in self.outputs.items():
            if name not in outputs or exact.is_complex() or not exact.numel():
                continue
            found = outputs[name].detach().to(exact.device)
            if not exact.is_floating_point():
                yield from self._changed(name, found, exact, budget)
            elif found.shape == exact.shape and 1 <= exact.squeeze().dim() <= 2:
                yield from self._ties(name, found, exact)
        for place in range(len(judged)):
            if place not in self._offsets and self._has_rows(place):
                yield from self._lost_columns(place, judged[place], budget)
        for place, offset in self._offsets.items():
            each, exact = self.error_norm.judged[place], self.error_norm.reference[place]
            error = _spread(judged[place].detach().to(exact) - exact, offset.axes) / offset.spread
            if error > budget:
                message = (
                    f"{each.name} is {number(offset.ratio)} times larger than its spread over the rows, "
                    f"and errs by {error:.1%} of that spread"
                )
                reason = f"errs by {error:.1%} of its spread" if error < 1 else "the spread is lost"
                yield self._seen(kinds.LOST_SPREAD, each.node, error, message, reason)

    def _lost_columns(self, place: int, found: Tensor, budget: float) -> Iterator[Seen]:
        """Judge each column alone, since a score may stand beside coordinates that are far larger."""
        each, exact = self.error_norm.judged[place], self.error_norm.reference[place].squeeze()
        if exact.dim() < 2 or exact.numel() < _ROWS * exact.shape[-1]:
            return
        exact = exact.flatten(0, -2)
        difference = found.detach().to(exact).reshape(exact.shape) - exact
        spreads = exact.std(0)
        errors = (difference.std(0) / spreads).where(spreads > FP32.roundoff * exact.abs().amax(0), 0)
        lost = errors > max(budget, _OFFSET * norm(difference) / (norm(exact) or 1))
        if lost.any() and (len(lost) <= _FIELDS or lost.double().mean() >= _MANY):
            worst = float(errors.max())
            message = f"column {int(errors.argmax())} of {each.name} errs by {worst:.1%} of its spread over the rows"
            yield self._seen(kinds.LOST_SPREAD, each.node, worst, message, "a column is lost")

    def _has_rows(self, place: int) -> bool:
        is_plain = not self.error_norm.is_masked(place) and not self.error_norm.reference[place].is_complex()
        return is_plain and self.error_norm.judged[place].logits is None

    def _seen(self, kind: kinds.HazardKind, node: fx.Node, value: float, message: str, reason: str) -> Seen:
        return Seen(kind, info(producer(node)).site, value, message, reason, self.trace.layer_before(node))

    @cached_property
    def _offsets(self) -> dict[int, _Offset]:
        found = {}
        for place, (each, exact) in enumerate(zip(self.error_norm.judged, self.error_norm.reference, strict=True)):
            if not self._has_rows(place):
                continue
            # Rows that the model's own dtype cannot tell apart are meant to be alike.
            least = (FP64.epsilon * 1e3 if info(each.node).dtype == torch.float64 else FP32.roundoff) * norm(exact)
            spreads = [(spread, axes) for axes in _row_axes(exact) if (spread := _spread(exact, axes)) > least]
            if spreads and (ratio := norm(exact) / min(spreads)[0]) >= _OFFSET:
                found[place] = _Offset(min(spreads)[1], min(spreads)[0], ratio)
        return found

    def _are_scores(self, name: str, exact: Tensor) -> bool:
        """Whether it has one number for each item or pair of items, and not features or pixels, which may saturate."""
        shape = exact.squeeze().shape
        inputs = [each.squeeze().shape for each in self.batch.tensors() if is_dense(each)]
        is_of_items = any(each[: len(shape)] == shape and len(each) > len(shape) for each in inputs)
        leading = [each[0] for each in inputs if len(each) > 1]
        is_of_pairs = len(leading) >= len(shape) and set(shape) <= set(leading)
        is_of_ids = len(shape) == 1 and shape in inputs
        return is_of_items or is_of_pairs or is_of_ids or "score" in name.lower()

    def _ties(self, name: str, found: Tensor, exact: Tensor) -> Iterator[Seen]:
        def tied(scores: Tensor) -> Tensor:
            scores = scores.squeeze()
            return (scores == scores.amax(-1, keepdim=True)).sum(-1).flatten()

        are_scores = self._are_scores(name, exact)
        if not are_scores and info(producer(self.trace.outputs[name])).name != "sigmoid":
            return
        ours, theirs, size = tied(found), tied(exact.float()), exact.squeeze().shape[-1]
        # A few more in a tie that is there anyway are no news.
        is_new = (ours >= _TIED) & (ours > 2 * theirs)
        distinct = (found.squeeze().sort(-1).values.diff(dim=-1) != 0).sum(-1).flatten()
        is_wholesale = (ours >= _MANY * size) | (distinct < _MANY * size)
        if (are_scores and is_new.double().mean() >= 0.5) or (is_new & is_wholesale).any():
            count = int(ours[is_new].max())
            message = f"{count:,} of {size:,} scores in {name} tie for first place, and in FP32 they differ"
            yield self._seen(kinds.TIED_SCORES, self.trace.outputs[name], count, message, f"{count:,} tie for first")

    def _changed(self, name: str, found: Tensor, exact: Tensor, budget: float) -> Iterator[Seen]:
        node = self.trace.outputs[name]
        if any(info(each).name in CHOICES for each in ancestors([node], lambda each: not info(each).floating)):
            return  # a choice is judged by the gaps between its scores
        changed = int((found != exact).sum()) if found.shape == exact.shape else abs(found.numel() - exact.numel())
        part = changed / exact.numel()
        if changed > 2 and part > max(min(10 * budget, _CHANGED), budget):
            message = f"{changed:,} of the {exact.numel():,} elements of {name} differ from FP64's"
            yield self._seen(kinds.CHANGED_INTEGERS, node, part, message, f"{share(part)} of integers change")


def _row_axes(tensor: Tensor) -> Iterator[tuple[int, ...]]:
    """Yield the axes that may hold rows. Features lie along the last axis or, as channels, along the second."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1]
    if len(axes) == 1:
        yield tuple(axes)
    elif axes:
        yield tuple(axes[:-1])
        if tensor.dim() > 2 and 1 in axes:
            yield tuple(axis for axis in axes if axis != 1)


def _spread(tensor: Tensor, axes: tuple[int, ...]) -> float:
    return norm(tensor - tensor.mean(axes, keepdim=True))
