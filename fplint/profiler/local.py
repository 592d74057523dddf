"""Local error: each product run in each format on the reference's inputs, and compared with FP64."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fplint.domain.formats import E4M3, FP32, Format
from fplint.domain.gpus import Gpu
from fplint.numerics.bounds import underflow_floor
from fplint.profiler.graph import info
from fplint.profiler.magnitudes import masked_outputs, norm, peak
from fplint.runtime.products import Product, multiply


@dataclass(frozen=True)
class Local:
    """One call of a product. Norms are absolute, so that calls can be pooled."""

    terms: int
    size: int
    norm: float
    errors: Mapping[Format, float]  # infinite where the format overflows
    along: Mapping[Format, float]  # the error's inner product with the result
    magnitudes: Mapping[Format, float]  # norm(|A| |B|), with what the format holds as subnormal raised to normal
    floors: Mapping[Format, float]  # what underflow in the sums and the result can add


class LocalErrors:
    """Observes the reference."""

    def __init__(self, formats: Sequence[Format], gpu: Gpu, *, keep_tensors: bool) -> None:
        self.measured: dict[fx.Node, Local] = {}
        # Only inner products are taken of these, so bf16 is plenty. None where the format overflows.
        self.tensors: dict[fx.Node, list[Tensor | None]] = {}
        self._formats = formats
        self._gpu = gpu
        self._keep_tensors = keep_tensors

    def __call__(self, node: fx.Node, args: Sequence[Any], exact: Any) -> None:
        product = info(node).product
        if product is None:
            return
        op: Any = node.target
        mask = masked_outputs(product, args)
        exact = exact if mask is None else exact.masked_fill(mask, 0)
        errors, along, tensors = {}, {}, []
        for fmt in self._formats:
            error = torch.sub(multiply(op, args, node.kwargs, fmt, self._gpu), exact)
            error = error if mask is None else error.masked_fill_(mask, 0)
            finite = math.isfinite(size := norm(error))
            errors[fmt] = size if finite else math.inf
            along[fmt] = float(torch.vdot(error.flatten(), exact.flatten())) if finite else 0.0
            tensors.append(error.bfloat16() if finite and self._keep_tensors else None)
        self.tensors[node] = tensors
        terms = product.terms(args)
        plain = self._magnitude(node, product, args, mask, FP32)
        self.measured[node] = Local(
            terms=terms,
            size=exact.numel(),
            norm=norm(exact),
            errors=errors,
            along=along,
            magnitudes={
                fmt: plain if fmt.min_exponent == FP32.min_exponent else self._magnitude(node, product, args, mask, fmt)
                for fmt in self._formats
            },
            floors={fmt: underflow_floor(terms, fmt) * math.sqrt(exact.numel()) for fmt in self._formats},
        )

    def _magnitude(
        self, node: fx.Node, product: Product, args: Sequence[Any], mask: Tensor | None, fmt: Format
    ) -> float:
        positive = list(args)
        for place in (*product.operands(args), product.bias):
            if place is not None and args[place] is not None:
                least = fmt.min_normal * (peak(args[place]) / fmt.max if fmt is E4M3 else 1)
                positive[place] = args[place].abs().float()
                if fmt is not FP32:
                    positive[place].clamp_(min=least)
        scales = {name: abs(value) if name in ("alpha", "beta") else value for name, value in node.kwargs.items()}  # type: ignore[arg-type]
        result = multiply(node.target, positive, scales, FP32, self._gpu)  # type: ignore[arg-type]
        return norm(result if mask is None else result.masked_fill_(mask, 0))
