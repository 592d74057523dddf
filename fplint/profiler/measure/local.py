"""Local error: each matmul run in each format on the reference's inputs, and compared with FP64."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fplint.domain.formats import FP32
from fplint.domain.gpus import Gpu
from fplint.domain.schemes import (
    IN_FP32,
    Operand,
    Scheme,
)
from fplint.numerics.bounds import underflow_floor
from fplint.numerics.magnitudes import norm, peak
from fplint.ops.table import MatmulOp, masked_outputs
from fplint.profiler.capture.graph import info
from fplint.profiler.measure.eligibility import Refusals
from fplint.runtime.emulate.matmul import multiply

_NEGLIGIBLE = 0.02  # by this share a bound may be looser, to save a matmul


@dataclass(frozen=True)
class Local:
    """Holds the errors of one call of a matmul. Norms are absolute, so that calls can be pooled."""

    terms: int
    size: int
    norm: float
    errors: Mapping[Scheme, float]  # infinite where the format overflows
    along: Mapping[Scheme, float]  # the error's inner product with the result
    magnitudes: Mapping[Scheme, float]  # norm(|A| |B|), with what the format holds as subnormal raised to normal
    floors: Mapping[Scheme, float]  # what underflow in the sums and the result can add


class LocalErrors:
    """Observes the reference."""

    def __init__(self, schemes: Sequence[Scheme], refusals: Refusals, gpu: Gpu, *, keep_tensors: bool) -> None:
        self.measured: dict[fx.Node, Local] = {}
        # Only inner products are taken of these, so bf16 is plenty. None where the format overflows, or is refused.
        self.tensors: dict[fx.Node, list[Tensor | None]] = {}
        self._schemes, self._refusals = schemes, refusals
        self._gpu = gpu
        self._keep_tensors = keep_tensors

    def __call__(self, node: fx.Node, args: Sequence[Any], exact: Any) -> None:
        matmul = info(node).matmul
        if matmul is None:
            return
        op: Any = node.target
        mask = masked_outputs(matmul, args)
        exact = exact if mask is None else exact.masked_fill(mask, 0)
        errors, along, length = {}, {}, norm(exact)
        # As the sum of two FP32 tensors it is as good, and takes a third of the time.
        high = exact.float() if 1e-12 < length < 1e18 else exact
        low = (exact - high).to(high.dtype)
        tensors: list[Tensor | None] = []
        for scheme in self._schemes:
            if scheme in self._refusals[info(node).site.layer]:
                tensors.append(None)
                continue
            error = (
                multiply(op, args, node.kwargs, scheme, self._gpu, any_order=True).to(high.dtype).sub_(high).sub_(low)
            )
            error = error if mask is None else error.masked_fill_(mask, 0)
            finite = math.isfinite(size := norm(error))
            errors[scheme] = size if finite else math.inf
            along[scheme] = float(torch.vdot(error.flatten(), high.flatten())) if finite else 0.0
            tensors.append(error.bfloat16() if finite and self._keep_tensors else None)
        self.tensors[node] = tensors
        terms = matmul.terms(args)
        plain = self._magnitude(node, matmul, args, mask, IN_FP32)

        def magnitude(scheme: Scheme) -> float:
            most_added = 0.0 if _has_full_range(scheme) else _most_added(node, matmul, args, scheme)
            is_close = most_added <= _NEGLIGIBLE * plain
            return plain + most_added if is_close else self._magnitude(node, matmul, args, mask, scheme)

        bounded = [scheme for scheme in self._schemes if not scheme.is_low_bit]
        self.measured[node] = Local(
            terms=terms,
            size=exact.numel(),
            norm=length,
            errors=errors,
            along=along,
            magnitudes={scheme: magnitude(scheme) for scheme in bounded},
            floors={scheme: underflow_floor(terms, scheme) * math.sqrt(exact.numel()) for scheme in bounded},
        )

    def _magnitude(
        self, node: fx.Node, matmul: MatmulOp, args: Sequence[Any], mask: Tensor | None, scheme: Scheme
    ) -> float:
        positive = list(args)
        for place, operand in zip(
            (*matmul.operands(args), matmul.bias), (*scheme.operands, scheme.activation), strict=True
        ):
            if place is not None and args[place] is not None:
                least = operand.format.min_normal * scale_of(operand, args[place])
                positive[place] = args[place].abs().float()
                if scheme is not IN_FP32:
                    positive[place].clamp_(min=least)
        scales = {name: abs(value) if name in ("alpha", "beta") else value for name, value in node.kwargs.items()}  # type: ignore[arg-type]
        result = multiply(node.target, positive, scales, IN_FP32, self._gpu, any_order=True)  # type: ignore[arg-type]
        return norm(result if mask is None else result.masked_fill_(mask, 0))


def _most_added(node: fx.Node, matmul: MatmulOp, args: Sequence[Any], scheme: Scheme) -> float:
    """Bound what raising the subnormals adds to a plain matmul's magnitude, without multiplying again."""
    if info(node).name not in ("mm", "bmm", "addmm") or node.kwargs or scheme.is_quantised:
        return math.inf
    least, operands = scheme.activation.format.min_normal, [args[place] for place in matmul.operands(args)]
    (left, right), (to_left, to_right) = map(norm, operands), (least * math.sqrt(x.numel()) for x in operands)
    to_bias = 0.0 if matmul.bias is None else least * math.sqrt(math.prod(info(node).shape or ()))
    return to_left * right + left * to_right + to_left * to_right + to_bias


def scale_of(operand: Operand, tensor: Tensor) -> float:
    """Return what the tensor is divided by before it is rounded."""
    return peak(tensor) / operand.format.max if operand.is_scaled else 1.0


def _has_full_range(scheme: Scheme) -> bool:
    return all(
        operand.format.min_exponent == FP32.min_exponent and not operand.is_scaled for operand in scheme.operands
    )
