"""Discrete choices (top-k, argmax, sorting, routing) that come out otherwise than in FP64."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fplint.ops.events import OpEvent, OpId
from fplint.ops.private import named_arguments
from fplint.ops.sites import Site
from fplint.profiler.capture.graph import Trace, info

CHOICES = frozenset({"argmax", "argmin", "topk", "sort", "max", "min", "kthvalue"})
_NEAR_TIE = 0.05  # of the scale of the scores


@dataclass(frozen=True)
class _Choice:
    scores: Tensor  # with the axis of the choice last
    axis: int | None
    picked: Tensor
    used: slice | None  # of a sort's positions, if the model takes only some

    def scores_at(self, indices: Tensor, *, ordered: bool) -> Tensor:
        """Return the scores of the chosen elements. Comparing those lets an exact tie break either way."""
        if self.axis is not None and indices.dim() == self.scores.dim():
            indices = indices.movedim(self.axis, -1)
        scores = self.scores.gather(-1, indices.to(self.scores.device).reshape(*self.scores.shape[:-1], -1))
        scores = scores if self.used is None else scores[..., self.used]
        return scores if ordered else scores.sort(-1).values

    def are_near_ties(self, ours: Tensor, theirs: Tensor) -> Tensor:
        """Compare the gaps with the row's deviation or, for distances and the like, with the score if it is less."""
        scale = self.scores.double().std(-1, keepdim=True).nan_to_num(torch.inf)
        has_one_sign = (self.scores >= 0).all(-1, keepdim=True) | (self.scores <= 0).all(-1, keepdim=True)
        scale = torch.where(has_one_sign | scale.isinf(), scale.minimum(theirs.abs()), scale)
        return (ours == theirs) | ((ours - theirs).abs() <= _NEAR_TIE * scale)


class FlipCount(NamedTuple):
    changed: int = 0
    clear: int = 0  # of those, the ones that were no near tie
    made: int = 0


def _indices(result: Any) -> Tensor:
    indices: Tensor = result if isinstance(result, Tensor) else result[1]
    return indices


class ReferenceChoices:
    """Observes the reference, and keeps the choices whose indices the model uses."""

    def __init__(self, trace: Trace) -> None:
        self.made: dict[OpId, _Choice] = {}
        self._nodes = {node for node in trace.steps if info(node).name in CHOICES and _uses_indices(node)}

    def __call__(self, node: fx.Node, args: Sequence[Any], result: Any) -> None:
        if node in self._nodes and args[0].is_floating_point() and args[0].dim() and args[0].numel():
            axis = named_arguments(node.target, args, node.kwargs)["dim"]  # type: ignore[arg-type]
            scores = args[0].flatten() if axis is None else args[0].movedim(axis, -1)
            self.made[info(node).id] = _Choice(scores, axis, _indices(result), _used(node, axis, args[0].dim()))


def _used(node: fx.Node, axis: int | None, dims: int) -> slice | None:
    users = [user for part in node.users if part.args[1:] == (1,) for user in part.users]
    if info(node).name != "sort" or axis is None or len(users) != 1 or users[0].op == "output":
        return None
    taking: Any = users[0].args
    if info(users[0]).name not in ("slice", "select") or taking[1] % dims != axis % dims:
        return None
    return slice(*taking[2:]) if info(users[0]).name == "slice" else slice(taking[2], taking[2] + 1 or None)


def _uses_indices(node: fx.Node) -> bool:
    if info(node).fused:
        return False
    if info(node).shape is not None:
        return info(node).dtype == torch.int64 and bool(node.users)
    # The backward of `x.max(dim).values` takes the indices too, but a flip there is between near ties.
    indices = [user for user in node.users if user.target is operator.getitem and user.args[1] == 1]
    return any(user.op == "output" or not info(user).site.backward for part in indices for user in part.users)


@dataclass
class Flips:
    """Observes a real run."""

    reference: ReferenceChoices
    counts: dict[tuple[Site, str], FlipCount] = field(default_factory=dict)

    def __call__(self, event: OpEvent) -> None:
        choice = self.reference.made.get(event.id)
        if choice is None or event.args[0].numel() != choice.scores.numel() or event.args[0].isnan().any():
            return
        indices, ordered = _indices(event.result), event.name == "sort" and choice.used is None
        if indices.shape == choice.picked.shape:
            ours, theirs = (choice.scores_at(each, ordered=ordered) for each in (indices, choice.picked))
            differs = clear = ours != theirs
            if differs.any():
                clear = ~choice.are_near_ties(ours, theirs)
            if not ordered:
                differs, clear = differs.any(-1), clear.any(-1)
            counts = (int(differs.sum()), int(clear.sum()), differs.numel())
            key = (event.site, event.name)
            self.counts[key] = FlipCount(*map(operator.add, self.counts.get(key, FlipCount()), counts))
