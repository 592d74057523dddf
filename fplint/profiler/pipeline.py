"""A whole profile: capture, reference, sensitivity, recipes, hazards, plan."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch

from fplint.domain.errors import FplintError
from fplint.domain.formats import FP16, FP64, TF32
from fplint.domain.hazards import Hazard
from fplint.domain.plans import JUDGED_WITH, Plan
from fplint.domain.recipes import HIGHEST, RECIPES, Recipe
from fplint.domain.results import Current, Outcome, Profile
from fplint.domain.schemes import IN_FP32
from fplint.domain.training import TrainingResult
from fplint.profiler.capture.graph import info
from fplint.profiler.deciding import Decider
from fplint.profiler.explaining import Explanations
from fplint.profiler.hazards.findings import find_hazards, near_ties
from fplint.profiler.isolation import isolated
from fplint.profiler.measure import native
from fplint.profiler.measure.analysis import LayerAnalysis, analyse_layers
from fplint.profiler.measure.corrections import Corrections
from fplint.profiler.measure.fp64 import try_fp64
from fplint.profiler.measure.judged import describe
from fplint.profiler.measure.layers import forward_ranges, layer_rows
from fplint.profiler.measure.reference import Reference, reference_of
from fplint.profiler.measure.scores import Scorer, baseline_scores
from fplint.profiler.measure.trial import Runner
from fplint.profiler.measure.verify import PlanResult, Verifier
from fplint.profiler.options import DEFAULT_BUDGET, TODAY, Options
from fplint.profiler.plan.starts import frequency_holders
from fplint.profiler.quantised import how_they_ran, not_reached, quantisation_of
from fplint.profiler.ranks import Ranks
from fplint.profiler.subject import Batch, Subject, Today
from fplint.profiler.task import Task
from fplint.profiler.training import TrainingJudge, assess, prepare
from fplint.profiler.training.lost import NoFiniteStep
from fplint.profiler.training.verdicts import PLAN
from fplint.profiler.widening import at_full_precision
from fplint.runtime.apply import fingerprint, model_name, put_under_plan
from fplint.runtime.apply.quantising import INSTALL, has_torchao

_ANALYSED_BATCHES = 2
_GRADIENT_BATCHES = 2  # each keeps a whole gradient in FP64
_SCORED_BATCHES = 3  # where a score judges plans, batches only order the layers
_UNNOTICED = 0.03  # an error of the output that a score should notice
_FP32_MATTERS = 1e-4  # to budgets under this


def run_profile(subject: Subject, options: Options, ranks: Ranks, fit: Callable[[Subject, bool], Subject]) -> Profile:
    """Profile the subject. `fit` is given it at full precision, and whether it trains, and may cut its batches."""
    subject = replace(subject, keeps_batches=bool(options.max_batches))
    with _less_collection(), at_full_precision(subject, options.train) as widened:
        ranks.announce("sizing the batch")
        return _profile(Task(fit(widened, options.train), options.train, options.logits), options, ranks)


@contextmanager
def _less_collection() -> Iterator[None]:
    """Keep the garbage collector from walking torch, Transformers and the graphs again and again as those grow."""
    with ExitStack() as stack:
        if not gc.get_freeze_count():  # otherwise the caller has frozen some, which must stay so
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(10 * gc.get_threshold()[0])
        yield


def _profile(task: Task, options: Options, ranks: Ranks) -> Profile:
    subject, gpu = task.subject, options.gpu
    if options.explain == TODAY and not subject.today:
        raise FplintError(f"nothing shows how {subject.name} runs today: explain a recipe, such as highest or bf16")
    if options.check:
        with isolated(subject.model) as model:
            put_under_plan(model, options.check, is_trial=True)  # refuses a plan for another model before the work
        if lacking := [each.name for each in options.check.low_bit.values() if not each.runs_on(gpu)]:
            raise FplintError(f"the {gpu.label} has no {lacking[0]}, which the plan uses")
        if options.check.low_bit and RECIPES[options.check.recipe].format is FP16 and not has_torchao():
            raise FplintError(f"only torchao shows whether its low-bit sums overflow fp16: {INSTALL}")
    baselines = _baseline_scores(task, options, ranks)
    prepared = prepare(task, options, ranks) if options.train else None
    budget = options.budget or (math.inf if options.scorer else DEFAULT_BUDGET)
    task, budget = (prepared.task, prepared.budget) if prepared else (task, budget)

    most = _GRADIENT_BATCHES if options.train else _SCORED_BATCHES if budget == math.inf else None
    batches = subject.batches[: options.max_batches if subject.keeps_batches else most]
    planned_on = math.ceil(len(batches) / 2)
    analyses, references = _analyse(task, batches, planned_on, options, ranks)
    # What low-bit weights save depends on the batch, so it cannot be taken to be large.
    batch_size = options.batch_size or ((subject.full_batch or subject.samples) if options.low_bit else None)
    corrections = _corrections(analyses, budget)
    runner = Runner(task, gpu, corrections=corrections, metric=options.metric, budget=budget, batch_size=batch_size)
    verifier, notes = _verifier(runner, references, planned_on, ranks, options.local_gpu)
    verifier = replace(verifier, max_drop=options.max_drop)
    scorer = Scorer(options.scorer, options.max_drop or 0.0, baselines, verifier) if options.scorer else None
    if prepared and (failure := next(filter(None, (each.fp32_failure for each in references)), "")):
        raise FplintError(
            f"the gradient of {subject.name} is finite in FP64 but not in FP32, so no step can be taken. {failure}"
            "Make that formula stable, and profile again."
        )
    try:
        training = assess(prepared, verifier.runner, options, ranks, references[0].trace.work) if prepared else None
    except NoFiniteStep:
        if verifier.verify([Plan(HIGHEST.name)], "running the recipes")[0].judge(budget).verdict != "unsafe":
            raise
        training, notes = None, [*notes, "No step is finite even with FP32 weights, so updates were not judged."]

    decider = Decider(verifier, options, budget, training, scorer)
    recipes = decider.recipes()
    explanations = Explanations(verifier, recipes, budget, options.explain)
    if options.check:
        chosen = decider.checked(options.check)
    else:
        chosen = decider.search(recipes, analyses, {} if scorer else explanations.wide_modules())
    today = decider.today(subject.today, decider.judged(recipes)) if subject.today else None
    recipes = decider.judged(recipes)
    as_today = (decider.verifier_of(subject.today), today) if today and subject.today else None
    baseline = recipes[HIGHEST.name]
    outcome = chosen.outcome(budget, baseline)

    results = {name: (RECIPES[each.plan.recipe], each) for name, each in recipes.items()}
    if chosen.plan.overrides or chosen.plan.recipe not in recipes:
        results[PLAN] = RECIPES[chosen.plan.recipe], chosen
    if today and subject.today:
        results[TODAY] = _nearest_recipe(subject.today, today), today
    metrics = [verifier.runner.reference_metric(each) or 0.0 for each in references] if options.metric else []
    return Profile(
        model=subject.name,
        gpu=gpu.name,
        execution="native" if verifier.runner.native else "emulated",
        budget=budget,
        method=max((each.sensitivity.method for each in analyses), key=("adjoint", "direct", "exact").index),
        judged="the gradient" if prepared else describe(references[0].error_norm.judged),
        batches=len(references),
        held_out=len(references) - planned_on,
        recipes={name: each.outcome(budget, baseline) for name, each in recipes.items()},
        plan=_recorded(chosen.plan, outcome, subject, options, budget),
        outcome=outcome,
        layers=layer_rows(analyses, forward_ranges(references), chosen),
        hazards=_hazards(references, results, budget),
        uncovered=tuple(dict.fromkeys(op for each in references for op in each.trace.uncovered)),
        warnings=subject.warnings,
        notes=(
            *subject.assumptions,
            *notes,
            *how_they_ran(options.low_bit, torch.device("cuda" if verifier.runner.native else "cpu")),
            *(not_reached(subject.model, analyses[0].reference.trace) if options.low_bit else ()),
            *(_about_the_score(scorer) if scorer else ()),
            *_caveats(references, options),
        ),
        details=(
            *(prepared.notes if prepared else ()),
            *(_about_the_plan(chosen, references[0], subject) if chosen.holds(budget) else ()),
            *_details(subject, analyses, references, options),
        ),
        asked=tuple(each.name for each in options.named),
        explained=options.explain,
        current_recipe=subject.current_recipe,
        current_detail=subject.current_detail,
        reference_metric=sum(metrics) / len(metrics) if metrics else None,
        checked=options.check is not None,
        from_fp64=decider.is_fp64,
        training=_with_curves(training, chosen.plan) if training else None,
        current=_current(subject, subject.today, today.outcome(budget, baseline)) if today and subject.today else None,
        fp64=None if chosen.holds(budget) or options.check or scorer else try_fp64(verifier, budget),
        blame=explanations.report(as_today, by_default=not options.check),
        uniform={name: each.outcome(budget, baseline) for name, each in decider.judged(decider.uniform).items()},
        scoring=scorer.summary(options.evaluate or "") if scorer else None,
        optimize=options.optimize,
        batch_size=batch_size,
        expected_seconds=subject.expected_seconds,
        quantisation=quantisation_of(chosen.plan, subject.model, frequency_holders(references[0].trace, subject.model)),
    )


def _recorded(plan: Plan, outcome: Outcome, subject: Subject, options: Options, budget: float) -> Plan:
    """Return the plan with what was measured, on which model, and how it was judged."""
    is_cast_whole = RECIPES[plan.recipe].kind == "cast" and len(plan.overrides) == len(plan.low_bit)
    judged_with = {name: getattr(options, name) for name in JUDGED_WITH}
    widens = plan.widen_to_fp32 if options.check else subject.today and subject.today.is_narrow and not is_cast_whole
    return Plan(
        recipe=plan.recipe,
        overrides=plan.overrides,
        error=outcome.error,
        speedup=outcome.speedup,
        meets_budget=outcome.verdict == "within budget",
        budget=budget if budget < math.inf else None,
        gpu=options.gpu.name,
        model=model_name(subject.model),
        fingerprint=fingerprint(subject.model),
        widen_to_fp32=True if widens else None,
        judged_with={name: value for name, value in judged_with.items() if value or (name, value) == ("max_drop", 0)}
        or None,
    )


def _nearest_recipe(today: Today, result: PlanResult) -> Recipe:
    return RECIPES[today.stored if today.stored and not today.autocast else result.plan.recipe]


def _current(subject: Subject, today: Today, outcome: Outcome) -> Current:
    setting = (
        f"{subject.current_recipe} ({subject.current_detail})" if subject.current_recipe else subject.current_detail
    )
    setting = setting or "the model and its inputs in their own dtypes"
    return Current(outcome, setting, today.flag, today.autocast, today.stored)


def _hazards(
    references: Sequence[Reference], results: Mapping[str, tuple[Recipe, PlanResult]], budget: float
) -> tuple[Hazard, ...]:
    """Return the hazards of the runs that are refused. What happens in the others has been found to do no harm."""
    runs = {
        name: (recipe, [trial.run for trial in result.trials])
        for name, (recipe, result) in results.items()
        if not result.may_hold(budget)
    }
    return find_hazards([each.values for each in references], runs, budget)


def _with_curves(judge: TrainingJudge, plan: Plan) -> TrainingResult:
    first = (FP64.name, HIGHEST.name, TODAY, PLAN if plan.overrides else plan.recipe)
    return replace(
        judge.training, curves={name: judge.curves[name] for name in (*first, *judge.curves) if name in judge.curves}
    )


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


def _verifier(
    runner: Runner, references: Sequence[Reference], planned_on: int, ranks: Ranks, local_gpu: str
) -> tuple[Verifier, list[str]]:
    emulated = Verifier(runner, references, planned_on, ranks)
    if not local_gpu:
        return emulated, []
    on_gpu = replace(runner, native=True)
    if reason := native.why_not_native(local_gpu, on_gpu, references[0]):
        return emulated, [f"Emulated, since {reason}."]
    if runner.batch_size:  # the timer picks its own batch, and would time torchao uncompiled
        return Verifier(on_gpu, references, planned_on, ranks), []
    timer, copies = native.timer(on_gpu, references[0])
    note = f"Speed-ups were timed on {'the batch' if copies == 1 else f'{copies} copies of the batch at once'}."
    return Verifier(on_gpu, references, planned_on, ranks, timer), [note]


def _baseline_scores(task: Task, options: Options, ranks: Ranks) -> list[float]:
    """Score the model in FP32 first, so that a faulty `evaluate` is refused before the work starts."""
    if options.scorer is None:
        return []
    runner = Runner(task, options.gpu)
    return ranks.map("scoring the model in FP32", partial(baseline_scores, options.scorer), [runner])[0]


def _about_the_score(scorer: Scorer) -> Iterator[str]:
    if _UNNOTICED < scorer.largest_unnoticed < math.inf:
        yield (
            f"No plan changed the score at all, though one changes the output by {scorer.largest_unnoticed:.0%}. "
            "Check that evaluate uses the model that it is given, on enough data."
        )


def _about_the_plan(chosen: PlanResult, reference: Reference, subject: Subject) -> Iterator[str]:
    """Say what looks like a hazard under the plan and is none, and why it keeps a layer wide that needs no accuracy."""
    run, recipe = chosen.trials[0].run, RECIPES[chosen.plan.recipe]
    for each in run.harmless:
        yield f"Under the plan `{each.op}` at {each.site} gives values too large for fp16, which change nothing."
    if flips := list(near_ties(run, recipe.format)):
        more = f", as do {len(flips) - 1} more" if len(flips) > 1 else ""
        yield f"Under the plan, at {flips[0].site}, {flips[0].message}{more}: too few, or too close, to refuse it."
    if recipe.kind == "cast" and (holders := frequency_holders(reference.trace, subject.model)):
        kept = "The plan keeps them in FP32" if chosen.plan.override_of(holders[0]) else "Keep them in FP32"
        yield (
            f"Casting the whole model also rounds the frequencies in {holders[0] or 'its root'}, whose error "
            f"grows with the position. {kept}, as from_pretrained(dtype=...) does."
        )


def _details(
    subject: Subject, analyses: Sequence[LayerAnalysis], references: Sequence[Reference], options: Options
) -> Iterator[str]:
    if options.train and len(references) < len(subject.batches):
        yield f"The gradient is judged on only {len(references)} of the batches: --max-batches raises that."
    if options.lacking:
        yield f"The {options.gpu.label} has no {' or '.join(scheme.name for scheme in options.lacking)}."
    if direct := next((each.sensitivity for each in analyses if each.sensitivity.why_direct), None):
        how = (
            f"The layers were measured in {direct.groups} groups"
            if direct.groups
            else "Every layer was measured directly"
        )
        each_alone = " --method exact measures each alone." if direct.groups else ""
        yield f"{how}, since first-order estimates do not hold here: {direct.why_direct}.{each_alone}"
    if own := next((info(node) for node in references[0].trace.steps if _is_narrow(info(node).dtype)), None):
        yield f"The model's own code rounds to {own.dtype} under every recipe, first at {own.site}."


def _caveats(references: Sequence[Reference], options: Options) -> Iterator[str]:
    if failure := next((each.fp32_failure for each in references if each.fp32_failure), ""):
        yield f"The result is not finite even in FP32. {failure.strip()}"
    if (rows := references[0].values.single_rows) and options.gpu.has(TF32) and not options.gpu.is_amd:
        yield f"The matmul at {rows[0]} has one row, and so never uses TF32. With a larger batch it can, and errs more."
    if ops := sorted({op for each in references for op in each.unpromoted}):
        yield f"The reference is not FP64 throughout: {', '.join(ops)} ran at the model's own precision."


def _is_narrow(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.is_floating_point and dtype.itemsize < 4
