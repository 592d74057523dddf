"""What the reference's true values say: each matmul's range, whole numbers that it takes, and cancellation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from fplint.domain.formats import BF16, FP16, TF32, Format
from fplint.numerics.magnitudes import norm, peak
from fplint.ops.sites import Site
from fplint.ops.table import MatmulOp, masked_outputs
from fplint.profiler.capture.graph import info
from fplint.profiler.hazards.integers import Integers, are_large_integers, note_rounding

SUMS = ("add", "sub", "rsub")
LEAST_AMPLIFICATION = 256.0  # a result this much smaller than its terms has lost all of bf16's digits


@dataclass(frozen=True)
class Range:
    operands: float = 0.0  # largest magnitudes
    result: float = 0.0
    rms: float = math.inf  # the least among operands and results

    @property
    def peak(self) -> float:
        return max(self.operands, self.result)

    def __or__(self, other: "Range") -> "Range":
        return Range(max(self.operands, other.operands), max(self.result, other.result), min(self.rms, other.rms))


@dataclass(frozen=True)
class Cancellation:
    op: str
    amplification: float
    computed: bool  # a matmul's rounding reaches it


@dataclass
class ReferenceValues:
    """Observes the reference."""

    ranges: dict[Site, Range] = field(default_factory=dict)
    integers: dict[tuple[Site, Format], Integers] = field(default_factory=dict)
    cancellations: dict[Site, Cancellation] = field(default_factory=dict)
    single_rows: list[Site] = field(default_factory=list)  # whose matmuls a larger batch may move into TF32

    def __call__(self, node: fx.Node, args: Sequence[Any], result: Any) -> None:
        if matmul := info(node).matmul:
            self._on_matmul(node, matmul, args, result)
        elif info(node).name in SUMS and info(node).floating and not info(node).site.backward:
            terms = [arg for arg in args[:2] if isinstance(arg, Tensor) and arg.is_floating_point()]
            if len(terms) == 2 and (size := norm(result.to_dense())):
                # Each term as broadcast. The smaller one counts, since both must be large to cancel.
                least = min(norm(term.to_dense()) * math.sqrt(result.numel() / term.numel()) for term in terms)
                self._cancels(node, least / size)

    def _on_matmul(self, node: fx.Node, matmul: MatmulOp, args: Sequence[Any], result: Tensor) -> None:
        site, mask = info(node).site, masked_outputs(matmul, args)
        result = result if mask is None else result.masked_fill(mask, 0)
        if not result.numel() or not (terms := matmul.terms(args)):
            return
        operands = [args[place] for place in matmul.operands(args)]
        if info(node).name in ("mm", "addmm") and not site.backward and len(result) == 1 < min(operands[1].shape):
            self.single_rows.append(site)
        peaks = [peak(operand) for operand in operands]
        left, right, out = (norm(tensor) / math.sqrt(tensor.numel()) for tensor in (*operands, result))
        # Fused attention keeps its scores in FP32.
        seen = Range(
            max(peaks), 0.0 if info(node).fused else peak(result), min(filter(None, (left, right, out, math.inf)))
        )
        self.ranges[site] = self.ranges.get(site, Range()) | seen
        for operand, largest in zip(operands, peaks, strict=True):
            if are_large_integers(operand, largest):
                for fmt in (TF32, BF16, FP16) if matmul.uses_tf32 else (BF16, FP16):
                    note_rounding(self.integers, site, fmt, operand)
        # Terms of random signs would sum to their root sum of squares. That takes a matmul, so it is guessed first.
        if out and not site.backward and left * right * math.sqrt(terms) / out > math.sqrt(LEAST_AMPLIFICATION):
            squares = [arg.double().square() if isinstance(arg, Tensor) else arg for arg in args]
            summed = node.target(*squares, **node.kwargs).abs()  # type: ignore[operator]
            summed = summed if mask is None else summed.masked_fill(mask, 0)
            self._cancels(node, math.sqrt(float(summed.mean())) / out)

    def _cancels(self, node: fx.Node, amplification: float) -> None:
        site = info(node).site
        known = self.cancellations[site].amplification if site in self.cancellations else LEAST_AMPLIFICATION
        if known <= amplification < math.inf:
            name = "matmul" if info(node).matmul else info(node).name
            self.cancellations[site] = Cancellation(name, amplification, info(node).computed)
