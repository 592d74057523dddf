"""A whole profile: capture, reference, sensitivity, recipes, hazards, plan."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.results import Outcome, Profile
from fplint.domain.schemes import (
    IN_FP32,
)
from fplint.domain.training import TrainingResult
from fplint.ops.flags import exact_host
from fplint.ops.state import seeded
from fplint.profiler.capture.graph import info
from fplint.profiler.hazards.findings import find_hazards
from fplint.profiler.isolation import isolated
from fplint.profiler.measure import native
from fplint.profiler.measure.analysis import LayerAnalysis, analyse_layers
from fplint.profiler.measure.corrections import Corrections
from fplint.profiler.measure.judged import describe
from fplint.profiler.measure.layers import forward_ranges, layer_rows, pooled_sensitivity, quantisable_layers
from fplint.profiler.measure.reference import Reference, reference_of
from fplint.profiler.measure.trial import Runner
from fplint.profiler.measure.verify import PlanResult, Verifier
from fplint.profiler.options import DEFAULT_BUDGET, Options
from fplint.profiler.plan.search import Planner
from fplint.profiler.ranks import Ranks
from fplint.profiler.subject import Batch, Subject
from fplint.profiler.task import Task, dtype_for_trials
from fplint.profiler.training import assess, prepare
from fplint.runtime.apply import apply, fingerprint, model_name
from fplint.runtime.emulate.halves import HALVES

_SAME_AS = {"medium": "high"}  # on CUDA
_ANALYSED_BATCHES = 2
_GRADIENT_BATCHES = 2  # each keeps a whole gradient in FP64
_FP32_MATTERS = 1e-4  # to budgets under this


def run_profile(subject: Subject, options: Options, ranks: Ranks, fit: Callable[[Subject, bool], Subject]) -> Profile:
    """Profile the subject. `fit` is given it at full precision, and whether it trains, and may cut its batches."""
    with _at_full_precision(subject, options.train) as widened:
        ranks.announce("sizing the batch")
        return _profile(Task(fit(widened, options.train), options.train, options.logits), options, ranks)


@contextmanager
def _at_full_precision(subject: Subject, train: bool) -> Iterator[Subject]:
    """Yield the subject in true FP32, whatever mode torch and the model are in and however narrow the weights."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager"),
        exact_host(),
        seeded(),
        isolated(subject.model, train=train) as model,
    ):
        weights = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.dtype in HALVES]
        for tensor in weights:
            tensor.data = tensor.data.float()
        if weights or any(tensor.dtype in HALVES for batch in subject.batches for tensor in batch.tensors()):
            note = f"The 16-bit {'weights' if weights else 'inputs'} were widened to FP32, and are taken as exact."
            batches = tuple(batch.map(_widened) for batch in subject.batches)
            subject = replace(subject, batches=batches, assumptions=(*subject.assumptions, note))
        yield _on_its_device(subject)


def _on_its_device(subject: Subject) -> Subject:
    """Move the batches to the model's device. Inputs from the command line are on the CPU."""
    devices = {weight.device for weight in subject.model.parameters()}
    if len(devices) != 1 or not all(tensor.is_cpu for batch in subject.batches for tensor in batch.tensors()):
        return subject
    (device,) = devices
    return replace(subject, batches=tuple(batch.map(lambda tensor: tensor.to(device)) for batch in subject.batches))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float().requires_grad_(tensor.requires_grad) if tensor.dtype in HALVES else tensor


def _profile(task: Task, options: Options, ranks: Ranks) -> Profile:
    subject, gpu = task.subject, options.gpu
    if options.check:
        with isolated(subject.model) as model:
            apply(model, options.check)  # refuses a plan for another model before the work starts
    prepared = prepare(task, options, ranks) if options.train else None
    task, budget = (prepared.task, prepared.budget) if prepared else (task, options.budget or DEFAULT_BUDGET)

    batches = subject.batches[:_GRADIENT_BATCHES] if options.train else subject.batches
    planned_on = math.ceil(len(batches) / 2)
    analyses, references = _analyse(task, batches, planned_on, options, ranks)
    runner = Runner(task, gpu, corrections=_corrections(analyses, budget), metric=options.metric)
    verifier, notes = _verifier(runner, references, planned_on, ranks, options.local_gpu)
    recipes = _try_recipes(verifier, options)
    if options.check:
        chosen = verifier.verify([options.check], "checking the plan")[0]
    else:
        chosen = _search(verifier, recipes, analyses, budget, options)

    baseline = recipes[HIGHEST.name]
    outcome = chosen.outcome(budget, baseline)
    results = recipes | ({"the plan": chosen} if chosen.plan.overrides else {})
    runs = {name: (RECIPES[each.plan.recipe], [trial.run for trial in each.trials]) for name, each in results.items()}
    metrics = [verifier.runner.reference_metric(each) or 0.0 for each in references] if options.metric else []
    outcomes = {name: each.outcome(budget, baseline) for name, each in recipes.items()}
    training = assess(prepared, verifier.runner, chosen.plan, outcomes, options, ranks) if prepared else None
    return Profile(
        model=subject.name,
        gpu=gpu.name,
        execution="native" if verifier.runner.native else "emulated",
        budget=budget,
        method=max((each.sensitivity.method for each in analyses), key=("adjoint", "direct", "exact").index),
        judged="the gradient" if prepared else describe(references[0].error_norm.judged),
        batches=len(references),
        held_out=len(references) - planned_on,
        recipes={name: _with_updates(name, each, training) for name, each in outcomes.items()},
        plan=Plan(
            recipe=chosen.plan.recipe,
            overrides=chosen.plan.overrides,
            error=outcome.error,
            speedup=outcome.speedup,
            meets_budget=outcome.verdict == "within budget",
            budget=budget,
            gpu=gpu.name,
            model=model_name(subject.model),
            fingerprint=fingerprint(subject.model),
        ),
        outcome=outcome,
        layers=layer_rows(analyses, forward_ranges(references), chosen),
        hazards=find_hazards([each.values for each in references], runs, budget),
        uncovered=tuple(dict.fromkeys(op for each in references for op in each.trace.uncovered)),
        warnings=subject.warnings,
        notes=(
            *subject.assumptions,
            *(prepared.notes if prepared else ()),
            *notes,
            *_caveats(analyses, references, options),
        ),
        current_recipe=subject.current_recipe,
        current_detail=subject.current_detail,
        reference_metric=sum(metrics) / len(metrics) if metrics else None,
        checked=options.check is not None,
        from_fp64=dtype_for_trials(subject.model, batches[0]) is not None,
        training=training,
    )


def _with_updates(recipe: str, outcome: Outcome, training: TrainingResult | None) -> Outcome:
    """Lower a cast recipe's verdict if its 16-bit weights cannot take the updates, however good its gradient."""
    if training is None or RECIPES[recipe].kind != "cast" or outcome.verdict != "within budget":
        return outcome
    if any(each.kind == "epsilon" and recipe in each.formats for each in training.cautions):
        return replace(outcome, verdict="unsafe")
    return outcome if training.verdicts[recipe] == "keeps" else replace(outcome, verdict="loses updates")


def _analyse(
    task: Task, batches: Sequence[Batch], planned_on: int, options: Options, ranks: Ranks
) -> tuple[list[LayerAnalysis], list[Reference]]:
    """Return an analysis of the layers on the first few batches, which share the probes, and every reference."""
    count = min(planned_on, _ANALYSED_BATCHES)
    analyses = [
        analyse_layers(task, batches[place], options, ranks, slice(place, None, count)) for place in range(count)
    ]
    ranks.announce("running the other batches in FP64")
    references = [*(each.reference for each in analyses), *(reference_of(task, batch) for batch in batches[count:])]
    return analyses, references


def _corrections(analyses: Sequence[LayerAnalysis], budget: float) -> Corrections:
    """Pick the corrections for whole runs. FP32's rest on a guessed order of summation, so need a tight budget."""
    found = {key: correction for each in reversed(analyses) for key, correction in each.corrections.items()}
    return {key: value for key, value in found.items() if key[1] is not IN_FP32 or budget < _FP32_MATTERS}


def _search(
    verifier: Verifier,
    recipes: Mapping[str, PlanResult],
    analyses: Sequence[LayerAnalysis],
    budget: float,
    options: Options,
) -> PlanResult:
    planner = Planner(
        pooled_sensitivity(analyses),
        {layer: seen.peak for layer, seen in forward_ranges(verifier.references).items()},
        quantisable_layers(analyses[0].reference.trace),
        options.schemes,
        options.gpu,
        budget,
        lambda plan: verifier.verify([plan], "verifying a plan")[0],
    )
    # A cast model trains in 16-bit storage, which a gradient's error says nothing about.
    left_out = {*_SAME_AS, *(name for name in recipes if options.train and RECIPES[name].kind == "cast")}
    return planner.search({name: each for name, each in recipes.items() if name not in left_out})


def _verifier(
    runner: Runner, references: Sequence[Reference], planned_on: int, ranks: Ranks, local_gpu: str
) -> tuple[Verifier, list[str]]:
    emulated = Verifier(runner, references, planned_on, ranks)
    if not local_gpu:
        return emulated, []
    on_gpu = replace(runner, native=True)
    if reason := native.why_not_native(local_gpu, on_gpu, references[0]):
        return emulated, [f"Emulated, since {reason}."]
    timer, copies = native.timer(on_gpu, references[0])
    note = f"Speed-ups were timed on {'the batch' if copies == 1 else f'{copies} copies of the batch at once'}."
    return Verifier(on_gpu, references, planned_on, ranks, timer), [note]


def _try_recipes(verifier: Verifier, options: Options) -> dict[str, PlanResult]:
    found = {HIGHEST.name: verifier.verify([Plan(HIGHEST.name)], "running the recipes", must_run=True)[0]}
    names = [
        name for name, recipe in RECIPES.items() if recipe.scheme in options.schemes and recipe.scheme is not IN_FP32
    ]
    distinct = [name for name in names if name not in _SAME_AS]
    found |= zip(distinct, verifier.verify([Plan(name) for name in distinct], "running the recipes"), strict=True)
    return {name: found[_SAME_AS.get(name, name)] for name in (HIGHEST.name, *names)}


def _caveats(analyses: Sequence[LayerAnalysis], references: Sequence[Reference], options: Options) -> Iterator[str]:
    if options.lacking:
        yield f"The {options.gpu.label} has no {' or '.join(scheme.name for scheme in options.lacking)}."
    if reason := next((each.sensitivity.why_direct for each in analyses if each.sensitivity.why_direct), ""):
        yield f"Every layer was measured directly, since first-order estimates do not hold here: {reason}."
    trace = references[0].trace
    if own := next((info(node) for node in trace.steps if info(node).dtype in HALVES), None):
        yield f"The model's own code rounds to {own.dtype} under every recipe, first at {own.site}."
    if ops := sorted({op for each in references for op in each.unpromoted}):
        yield f"The reference is not FP64 throughout: {', '.join(ops)} ran at the model's own precision."
