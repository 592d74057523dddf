"""Write what every view of a profile says: the answer, the code to paste, and how numbers and layers are spelt."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from fplint.domain.gpus import GPUS
from fplint.domain.hazards import REQUIRED_HEADROOM, Hazard
from fplint.domain.plans import WIDE, Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.results import Layer, Outcome, Profile
from fplint.domain.schemes import SCHEMES
from fplint.report.plain import quoted
from fplint.report.profile import torchao_code, training_words

PLAN, TODAY = "the plan", "today"
_AS_FAST = 1.03


def error(value: float | None) -> str:
    """Format an error as 2.9e-4."""
    if value is None:
        return "-"
    if not math.isfinite(value):
        return "inf"
    return re.sub(r"e\+?(-?)0?(?=\d)", r"e\1", f"{value:.1e}") if value else "0"


def times(value: float | None) -> str:
    return "-" if value is None else f"{value:.{2 if value < 0.95 else 1 if value < 99.5 else 0}f}x"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def score(value: float | None) -> str:
    return "-" if value is None else "NaN" if math.isnan(value) else f"{value:z.4g}"


def size(count_of_bytes: int | None) -> str:
    if count_of_bytes is None:
        return "-"
    unit, scale = next((each for each in (("GB", 1e9), ("MB", 1e6)) if count_of_bytes >= each[1]), ("kB", 1e3))
    number = count_of_bytes / scale
    return f"{number:.{0 if number >= 100 else 1 if number >= 10 else 2}f} {unit}"


def layer_name(name: str) -> str:
    return name or "(root)"


def path(file: str) -> str:
    """Return the path relative to the working directory, if it lies below it."""
    given = Path(file)
    return str(given.relative_to(Path.cwd())) if given.is_relative_to(Path.cwd()) else file


def place(file: str | None, line: int | None) -> str:
    return "" if file is None else f"{Path(file).name}:{line}"


def folded(names: Iterable[str]) -> list[str]:
    """Join the names of layers that differ in their first number, as in `block.{3,5-7}.wo`."""
    groups: dict[tuple[str, str], list[int]] = {}
    for name in names:
        if match := re.fullmatch(r"(.*?(?:^|\.))(0|[1-9][0-9]*)((?:\..*)?)", name, re.DOTALL):
            groups.setdefault((match[1], match[3]), []).append(int(match[2]))
        else:
            groups[layer_name(name), ""] = []
    return [f"{before}{_runs(sorted(set(numbers)))}{after}" for (before, after), numbers in groups.items()]


def _runs(numbers: Sequence[int]) -> str:
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    runs = [str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True)]
    return "{" + ",".join(runs if len(runs) <= 8 else [*runs[:6], "...", runs[-1]]) + "}"


def plan_name(plan: Plan) -> str:
    sizes = Counter(scheme.name for scheme in plan.low_bit.values())
    parts = [f"{count(number, 'layer')} in {name}" for name, number in sizes.most_common()]
    if others := len(plan.overrides) - len(plan.low_bit):
        parts.append(count(others, "other override" if sizes else "override"))
    listed = " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))
    return f"{plan.recipe} with {listed}" if parts else plan.recipe


def answer(profile: Profile) -> str:
    """Give the verdict in a few sentences."""
    return f"{headline(profile)} {qualifier(profile)}"


def headline(profile: Profile) -> str:
    today = profile.current and profile.current.outcome
    if today and today.verdict != "within budget":
        return f"What you run today {_predicate(today, profile.budget)}. {_about_the_plan(profile)}"
    is_other_advice = profile.plan.meets_budget and not profile.checked and today != profile.outcome
    if today and is_other_advice and _merit(today, profile) * _AS_FAST >= (_merit(profile.outcome, profile) or 1):
        good = "small" if profile.optimize == "memory" else "fast"
        return f"Keep what you run today: it is within budget, and as {good} as the plan ({plan_name(profile.plan)})."
    return _about_the_plan(profile)


def _merit(outcome: Outcome, profile: Profile) -> float:
    return 1 / (outcome.weight_bytes or 1) if profile.optimize == "memory" else outcome.speedup or 0


def qualifier(profile: Profile) -> str:
    """Say what the verdict covers."""
    if profile.training:
        steps = max((len(curve.losses) for curve in profile.training.curves.values()), default=0)
        span = f"for {count(steps, 'step')} from these weights" if steps else "at these weights, not later in the run"
        return f"{training_words.answer(profile)} This covers training on these batches, {span}."
    if (profile.plan.judged_with or {}).get("train"):
        return "This covers the gradient on these batches, at these weights."
    if profile.scoring:
        return "This covers inference, with these weights, as far as the score and its data can tell."
    hint = ": if this script trains, add --train" if profile.current_recipe else ""
    return f"This covers inference, with these weights and inputs{hint}."


def _predicate(outcome: Outcome, budget: float) -> str:
    if outcome.failure:
        return f"fails to run: {outcome.failure.rstrip('.')}"
    if outcome.verdict == "over budget" and outcome.reason:
        return f"lowers the score by {score(outcome.drop)}, which is more than is allowed"
    verb = {"loses updates": "", "low headroom": "has "}.get(outcome.verdict, "is ")
    return verb + verdict(outcome, budget)


def _about_the_plan(profile: Profile) -> str:
    plan, outcome = profile.plan, profile.outcome
    if profile.checked:
        state = "still holds" if plan.meets_budget else f"no longer holds: it {_predicate(outcome, profile.budget)}"
        return f"The plan ({plan_name(plan)}) {state}."
    if not plan.meets_budget:
        return _without_a_plan(profile)
    everything = [
        *profile.recipes.values(),
        *profile.uniform.values(),
        *([profile.current.outcome] if profile.current else []),
    ]
    if (
        len(profile.recipes) > 1
        and not profile.training
        and all(each.verdict == "within budget" for each in everything)
    ):
        is_whole_story = not (profile.current and profile.current.stored)  # those may have been damaged earlier
        opening = "All of this is safe: every" if is_whole_story else "Every"
        return f"{opening} recipe is within budget. Use {plan_name(plan)}."
    if plan.recipe == HIGHEST.name and not plan.overrides:
        is_there = not profile.current or profile.current.outcome == profile.recipes[HIGHEST.name]
        better = "smaller" if profile.optimize == "memory" else "faster"
        return f"{'Stay with' if is_there else 'Use'} highest (FP32): nothing {better} is within budget."
    return f"Use {plan_name(plan)}."


def _without_a_plan(profile: Profile) -> str:
    outcome, fp64 = profile.outcome, profile.fp64
    if outcome.verdict == "over budget" and not outcome.reason:
        problem = f"FP32 itself misses your budget here ({error(outcome.error)} against {error(profile.budget)})"
    else:
        how = outcome.failure or outcome.reason or verdict(outcome, profile.budget)
        problem = f"FP32 itself {'fails' if outcome.failure else 'is unsafe'} here ({how.rstrip('.')})"
    if profile.scoring:
        return f"{problem}."
    if fp64 is None or fp64.verdict == "within budget":
        return f"{problem}: this needs FP64."
    return f"{problem}, and model.double() does not help: {fp64.reason or f'it errs by {error(fp64.error)}'}."


def verdict(outcome: Outcome, budget: float) -> str:
    if outcome.verdict == "over budget" and outcome.reason:
        return "drops too far"
    if outcome.verdict == "over budget":
        return f"{times(outcome.error / budget)} over budget" if outcome.error < 1e3 * budget else "far over budget"
    if outcome.verdict == "low headroom":
        return f"only {times(outcome.headroom)} headroom"
    if outcome.verdict == "fails":
        return "fails to run"
    return f"{outcome.verdict}: {outcome.reason}" if outcome.reason else outcome.verdict


def outcomes(profile: Profile) -> dict[str, Outcome]:
    """Return the rows of the table: the program as it is, the recipes, each uniform scheme, and the plan."""
    today = {TODAY: profile.current.outcome} if profile.current else {}
    uniform = {f"all {name}": outcome for name, outcome in profile.uniform.items()}
    return {**today, **profile.recipes, **uniform, **({PLAN: profile.outcome} if chosen(profile) == PLAN else {})}


def chosen(profile: Profile) -> str:
    plan = profile.plan
    if plan.recipe in profile.recipes and not plan.overrides:
        return plan.recipe
    return next((f"all {name}" for name, outcome in profile.uniform.items() if outcome == profile.outcome), PLAN)


def plan_facts(profile: Profile) -> str:
    """Say how the plan fared when it was run."""
    outcome = profile.outcome
    if outcome.failure:
        return f"It fails to run: {outcome.failure}"
    speed = "timed" if profile.is_timed else "estimated"
    facts = [
        *([f"score {score(outcome.score)} ({about_the_score(profile)})"] if profile.scoring else []),
        *([f"weights {size(outcome.weight_bytes)} ({about_the_weights(profile)})"] if shows_weights(profile) else []),
        f"error {error(outcome.error)}" + (f" (budget {error(profile.budget)})" if profile.budget < math.inf else ""),
        *([f"{times(outcome.speedup)} the speed of highest ({speed})"] if outcome.speedup else []),
    ]
    if outcome.held_out_error is not None and profile.budget < math.inf:
        facts.append(
            f"error {error(outcome.held_out_error)} on {count(profile.held_out, 'batch')} kept out of planning"
        )
    if outcome.headroom is not None:
        needed = f" ({REQUIRED_HEADROOM:.0f}x is needed)" if outcome.headroom < REQUIRED_HEADROOM else ""
        facts.append(f"fp16 headroom {times(outcome.headroom)} under 65,504{needed}")
    if outcome.top1_agreement is not None:
        facts.append(f"top-1 agreement {outcome.top1_agreement:.1%}")
    if outcome.metric is not None:
        facts.append(f"your metric {outcome.metric:.4g} (FP64: {profile.reference_metric:.4g})")
    return "; ".join(facts) + "."


def about_the_score(profile: Profile) -> str:
    assert profile.scoring
    return f"FP32: {score(profile.scoring.baseline)}, and it may drop by {score(profile.scoring.max_drop)}"


def shows_weights(profile: Profile) -> bool:
    return profile.optimize == "memory" or any(each.held_bytes for each in outcomes(profile).values())


def about_the_weights(profile: Profile) -> str:
    return f"FP32: {size(profile.recipes[HIGHEST.name].weight_bytes)}"


def formats(profile: Profile) -> list[str]:
    """Return the schemes that some layer has a sensitivity for."""
    return [name for name in SCHEMES if any(name in layer.sensitivity for layer in profile.layers)]


def basis(profile: Profile) -> str:
    """Say what the errors are errors of, and how they were measured."""
    how = "on the GPU" if profile.execution == "native" else f"on the CPU, emulating the {GPUS[profile.gpu].label}"
    batches = "one batch" if profile.batches == 1 else f"the worst of {profile.batches} batches"
    return f"Error is the relative L2 error of {profile.judged} against FP64, on {batches}, measured {how}."


def memory(outcome: Outcome, profile: Profile) -> float | None:
    """Return the size of the weights and peak activations, as a share of that under `highest`."""
    base = profile.recipes[HIGHEST.name]
    total = (base.weight_bytes or 0) + (base.activation_bytes or 0)
    if outcome.weight_bytes is None or outcome.activation_bytes is None or not total:
        return None
    return (outcome.weight_bytes + outcome.activation_bytes) / total


def code(profile: Profile, saved_as: str | None = None) -> list[str]:
    """Return the lines to paste."""
    if profile.checked:
        return []
    if not profile.plan.meets_budget:
        helps = profile.fp64 and profile.fp64.verdict == "within budget" and not profile.from_fp64
        return ["model = model.double()  # and cast floating inputs likewise"] if helps else []
    return [*_undoing_today(profile), *(torchao_code.lines(profile) or _for_plan(profile, saved_as))]


def _undoing_today(profile: Profile) -> Iterator[str]:
    """Yield the lines that bring the program to the state that every recipe starts from."""
    plan, current = profile.plan, profile.current
    kind = RECIPES[plan.recipe].kind
    if current and current.autocast and (kind != "autocast" or plan.overrides):
        yield "# First take out your own autocast."
    if profile.from_fp64 or plan.widen_to_fp32:
        yield "model = model.float()  # and cast floating inputs likewise"
    has_fp32_matmuls = any(layer.recommended == "fp32" and not plan.override_of(layer.name) for layer in profile.layers)
    if current and current.flag != HIGHEST.name and kind != "flag" and has_fp32_matmuls:
        yield 'torch.set_float32_matmul_precision("highest")'


def _for_plan(profile: Profile, saved_as: str | None) -> list[str]:
    plan, recipe = profile.plan, RECIPES[profile.plan.recipe]
    dtype = f"torch.{recipe.format.dtype}"
    if profile.training or plan.overrides:
        return [*_applying(plan, saved_as), *training_words.code(profile)]
    if recipe.kind == "flag":
        return [f'torch.set_float32_matmul_precision("{recipe.name}")']
    if recipe.kind == "cast":
        return [f"model = model.to({dtype})  # and cast floating inputs likewise"]
    return [f'with torch.autocast("cuda", dtype={dtype}):', "    output = model(*inputs)"]


def _applying(plan: Plan, saved_as: str | None) -> list[str]:
    if not plan.overrides:
        return []
    if saved_as is not None:
        return ["import fplint", f"model = fplint.apply(model, {quoted(saved_as)})"]
    entries = [f'    {quoted(layer)}: "{fmt}",' for layer, fmt in plan.overrides.items()]
    opening = f'model = fplint.apply(model, {{"recipe": "{plan.recipe}", "overrides": {{'
    return ["import fplint", opening, *entries, "}})"]


def overridden_as(name: str) -> str:
    return "kept wide" if name == WIDE else f"in {name}"


def by_sensitivity(profile: Profile) -> list[Layer]:
    """Sort the layers, the most sensitive first: those that overflow, then by their error in the coarsest format."""
    if not profile.layers:
        return []
    coarsest = min(formats(profile), key=lambda name: SCHEMES[name].coarsest.fraction_bits)
    return sorted(
        profile.layers,
        key=lambda layer: (all(map(math.isfinite, layer.sensitivity.values())), -layer.sensitivity.get(coarsest, 0)),
    )


def hazards_by_line(profile: Profile) -> list[list[Hazard]]:
    """Group the hazards of one kind on one line of source, the worst first."""
    lines: dict[tuple[str, str, int | None], list[Hazard]] = {}
    for hazard in profile.hazards:
        where = hazard.file or re.sub(r"\d[\d,.]*", "", hazard.message)  # with no line, those that read alike
        lines.setdefault((hazard.code, where, hazard.line), []).append(hazard)
    return [sorted(group, key=lambda hazard: -hazard.value) for group in lines.values()]


def hazard_sentence(hazard: Hazard, layers: str = "") -> str:
    return f"{layers or layer_name(hazard.layer)}: {hazard.message} [{', '.join(hazard.recipes)}]"


def some(items: Sequence[str], most: int) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
