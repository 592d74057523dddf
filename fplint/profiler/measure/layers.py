"""Each layer's row of the report, from the analyses of the batches used for planning."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from fplint.domain.plans import WIDE
from fplint.domain.recipes import RECIPES
from fplint.domain.results import Layer
from fplint.domain.schemes import (
    IN_FP32,
    IN_TF32,
    Scheme,
)
from fplint.profiler.hazards.values import Range
from fplint.profiler.measure.analysis import LayerAnalysis
from fplint.profiler.measure.reference import Reference
from fplint.profiler.measure.sensitivity import Table
from fplint.profiler.measure.verify import PlanResult

K = TypeVar("K")


def pooled_sensitivity(analyses: Sequence[LayerAnalysis]) -> Table:
    """Return the root mean square over the batches on which each layer ran."""
    tables = [each.sensitivity.table for each in analyses]
    layers = dict.fromkeys(layer for table in tables for layer in table)
    return {layer: _pooled([table[layer] for table in tables if layer in table]) for layer in layers}


def _pooled(rows: Sequence[Mapping[K, float]]) -> dict[K, float]:
    return {
        key: math.hypot(*(row[key] for row in rows)) / math.sqrt(len(rows))
        for key in rows[0]
        if all(key in row for row in rows)
    }


def forward_ranges(references: Sequence[Reference]) -> dict[str, Range]:
    ranges: dict[str, Range] = {}
    for reference in references:
        for site, seen in reference.values.ranges.items():
            if not site.backward:
                ranges[site.layer] = ranges.get(site.layer, Range()) | seen
    return ranges


def layer_rows(analyses: Sequence[LayerAnalysis], ranges: Mapping[str, Range], chosen: PlanResult) -> tuple[Layer, ...]:
    corrected: dict[str, dict[str, float]] = {}
    for each in reversed(analyses):
        for (group, scheme), correction in each.corrections.items():
            factors = corrected.setdefault(group.site.layer, {})
            factors[scheme.name] = max(correction.factor, factors.get(scheme.name, 1.0))
    rows = []
    for name, sensitivity in pooled_sensitivity(analyses).items():
        first = next(each for each in analyses if name in each.matmuls)
        matmuls, seen = first.matmuls[name], ranges.get(name, Range())
        by_role = first.sensitivity.by_role.get(name, {})
        rows.append(
            Layer(
                name=name,
                file=matmuls[0].file,
                line=matmuls[0].line,
                flops=sum(matmul.flops for matmul in matmuls),
                local_error={
                    scheme.name: max(each.local_error[scheme.name] for each in matmuls) for scheme in sensitivity
                },
                sensitivity=_by_name(sensitivity),
                recommended=_recommended(chosen, name),
                peak=seen.peak,
                rms=seen.rms if seen.rms < math.inf else 0.0,
                matmuls=matmuls,
                corrected=corrected.get(name, {}),
                sensitivity_by_role={role: _by_name(row) for role, row in by_role.items()} if len(by_role) > 1 else {},
                cannot_take={
                    scheme.name: why for each in analyses for scheme, why in each.refusals.get(name, {}).items()
                },
            )
        )
    return tuple(rows)


def _by_name(row: Mapping[Scheme, float]) -> dict[str, float]:
    return {scheme.name: value for scheme, value in row.items()}


def _recommended(chosen: PlanResult, layer: str) -> str:
    if override := chosen.plan.override_of(layer):
        return IN_FP32.name if override == WIDE else override
    ran_in = chosen.scheme_of(layer)
    # The flag permits TF32 everywhere, though some kernels make no use of it.
    return IN_TF32.name if ran_in is IN_FP32 and RECIPES[chosen.plan.recipe].scheme is IN_TF32 else ran_in.name
