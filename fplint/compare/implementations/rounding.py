"""Describe the actual results of two sides that compute the same thing in FP64."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fplint.compare.distance import has_floats, measure, ratio, tolerance, unequal
from fplint.compare.implementations.eager import EagerRun
from fplint.compare.implementations.explanation import place
from fplint.compare.implementations.graph import Value
from fplint.compare.implementations.operations import operands_of
from fplint.compare.implementations.proof import gap_between
from fplint.compare.pair import held_in, not_finite
from fplint.domain.comparisons import PairResult, Place
from fplint.domain.formats import Format
from fplint.ops.events import OpId
from fplint.ops.private import OpOverload
from fplint.ops.table import Args, only_moves


def entry(name: str, a: Tensor, b: Tensor, fmt: Format | None, reason: str) -> PairResult:
    """Return the verdict on a result that is the same in FP64."""
    a, b = (torch.view_as_real(x) if x.is_complex() else x for x in (a, b))
    if not (differs := unequal(a, b)).any():
        return PairResult(name, "identical", "every element is equal")
    if not a.is_floating_point() and not b.is_floating_point():
        reason = "rounding flips a choice, such as the largest of two nearly equal scores"
        return PairResult(name, "rounding", reason, fmt, measure(a, b, None, differs))
    unit = max(held_in(a), held_in(b), key=lambda each: each.roundoff)
    distance = measure(a, b, unit)
    if objection := not_finite(a, b, differs, unit):
        return PairResult(name, "different", f"{objection.reason}. In FP64 they agree", distance=distance, has_nan=True)
    return PairResult(name, "rounding", reason, fmt, distance, tolerance(a, b, unit, distance.relative))


def error_of(results: Mapping[str, Tensor], exact: Mapping[str, Tensor], outputs: Collection[str]) -> float:
    """Return the root sum of squares of the relative errors. All gradients count as one, since some are nearly zero."""
    gaps = {name: gap_between(truth, results[name]) for name, truth in exact.items() if has_floats(truth)}
    gradients = [gap for name, gap in gaps.items() if name not in outputs]
    pooled = [tuple(math.hypot(*column) for column in zip(*gradients, strict=True))] if gradients else []
    own = [gap for name, gap in gaps.items() if name in outputs]
    return math.hypot(*(ratio(gap, size or 1.0) for gap, size in (*own, *pooled)))


class FirstOverflow(EagerRun):
    """Finds the first op that turns finite numbers into NaN or infinity."""

    found: Place | None = None

    def _execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        operands = operands_of(args, kwargs)
        is_watched = not self.found and operands and (op_id.name == "_to_copy" or not only_moves(op))
        # An infinite constant is a mask.
        was_finite = (
            is_watched and _finite(operands) and all(type(arg) is not float or math.isfinite(arg) for arg in args)
        )
        result = super()._execute(op, op_id, args, kwargs)
        if was_finite and "empty" not in op_id.name and not _finite(operands_of((result,), {})):
            site = op_id.site
            self.found = place(Value(op_id.name, site), [(site.file, site.line)] if site.file and site.line else [])
        return result


def _finite(tensors: list[Tensor]) -> bool:
    return all(x.itemsize == 1 or bool(x.isfinite().all()) for x in tensors)
