"""Judge the results of code that cannot run in FP64, and find the other side's exact values for them."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import permutations

import torch
from torch import Tensor

from fplint.compare.implementations.patterns import distance, sample, unmasked
from fplint.compare.results import compare
from fplint.domain.formats import FP32, FP64, Format
from fplint.numerics.magnitudes import norm
from fplint.numerics.rounding import dtype_of

_QUANTISATION = 0.3  # the largest relative error to expect of one quantised layer


@dataclass(frozen=True)
class RoundingCheck:
    """Tests a result against the coarsest format that its side may compute in."""

    format: Format
    is_quantised: bool = False

    def objection(self, result: Tensor, exact: Tensor) -> str | None:
        """Say why rounding does not explain a result, or return None if it does."""
        result, exact = result.cpu(), exact.cpu()
        if not result.is_floating_point() or not exact.is_floating_point():
            return None  # rounding may flip a choice
        if (result.isfinite() != exact.isfinite()).any():
            return "it has NaN or infinity where the exact result does not"
        result, exact = unmasked(result.double()), unmasked(exact.double())
        if factor := self._factor(result, exact):
            return f"it is {factor:.7g} times the exact result throughout"
        size = distance(exact, result)
        if self.is_quantised and size > 0.05 and _has_wrong_scales(result, exact):
            return f"it errs by {size:.2g}, by a factor for each column, as wrong scales would"
        if self.is_quantised:
            return f"it errs by {size:.2g}, which is too much for quantisation" if size > _QUANTISATION else None
        fmt = FP32 if self.format == FP64 else self.format
        if size <= fmt.roundoff or not (result != exact).any():
            return None
        if compare(result.to(dtype_of(fmt)), exact, formats=[fmt]).verdict != "different":
            return None
        return f"it errs by {size:.1e}, in a size or pattern that {fmt.name} rounding does not give"

    def _factor(self, result: Tensor, exact: Tensor) -> float | None:
        """Return a factor by which the larger values are all off, if it stands out from their scatter."""
        step = exact.numel() // 65536 + 1
        result, exact = result.flatten()[::step], exact.flatten()[::step]
        large = exact.abs() > exact.abs().mean()
        if large.sum() < 16:
            return None
        ratios = result[large] / exact[large]
        factor = float(ratios.median())
        least = 0.02 if self.is_quantised else max(16 * FP32.roundoff, 2 * self.format.roundoff)
        return factor if abs(factor - 1) > max(least, 2 * float((ratios - factor).abs().median())) else None


def _has_wrong_scales(result: Tensor, exact: Tensor) -> bool:
    """Whether each column's error is a multiple of that column. The next column shows how well chance would fit."""
    if exact.dim() < 2 or exact[..., 0].numel() < 16:
        return False
    error, exact = (result - exact).flatten(0, -2), exact.flatten(0, -2)
    own, other = (
        norm(error - x * ((x * error).sum(0) / (x * x).sum(0)).nan_to_num(0)) for x in (exact, exact.roll(1, 1))
    )
    return own < other / 4


@dataclass(frozen=True)
class Counterpart:
    values: Tensor
    layer: str
    is_output: bool  # of a module
    distance: float


class ExactValues:
    """Keeps one side's FP64 values, and finds the one that a value of the other side stands for."""

    def __init__(self) -> None:
        self._values: dict[int, list[tuple[Tensor, str, int]]] = defaultdict(list)
        self.outputs: set[int] = set()  # the writers of what a module returned
        self._samples: dict[int, Tensor] = {}

    def add(self, values: Tensor, layer: str, writer: int) -> None:
        self._values[values.numel()].append((values.to("cpu", copy=True).flatten(), layer, writer))

    def nearest(self, values: Tensor) -> Counterpart | None:
        size = values.numel()
        if size not in self._values:
            return None
        known, values = self._values[size], unmasked(values.cpu())
        if size not in self._samples:
            self._samples[size] = torch.stack([sample(each) for each, _, _ in known])
        # The other side may keep its axes in another order.
        orders = [*permutations(range(values.dim()))] if values.dim() <= 4 else [(*range(values.dim()),)]
        orders = [*{tuple(axis for axis in order if values.size(axis) > 1): order for order in orders[::-1]}.values()]
        samples = torch.stack([sample(values.permute(order)) for order in orders])
        gaps = torch.cdist(samples, self._samples[size], compute_mode="donot_use_mm_for_euclid_dist")
        found = []
        for place in gaps.flatten().argsort(stable=True)[:6].tolist():
            order, (flat, layer, writer) = orders[place // len(known)], known[place % len(known)]
            exact = flat.view(values.permute(order).shape).permute([*map(order.index, range(values.dim()))])
            found.append(Counterpart(exact, layer, writer in self.outputs, distance(unmasked(exact), values)))
        return min(found, key=lambda each: each.distance)
