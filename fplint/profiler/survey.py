"""The layers on one batch: their products' local errors, the tensor cores' corrections, and their sensitivities."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from fplint.domain.formats import FP32, TF32, Format
from fplint.domain.gpus import Gpu
from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST
from fplint.domain.results import Matmul, Role
from fplint.numerics.bounds import probable_bound, worst_case_bound
from fplint.profiler.adjoint import probe_count
from fplint.profiler.graph import Trace, info
from fplint.profiler.hardware import Corrections, Group, Sampler
from fplint.profiler.local import Local, LocalErrors
from fplint.profiler.options import Options
from fplint.profiler.reference import Reference, reference_of
from fplint.profiler.sensitivity import Measurer, Sensitivity, role_of
from fplint.profiler.subject import Batch
from fplint.profiler.task import Task
from fplint.profiler.team import Team
from fplint.profiler.trial import Stage


@dataclass(frozen=True)
class Survey:
    reference: Reference
    matmuls: Mapping[str, tuple[Matmul, ...]]  # by layer
    corrections: Corrections
    sensitivity: Sensitivity


def survey(task: Task, batch: Batch, options: Options, team: Team, share: slice) -> Survey:
    """`share` is this batch's share of the probes."""
    formats, gpu = options.formats, options.gpu
    local, sampler = LocalErrors(formats, gpu, keep_tensors=not options.exact), Sampler(formats, gpu)
    team.announce("running each matmul in each format")
    reference = reference_of(task, batch, (local, sampler))
    corrections = sampler.corrections(local.measured)
    alone = _for_real(Stage(task, gpu, corrections=corrections), reference)
    measurer = Measurer(reference, local, formats, gpu, corrections, team, alone)
    sensitivity = measurer.exact() if options.exact else measurer.estimate(range(probe_count(reference.trace))[share])
    matmuls = {
        layer: tuple(
            _matmul(op, role, group, calls, local.measured, corrections, sampler.concentration(group), gpu)
            for (op, role, group), calls in _grouped(reference.trace, nodes, local.measured).items()
        )
        for layer, nodes in reference.trace.layers.items()
    }
    return Survey(reference, matmuls, corrections, sensitivity)


def _for_real(stage: Stage, reference: Reference) -> Callable[[Sequence[str], Format], float]:
    def error(layers: Sequence[str], fmt: Format) -> float:
        overrides = dict.fromkeys(reference.trace.layers, FP32.name) | dict.fromkeys(layers, fmt.name)
        return stage.try_plan(Plan(HIGHEST.name, overrides), reference).error

    return error


def _grouped(
    trace: Trace, nodes: Sequence[fx.Node], measured: Mapping[fx.Node, Local]
) -> Mapping[tuple[str, Role, Group], list[fx.Node]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[info(node).name, role_of(trace, node), Group(info(node).site, measured[node].terms)].append(node)
    return groups


def _matmul(
    op: str,
    role: Role,
    group: Group,
    nodes: Sequence[fx.Node],
    measured: Mapping[fx.Node, Local],
    corrections: Corrections,
    concentration: float,
    gpu: Gpu,
) -> Matmul:
    calls, product = [measured[node] for node in nodes], info(nodes[0]).product
    assert product
    size = math.hypot(*(call.norm for call in calls))
    terms = group.terms + (product.bias is not None)

    def relative(norms: Sequence[float]) -> float:
        total = math.hypot(*norms)
        return total / size if size else (math.inf if total else 0.0)

    errors: dict[str, float] = {}
    probable: dict[str, float] = {}
    worst: dict[str, float] = {}
    for fmt in calls[0].errors:
        correction = corrections.get((group, fmt))
        errors[fmt.name] = relative([call.errors[fmt] for call in calls]) * (correction.factor if correction else 1)
        runs_in = FP32 if fmt is TF32 and not product.uses_tf32 else fmt
        factors = probable_bound(terms, runs_in, gpu, concentration), worst_case_bound(terms, runs_in, gpu)
        for bounds, factor in zip((probable, worst), factors, strict=True):
            bound = relative([factor * call.magnitudes[fmt] + call.floors[fmt] for call in calls])
            bounds[fmt.name] = bound if errors[fmt.name] < math.inf else math.inf  # no bound covers an overflow
    return Matmul(
        op=op,
        role=role,
        file=group.site.file,
        line=group.site.line,
        calls=len(calls),
        terms=group.terms,
        flops=sum(info(node).flops for node in nodes),
        condition=relative([call.magnitudes[FP32] for call in calls]),
        local_error=errors,
        probable_bound=probable,
        worst_case_bound=worst,
    )
