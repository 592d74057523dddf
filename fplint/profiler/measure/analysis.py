"""The layers on one batch: their matmuls' local errors, the tensor cores' corrections, and their sensitivities."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from fplint.domain.gpus import Gpu
from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST
from fplint.domain.results import Matmul, Role
from fplint.domain.schemes import (
    IN_FP32,
    IN_TF32,
    Scheme,
)
from fplint.numerics.bounds import probable_bound, worst_case_bound
from fplint.profiler.capture.graph import Trace, info
from fplint.profiler.measure.adjoint import Probes
from fplint.profiler.measure.corrections import Corrections, Group, Sampler
from fplint.profiler.measure.eligibility import Refusals, refusals_of
from fplint.profiler.measure.local import Local, LocalErrors
from fplint.profiler.measure.reference import Reference, reference_of, trace_of
from fplint.profiler.measure.sensitivity import Sensitivity, SensitivityEstimator, role_of
from fplint.profiler.measure.trial import Runner
from fplint.profiler.options import Options
from fplint.profiler.ranks import Ranks
from fplint.profiler.subject import Batch
from fplint.profiler.task import Task


@dataclass(frozen=True)
class LayerAnalysis:
    reference: Reference
    matmuls: Mapping[str, tuple[Matmul, ...]]  # by layer
    corrections: Corrections
    sensitivity: Sensitivity
    refusals: Refusals


def analyse_layers(task: Task, batch: Batch, options: Options, ranks: Ranks, share: slice) -> LayerAnalysis:
    """Measure each layer's errors and sensitivity on one batch. `share` is this batch's share of the probes."""
    schemes, gpu = options.schemes, options.gpu
    ranks.announce("running each matmul in each format")
    trace = trace_of(task, batch)
    refusals = refusals_of(task.subject.model, trace, schemes)
    local, sampler = LocalErrors(schemes, refusals, gpu, keep_tensors=not options.exact), Sampler(schemes, gpu)
    reference = reference_of(task, batch, (local, sampler), trace)
    corrections = sampler.corrections(local.measured)
    alone = _real_run_error(Runner(task, gpu, corrections=corrections), reference)
    estimator = SensitivityEstimator(reference, local, schemes, gpu, corrections, ranks, alone)
    probes = Probes.chosen(trace, reference.error_norm, schemes, share)
    sensitivity = estimator.exact() if options.exact else estimator.estimate(probes)
    rows = {
        layer: tuple(
            _report_row(op, role, group, calls, local.measured, corrections, sampler.concentration(group), gpu)
            for (op, role, group), calls in _grouped(reference.trace, nodes, local.measured).items()
        )
        for layer, nodes in reference.trace.layers.items()
    }
    return LayerAnalysis(reference, rows, corrections, sensitivity, refusals)


def _real_run_error(runner: Runner, reference: Reference) -> Callable[[Sequence[str], Scheme], float]:
    def error(layers: Sequence[str], scheme: Scheme) -> float:
        overrides = dict.fromkeys(reference.trace.layers, IN_FP32.name) | dict.fromkeys(layers, scheme.name)
        return runner.try_plan(Plan(HIGHEST.name, overrides), reference).run.error

    return error


def _grouped(
    trace: Trace, nodes: Sequence[fx.Node], measured: Mapping[fx.Node, Local]
) -> Mapping[tuple[str, Role, Group], list[fx.Node]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[info(node).name, role_of(trace, node), Group(info(node).site, measured[node].terms)].append(node)
    return groups


def _report_row(
    op: str,
    role: Role,
    group: Group,
    nodes: Sequence[fx.Node],
    measured: Mapping[fx.Node, Local],
    corrections: Corrections,
    concentration: float,
    gpu: Gpu,
) -> Matmul:
    calls, matmul = [measured[node] for node in nodes], info(nodes[0]).matmul
    assert matmul
    size = math.hypot(*(call.norm for call in calls))
    terms = group.terms + (matmul.bias is not None)

    def relative(norms: Sequence[float]) -> float:
        total = math.hypot(*norms)
        return total / size if size else (math.inf if total else 0.0)

    errors: dict[str, float] = {}
    probable: dict[str, float] = {}
    worst: dict[str, float] = {}
    for scheme in calls[0].errors:
        correction = corrections.get((group, scheme))
        errors[scheme.name] = relative([call.errors[scheme] for call in calls]) * (
            correction.factor if correction else 1
        )
        if scheme.is_low_bit:  # the bounds are for roundings that are relative to each value
            continue
        runs_in = IN_FP32 if scheme is IN_TF32 and not matmul.uses_tf32 else scheme
        factors = probable_bound(terms, runs_in, gpu, concentration), worst_case_bound(terms, runs_in, gpu)
        for bounds, factor in zip((probable, worst), factors, strict=True):
            bound = relative([factor * call.magnitudes[scheme] + call.floors[scheme] for call in calls])
            bounds[scheme.name] = bound if errors[scheme.name] < math.inf else math.inf  # no bound covers an overflow
    return Matmul(
        op=op,
        role=role,
        file=group.site.file,
        line=group.site.line,
        calls=len(calls),
        terms=group.terms,
        flops=sum(info(node).flops for node in nodes),
        condition=relative([call.magnitudes[IN_FP32] for call in calls]),
        local_error=errors,
        probable_bound=probable,
        worst_case_bound=worst,
    )
