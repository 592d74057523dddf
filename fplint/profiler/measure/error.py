"""What a model's error is the error of, and how large it is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, fx

from fplint.domain.errors import FplintError
from fplint.numerics.magnitudes import norm
from fplint.ops.events import OpId
from fplint.ops.table import MASK_VALUE
from fplint.profiler.capture.graph import Trace, consumers, info, producer

_SOFTMAXES = ("_softmax", "_log_softmax")
_HUGE = 1e37


@dataclass(frozen=True)
class JudgedOutput:
    name: str
    node: fx.Node
    logits: int | None = None  # the axis of the classes
    entering: tuple[OpId, int] | None = None  # unless it is an output: the op that takes it, and as which argument


def choose(trace: Trace, *, logits: bool = False) -> tuple[JudgedOutput, ...]:
    """The floating outputs; or, if there is only a loss or a choice, what enters it."""
    floating = {name: node for name, node in trace.outputs.items() if info(node).floating}
    if not any(info(node).shape and info(node).computed for node in floating.values()):
        behind = {found.node: found for name, node in trace.outputs.items() for found in _behind(node, name, logits)}
        if behind:
            return tuple(behind.values())
    if not any(info(node).computed for node in floating.values()):
        raise FplintError(
            "the model returns no floating-point tensor that comes from its matmuls, so there is no error to "
            "measure. Return the scores or activations that matter, as tensors."
        )
    return tuple(
        JudgedOutput(name, node, _class_axis(node, logits or "logit" in name.rpartition(".")[2].lower()))
        for name, node in floating.items()
    )


def describe(judged: Sequence[JudgedOutput]) -> str:
    names = [each.name + (" (each row's mean removed)" if each.logits is not None else "") for each in judged]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _class_axis(node: fx.Node, marked: bool) -> int | None:
    shape = info(node).shape or ()
    axis = -1 if marked and shape else None
    for user in consumers(producer(node)):
        taken = user.all_input_nodes[0]
        if info(user).name in _SOFTMAXES and isinstance(dim := user.args[1], int):
            size = (info(taken).shape or (1,))[dim]
            if info(taken).shape == shape:
                axis = dim
            elif shape[-1:] == (size,):
                axis = -1
    return axis if axis is not None and shape and shape[axis] > 1 else None


def _behind(output: fx.Node, name: str, logits: bool) -> list[JudgedOutput]:
    """The tensors that a scalar or integer output sums up. A loss hides their error, and a choice has none."""
    found, pending, seen = [], [output], {output}
    while pending:
        node = pending.pop()
        for source in node.all_input_nodes:
            if source in seen or not info(source).computed:
                continue
            seen.add(source)
            if not (info(source).floating and info(source).shape):
                pending.append(source)
            elif not (info(node).matmul or info(node).moves or info(node).fused):
                user, taken = _start_of_line(node, source) if info(output).floating else (node, source)
                if taken in user.args:
                    what = "the loss" if info(output).floating else f"`{info(user).name}`"
                    axis = _class_axis(taken, logits)
                    label = f"{'the logits that enter' if axis is not None else 'what enters'} {what}"
                    found.append(JudgedOutput(label, taken, axis, (info(user).id, user.args.index(taken))))
    return found


def _start_of_line(user: fx.Node, taken: fx.Node) -> tuple[fx.Node, fx.Node]:
    """Step back over the rest of the loss's own formula: its source line, and a log-softmax before it."""
    while True:
        maker = producer(taken)
        sources = [source for source in maker.all_input_nodes if info(source).computed and info(source).floating]
        in_formula = info(maker).site == info(user).site or info(maker).name == "_log_softmax"
        if len(sources) != 1 or info(maker).matmul or info(maker).fused or not in_formula:
            return user, taken
        user, taken = maker, sources[0]


def _mask(judged: JudgedOutput, reference: Tensor) -> Tensor | None:
    """Elements that stand for "never", as -inf or `finfo.min` does. They count for nothing."""
    if reference.is_complex():
        return None
    mask = reference.abs() > _HUGE
    if judged.logits is not None and reference.numel():
        mask |= reference < reference.amax(judged.logits, keepdim=True) + MASK_VALUE / 2
    elif (low := reference <= MASK_VALUE).any() and not low.all():
        mask |= low & (100 * reference[~low].abs().max() < -reference[low].max())  # far from all the others
    return mask if mask.any() else None


class ErrorNorm:
    """The relative L2 error against the FP64 reference: of each tensor over its own norm, as a root sum of squares.

    Gradients are `pooled` into one vector instead, since some of them are zero but for rounding.
    """

    def __init__(self, judged: Sequence[JudgedOutput], reference: Sequence[Tensor], *, pooled: bool = False) -> None:
        self.judged = judged
        self.reference = reference
        self._pooled = pooled
        self._masks = [None if pooled else _mask(each, tensor) for each, tensor in zip(judged, reference, strict=True)]
        norms = [norm(self._centred(place, tensor)) for place, tensor in enumerate(reference)]
        self._norms = [math.hypot(*norms)] * len(norms) if pooled else norms
        if not any(norms):
            raise FplintError(
                f"{'the gradient' if pooled else describe(judged)} is all zeros, so it has no relative error. "
                "If the last layer starts at zero, load trained weights with --weights."
            )

    def against(self, reference: Sequence[Tensor]) -> "ErrorNorm":
        return ErrorNorm(self.judged, reference, pooled=self._pooled)

    def error(self, tensors: Sequence[Tensor]) -> float:
        parts = []
        for place, (tensor, reference, size) in enumerate(zip(tensors, self.reference, self._norms, strict=True)):
            if tensor.shape != reference.shape:
                return math.inf
            if size:
                parts.append(norm(self._centred(place, tensor.detach().to(reference.device) - reference)) / size)
        error = math.hypot(*parts)
        return error if math.isfinite(error) else math.inf

    def probe(self, seed: int) -> list[Tensor]:
        """Random signs, weighted so that the mean square of their inner product with a change is its squared error."""
        generator = torch.Generator().manual_seed(seed)
        probes = []
        for place, (reference, size) in enumerate(zip(self.reference, self._norms, strict=True)):
            shape = (*reference.shape, 2) if reference.is_complex() else reference.shape
            signs = torch.randint(2, shape, generator=generator, dtype=torch.int8).float().mul_(2).sub_(1)
            signs = torch.view_as_complex(signs) if reference.is_complex() else signs
            probes.append(self._centred(place, signs.to(reference.device)).mul_(1 / size if size else 0.0))
        return probes

    def agreement(self, tensors: Sequence[Tensor]) -> tuple[float, float] | None:
        """Over all rows of logits: the share whose top choice is the reference's, and the mean KL divergence."""
        same, divergence = [], []
        for each, tensor, reference in zip(self.judged, tensors, self.reference, strict=True):
            if each.logits is not None and tensor.shape == reference.shape:
                ours, theirs = (
                    reference.log_softmax(each.logits),
                    tensor.detach().to(reference).log_softmax(each.logits),
                )
                hit = (ours.argmax(each.logits) == theirs.argmax(each.logits)) & ~theirs.isnan().any(each.logits)
                same.append(hit.flatten())
                divergence.append(
                    (ours.exp() * (ours - theirs)).masked_fill_(ours.exp() == 0, 0).sum(each.logits).flatten()
                )
        if not same:
            return None
        return float(torch.cat(same).double().mean()), float(torch.cat(divergence).mean().clamp(min=0))

    def _centred(self, place: int, tensor: Tensor) -> Tensor:
        """Adding a number to a row of logits changes nothing, and a large mean would hide the error."""
        mask, axis = self._masks[place], self.judged[place].logits
        if mask is None:
            return tensor if axis is None else tensor - tensor.mean(axis, keepdim=True)
        tensor = tensor.masked_fill(mask, 0)
        if axis is None:
            return tensor
        return (tensor - tensor.sum(axis, keepdim=True) / (~mask).sum(axis, keepdim=True)).masked_fill(mask, 0)
