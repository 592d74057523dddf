"""Each layer's row of the report, from the surveys of the batches used for planning."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

from torch import fx

from fplint.domain.formats import FP32, TF32, Format
from fplint.domain.recipes import RECIPES
from fplint.domain.results import Layer
from fplint.profiler.graph import Trace, info
from fplint.profiler.hazards.values import Range
from fplint.profiler.reference import Reference
from fplint.profiler.sensitivity import Table
from fplint.profiler.survey import Survey
from fplint.profiler.verify import Verified

K = TypeVar("K")


def pooled_sensitivity(surveys: Sequence[Survey]) -> Table:
    """The root mean square over the batches on which each layer ran."""
    tables = [each.sensitivity.table for each in surveys]
    layers = dict.fromkeys(layer for table in tables for layer in table)
    return {layer: _pooled([table[layer] for table in tables if layer in table]) for layer in layers}


def _pooled(rows: Sequence[Mapping[K, float]]) -> dict[K, float]:
    return {key: math.hypot(*(row[key] for row in rows)) / math.sqrt(len(rows)) for key in rows[0]}


def forward_ranges(references: Sequence[Reference]) -> dict[str, Range]:
    ranges: dict[str, Range] = {}
    for reference in references:
        for site, seen in reference.values.ranges.items():
            if not site.backward:
                ranges[site.layer] = ranges.get(site.layer, Range()) | seen
    return ranges


def fits_fp8(trace: Trace) -> set[str]:
    """The layers that FP8 kernels can run: plain matmuls whose right operand's sizes are multiples of 16."""

    def fits(node: fx.Node) -> bool:
        if info(node).name not in ("mm", "addmm") or info(node).fused:
            return False
        return all(size % 16 == 0 for size in info(node.all_input_nodes[-1]).shape or ())

    return {layer for layer, nodes in trace.layers.items() if all(map(fits, nodes))}


def layer_rows(surveys: Sequence[Survey], ranges: Mapping[str, Range], chosen: Verified) -> tuple[Layer, ...]:
    corrected: dict[str, dict[str, float]] = {}
    for each in reversed(surveys):
        for (group, fmt), correction in each.corrections.items():
            factors = corrected.setdefault(group.site.layer, {})
            factors[fmt.name] = max(correction.factor, factors.get(fmt.name, 1.0))
    rows = []
    for name, sensitivity in pooled_sensitivity(surveys).items():
        first = next(each for each in surveys if name in each.matmuls)
        matmuls, seen = first.matmuls[name], ranges.get(name, Range())
        by_role = first.sensitivity.by_role.get(name, {})
        rows.append(
            Layer(
                name=name,
                file=matmuls[0].file,
                line=matmuls[0].line,
                flops=sum(matmul.flops for matmul in matmuls),
                local_error={fmt.name: max(each.local_error[fmt.name] for each in matmuls) for fmt in sensitivity},
                sensitivity=_by_name(sensitivity),
                recommended=_recommended(chosen, name),
                peak=seen.peak,
                rms=seen.rms if seen.rms < math.inf else 0.0,
                matmuls=matmuls,
                corrected=corrected.get(name, {}),
                sensitivity_by_role={role: _by_name(row) for role, row in by_role.items()} if len(by_role) > 1 else {},
            )
        )
    return tuple(rows)


def _by_name(row: Mapping[Format, float]) -> dict[str, float]:
    return {fmt.name: value for fmt, value in row.items()}


def _recommended(chosen: Verified, layer: str) -> str:
    if layer in chosen.plan.overrides:
        return chosen.plan.overrides[layer]
    ran_in = chosen.format_of(layer)
    # The flag permits TF32 everywhere, though some kernels make no use of it.
    return TF32.name if ran_in is FP32 and RECIPES[chosen.plan.recipe].format is TF32 else ran_in.name
