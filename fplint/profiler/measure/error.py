"""Measuring how far the judged tensors are from the reference."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fplint.domain.errors import FplintError
from fplint.numerics.magnitudes import norm
from fplint.ops.table import MASK_VALUE
from fplint.profiler.measure.judged import JudgedOutput, describe

_HUGE = 1e37
_BLOCK = 2**16  # elements that stay in the processor's cache


def _mask(judged: JudgedOutput, reference: Tensor) -> Tensor | None:
    """Mark the elements that stand for "never", as -inf or `finfo.min` does. They count for nothing."""
    if reference.is_complex():
        return None
    mask = reference.abs() > _HUGE
    if judged.logits is not None and reference.numel():
        mask |= reference < reference.amax(judged.logits, keepdim=True) + MASK_VALUE / 2
    elif (low := reference <= MASK_VALUE).any() and not low.all():
        mask |= low & (100 * reference[~low].abs().max() < -reference[low].max())  # far from all the others
    return mask if mask.any() else None


class ErrorNorm:
    """Measures relative L2 error against FP64: each tensor's over its own norm, as a root sum of squares.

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

    def is_masked(self, place: int) -> bool:
        return self._masks[place] is not None

    def error(self, tensors: Sequence[Tensor]) -> float:
        parts = []
        for place, (tensor, reference, size) in enumerate(zip(tensors, self.reference, self._norms, strict=True)):
            if tensor.shape != reference.shape:
                return math.inf
            if size:
                parts.append(self._distance(place, tensor.detach(), reference) / size)
        error = math.hypot(*parts)
        return error if math.isfinite(error) else math.inf

    def _distance(self, place: int, tensor: Tensor, reference: Tensor) -> float:
        """Return the norm of the difference. It is taken a block at a time, since large temporaries are slow."""
        mask, classes = self._masks[place], self.judged[place].logits
        axes = [axis for axis in range(tensor.dim()) if classes is None or axis != classes % tensor.dim()]
        axis = next((axis for axis in axes if tensor.numel() <= 16 * _BLOCK * tensor.shape[axis]), None)
        if axis is None or tensor.numel() <= _BLOCK:
            return norm(_centred(tensor.to(reference.device) - reference, mask, classes))
        step = _BLOCK * tensor.shape[axis] // tensor.numel() + 1
        ours, theirs = tensor.split(step, axis), reference.split(step, axis)
        masks = [None] * len(ours) if mask is None else mask.split(step, axis)
        blocks = zip(ours, theirs, masks, strict=True)
        return math.hypot(*(norm(_centred(one.to(other) - other, part, classes)) for one, other, part in blocks))

    def weights(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return weights whose inner product with these tensors' errors is their squared error."""
        return [
            self._centred(place, tensor.to(reference.device) - reference).mul_(size**-2 if size else 0.0)
            for place, (tensor, reference, size) in enumerate(zip(tensors, self.reference, self._norms, strict=True))
        ]

    def probe(self, seed: int) -> list[Tensor]:
        """Return random signs, weighted so that their mean squared inner product with a change is its squared error."""
        generator = torch.Generator().manual_seed(seed)
        by_byte = 1 - 2 * (torch.arange(256)[:, None] >> torch.arange(8) & 1).float()  # one draw gives eight signs
        probes = []
        for place, (reference, size) in enumerate(zip(self.reference, self._norms, strict=True)):
            shape = (*reference.shape, 2) if reference.is_complex() else reference.shape
            drawn = torch.randint(256, (-(-math.prod(shape) // 8),), generator=generator)
            signs = (
                (by_byte * (1 / size if size else 0.0)).index_select(0, drawn).view(-1)[: math.prod(shape)].view(shape)
            )
            signs = torch.view_as_complex(signs) if reference.is_complex() else signs
            probes.append(self._centred(place, signs.to(reference.device)))
        return probes

    def agreement(self, tensors: Sequence[Tensor]) -> tuple[float, float] | None:
        """Return the share of logit rows whose top choice is the reference's, and their mean KL divergence."""
        same, divergence = [], []
        for each, tensor, reference in zip(self.judged, tensors, self.reference, strict=True):
            if each.logits is not None and tensor.shape == reference.shape:
                rows = [
                    x.detach().movedim(each.logits, -1).reshape(-1, x.shape[each.logits]) for x in (reference, tensor)
                ]
                for exact, found in zip(*(x.split(_BLOCK // x.shape[1] + 1) for x in rows), strict=True):
                    ours, theirs = exact.log_softmax(1), found.to(exact).log_softmax(1)
                    same.append((ours.argmax(1) == theirs.argmax(1)) & ~theirs[:, 0].isnan())
                    chances = ours.exp()
                    divergence.append(ours.sub_(theirs).mul_(chances).masked_fill_(chances == 0, 0).sum(1))
        if not same:
            return None
        return float(torch.cat(same).double().mean()), float(torch.cat(divergence).mean().clamp(min=0))

    def _centred(self, place: int, tensor: Tensor) -> Tensor:
        return _centred(tensor, self._masks[place], self.judged[place].logits)


def _centred(tensor: Tensor, mask: Tensor | None, axis: int | None) -> Tensor:
    """Subtract each logit row's mean, which changes no probability and, if large, would hide the error."""
    if mask is None:
        return tensor if axis is None else tensor - tensor.mean(axis, keepdim=True)
    tensor = tensor.masked_fill(mask, 0)
    if axis is None:
        return tensor
    return (tensor - tensor.sum(axis, keepdim=True) / (~mask).sum(axis, keepdim=True)).masked_fill(mask, 0)
