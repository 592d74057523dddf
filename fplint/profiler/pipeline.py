"""A whole profile: capture, reference, sensitivity, recipes, hazards, plan."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from fplint.domain.formats import FP32
from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.results import Profile
from fplint.profiler import native
from fplint.profiler.adjoint import PROBES
from fplint.profiler.borrow import borrowed, seeded
from fplint.profiler.hazards.findings import find_hazards
from fplint.profiler.judge import describe
from fplint.profiler.layers import forward_ranges, layer_rows, pooled_sensitivity
from fplint.profiler.load import has_cuda
from fplint.profiler.options import DEFAULT_BUDGET, Options
from fplint.profiler.plan import Planner
from fplint.profiler.reference import Reference, reference_of
from fplint.profiler.sizing import fit
from fplint.profiler.subject import Subject
from fplint.profiler.survey import Survey, survey
from fplint.profiler.task import Task
from fplint.profiler.team import Team
from fplint.profiler.trial import Stage
from fplint.profiler.verify import Verified, Verifier
from fplint.runtime.apply import apply, fingerprint, model_name
from fplint.runtime.flags import exact_host

_HALVES = (torch.float16, torch.bfloat16)
_SAME_AS = {"medium": "high"}  # on CUDA


def run_profile(subject: Subject, options: Options, team: Team) -> Profile:
    with _at_full_precision(subject, options.train) as widened:
        team.announce("sizing the batch")
        return _profile(Task(fit(widened, options.train), options.train, options.logits), options, team)


@contextmanager
def _at_full_precision(subject: Subject, train: bool) -> Iterator[Subject]:
    """Whatever mode torch and the model are in, and however narrow the weights are."""
    with torch.inference_mode(False), torch.enable_grad(), exact_host(), seeded():
        with borrowed(subject.model, train=train) as model:
            narrow = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.dtype in _HALVES]
            for tensor in narrow:
                tensor.data = tensor.data.float()
            inputs = [tensor for batch in subject.batches for tensor in batch.tensors() if tensor.dtype in _HALVES]
            if narrow or inputs:
                batches = [
                    batch.map(lambda x: x.detach().float() if x.dtype in _HALVES else x) for batch in subject.batches
                ]
                note = f"16-bit {'weights' if narrow else 'inputs'} were widened to FP32; what they had lost is not counted."
                subject = replace(subject, batches=tuple(batches), assumptions=(*subject.assumptions, note))
            yield subject


def _profile(task: Task, options: Options, team: Team) -> Profile:
    subject, gpu = task.subject, options.gpu
    budget = options.budget or DEFAULT_BUDGET
    if options.check:
        with borrowed(subject.model) as model:
            apply(model, options.check)  # refuses a plan for another model before the work starts
    planned_on = math.ceil(len(subject.batches) / 2)
    probes = max(4, PROBES // planned_on)
    surveys = [
        survey(task, batch, options.formats, gpu, team, () if options.exact else range(at * probes, (at + 1) * probes))
        for at, batch in enumerate(subject.batches[:planned_on])
    ]
    team.announce("running the held-out batches in FP64")
    references = [each.reference for each in surveys] + [reference_of(task, b) for b in subject.batches[planned_on:]]
    corrections = {key: value for each in reversed(surveys) for key, value in each.corrections.items()}
    verifier, notes = _verifier(Stage(task, gpu, False, corrections, options.metric), references, planned_on, team)

    recipes = _try_recipes(verifier, options)
    ranges = forward_ranges(references)
    if options.check:
        chosen = verifier.verify([options.check], "checking the plan")[0]
    else:
        planner = Planner(
            pooled_sensitivity(surveys),
            {layer: seen.peak for layer, seen in ranges.items()},
            options.formats,
            gpu,
            budget,
            lambda plan: verifier.verify([plan], "verifying a plan")[0],
        )
        chosen = planner.search({name: each for name, each in recipes.items() if name not in _SAME_AS})

    baseline = recipes[HIGHEST.name]
    outcome = chosen.outcome(budget, baseline)
    runs = {name: each.trials for name, each in recipes.items()}
    runs |= {"the plan": chosen.trials} if chosen.plan.overrides else {}
    metrics = [verifier.stage.reference_metric(each) or 0.0 for each in references] if options.metric else []
    return Profile(
        model=subject.name,
        gpu=gpu.name,
        execution="native" if verifier.stage.native else "emulated",
        budget=budget,
        method=max((each.sensitivity.method for each in surveys), key=("adjoint", "direct", "exact").index),
        judged=describe(references[0].yardstick.judged),
        batches=len(references),
        held_out=len(references) - planned_on,
        recipes={name: each.outcome(budget, baseline) for name, each in recipes.items()},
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
        layers=layer_rows(surveys, ranges, chosen),
        hazards=find_hazards([each.values for each in references], runs, budget),
        uncovered=tuple(dict.fromkeys(op for each in references for op in each.trace.uncovered)),
        warnings=subject.warnings,
        notes=(*subject.assumptions, *notes, *_caveats(surveys, references, options)),
        current_recipe=subject.current_recipe,
        current_detail=subject.current_detail,
        reference_metric=sum(metrics) / len(metrics) if metrics else None,
        checked=options.check is not None,
    )


def _verifier(stage: Stage, references: Sequence[Reference], planned_on: int, team: Team) -> tuple[Verifier, list[str]]:
    emulated = Verifier(stage, references, planned_on, team)
    if not has_cuda():
        return emulated, []
    on_gpu = replace(stage, native=True)
    if reason := native.why_not_native(on_gpu, references[0]):
        return emulated, [f"Emulated, since {reason}."]
    timer, copies = native.timer(on_gpu, references[0])
    note = f"Speed-ups were timed on {'the batch' if copies == 1 else f'{copies} copies of the batch at once'}."
    return Verifier(on_gpu, references, planned_on, team, timer), [note]


def _try_recipes(verifier: Verifier, options: Options) -> dict[str, Verified]:
    found = {HIGHEST.name: verifier.verify([Plan(HIGHEST.name)], "running the recipes", must_run=True)[0]}
    names = [name for name, recipe in RECIPES.items() if recipe.format in options.formats and recipe.format is not FP32]
    distinct = [name for name in names if name not in _SAME_AS]
    found |= zip(distinct, verifier.verify([Plan(name) for name in distinct], "running the recipes"), strict=True)
    return {name: found[_SAME_AS.get(name, name)] for name in (HIGHEST.name, *names)}


def _caveats(surveys: Sequence[Survey], references: Sequence[Reference], options: Options) -> Iterator[str]:
    if options.lacking:
        yield f"The {options.gpu.label} has no {' or '.join(fmt.name for fmt in options.lacking)}."
    if reason := next((each.sensitivity.why_direct for each in surveys if each.sensitivity.why_direct), ""):
        yield f"Every layer was measured directly, since first-order estimates do not hold here: {reason}."
    if ops := sorted({op for each in references for op in each.unpromoted}):
        yield f"The reference is not FP64 throughout: {', '.join(ops)} ran at the model's own precision."
