"""Answer a newcomer's questions in plain sentences: is what I run broken, what should I use, and why.

Every view opens with these. They speak only of what the user runs, is advised, or has asked about.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fplint.domain.blame import Blame
from fplint.domain.formats import FP16
from fplint.domain.gpus import GPUS
from fplint.domain.hazards import Hazard
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.results import OVERFLOWS, Outcome, Profile, Verdict
from fplint.domain.schemes import SCHEMES
from fplint.domain.training import Curve
from fplint.domain.wording import count, listed
from fplint.report.profile import blame_words, training_answers, training_words, words
from fplint.report.profile.words import PLAN, TODAY, label, percent

_AS_GOOD = 1.03  # a plan must beat what runs today by this factor to be worth a change
_REFUSED: dict[Verdict, tuple[str, str]] = {  # for one, and for several
    "over budget": ("loses too much", "lose too much"),
    "low headroom": ("is close to overflow", "are close to overflow"),
    "loses updates": ("loses updates", "lose updates"),
    "unsafe": ("is unsafe", "are unsafe"),
    "fails": ("fails to run", "fail to run"),
}
_TERMS = {
    r"TF32": "FP32 with faster, less exact matmuls",
    r"pure [bf]+p?16": "the whole model cast to it",
}


@dataclass(frozen=True)
class Answers:
    today: str
    is_broken: bool | None  # None where it is not known how the model is run
    advice: str
    needs_code: bool
    why: tuple[str, ...]
    training: dict[str, str]  # by question


def answers(profile: Profile) -> Answers:
    today, advice, *why = _explained(
        [_today(profile), _advice(profile), *training_answers.about_today(profile), *_why(profile), *_unused(profile)]
    )
    keeps = _keeps_today(profile)
    is_broken = not _holds(profile.current.outcome) if profile.current else None
    return Answers(
        today, is_broken, advice, not keeps, tuple(why), training_answers.answers(profile, keeps_today=keeps)
    )


def in_short(profile: Profile) -> str:
    found = answers(profile)
    return f"{found.today} {found.advice}" if profile.current or not profile.plan.meets_budget else found.advice


def scope(profile: Profile) -> str:
    """Say what the answers cover."""
    if profile.training:
        steps = training_words.steps(profile.training.curves)
        span = f"for {count(steps, 'step')} from these weights" if steps else "at these weights, not later on"
        return f"training on these batches, {span}"
    if (profile.plan.judged_with or {}).get("train"):
        return "the gradient on these batches, at these weights"
    if profile.scoring:
        return "inference with these weights, as far as your score can tell"
    return f"inference with these weights and inputs{'; if it trains, add --train' if profile.current_recipe else ''}"


def _explained(sentences: list[str]) -> list[str]:
    """Explain each term where it is first used."""
    text = "\0".join(sentences)
    for term, meaning in _TERMS.items():
        text = re.sub(term, rf"\g<0> ({meaning})", text, count=1)
    return text.split("\0")


def _holds(outcome: Outcome) -> bool:
    return outcome.verdict == "within budget"


def _problem(outcome: Outcome, profile: Profile) -> str:
    """Return a predicate that says what is wrong."""
    if outcome.failure:
        return f"fails to run: {outcome.failure.rstrip('.')}"
    if outcome.verdict == "over budget" and outcome.reason:
        return f"lowers the score by {words.score(outcome.drop)}, which is more than is allowed"
    if outcome.verdict == "over budget":
        return f"is off by {percent(outcome.error)}, where {percent(profile.budget)} is allowed"
    if outcome.verdict == "low headroom":
        return f"is close to overflow: {_peak(outcome)}"
    if outcome.verdict == "unsafe":
        return f"is unsafe: {'it overflows' if outcome.reason == OVERFLOWS else outcome.reason}"
    return "was not scored" if outcome.verdict == "not scored" else words.verdict(outcome, profile.budget)


def _peak(outcome: Outcome) -> str:
    peak = FP16.max / (outcome.headroom or 1)
    return f"values reach {f'{peak:,.0f}' if peak >= 10 else f'{peak:.2g}'}, and fp16 ends at 65,504"


def _today(profile: Profile) -> str:
    good = "keeps your score" if profile.scoring else "is accurate enough"
    if current := profile.current:
        autocast = current.autocast and f"autocast-{current.autocast}"
        how = " on ".join(filter(None, (autocast, current.stored and f"{current.stored} weights")))
        state = good if _holds(current.outcome) else _problem(current.outcome, profile)
        plain = "FP64" if profile.from_fp64 else label(current.flag)
        return f"What you run today, {how or plain}, {state}."
    if not _holds(fp32 := profile.recipes[HIGHEST.name]):
        return f"{'Plain' if profile.plan.meets_budget else 'Even'} FP32 {_problem(fp32, profile)}."
    refused: dict[Verdict, list[str]] = {}
    for name, each in _usual(profile).items():
        if each.verdict in _REFUSED and not profile.checked and name != "medium":
            refused.setdefault(each.verdict, []).append(label(name))
    if len(profile.recipes) > 1 and not profile.asked and all(map(_holds, _usual(profile).values())):
        return f"Every usual setting {'with FP32 weights ' if profile.training else ''}{good}, whichever you run."
    clauses = []
    for verdict, names in refused.items():
        singular, plural = _REFUSED[verdict]
        clauses.append(f"{listed(names)} {plural if len(names) > 1 else singular}")
    return f"FP32 {good}{', but ' if clauses else ''}{'; '.join(clauses)}."


def _usual(profile: Profile) -> dict[str, Outcome]:
    """Return the recipes that the user may be running. Few train weights in 16 bits."""
    recipes = profile.recipes.items()
    return {name: each for name, each in recipes if not (profile.training and RECIPES[name].kind == "cast")}


def _keeps_today(profile: Profile) -> bool:
    """Whether the plan would gain nothing. One that trains in fp16 is always shown, for its loss scale."""
    today = profile.current and profile.current.outcome
    if not (today and _holds(today) and profile.plan.meets_budget) or profile.checked:
        return False
    if profile.training and profile.outcome.headroom:
        return False
    return _merit(today, profile) * _AS_GOOD >= (_merit(profile.outcome, profile) or 1)


def _merit(outcome: Outcome, profile: Profile) -> float:
    return 1 / (outcome.weight_bytes or 1) if profile.optimize == "memory" else outcome.speedup or 0


def _advice(profile: Profile) -> str:
    plan, outcome, fp64 = profile.plan, profile.outcome, profile.fp64
    better = "smaller" if profile.optimize == "memory" else "faster"
    today = profile.current.outcome if profile.current else None
    lacks_scaler = training_answers.underflows_today(profile) and outcome.headroom
    name = words.plan_name(plan) + (", and add a GradScaler" if lacks_scaler else "")
    if profile.checked:
        if plan.meets_budget:
            return f"The plan still holds: {name}. {_gain(profile)}".rstrip()
        return f"The plan no longer holds: it {_problem(outcome, profile)}. It is {words.plan_name(plan)}."
    if not plan.meets_budget:
        said = not profile.current and not _holds(profile.recipes[HIGHEST.name])
        problem = "" if said else f"Even FP32 {_problem(outcome, profile)}. "
        if profile.scoring:
            return f"{problem}No setting will do."
        if fp64 is None or _holds(fp64):
            return f"{problem}Use float64: this needs FP64."
        return f"{problem}No setting will do, and model.double() does not help: " + (
            f"{fp64.reason}." if fp64.reason else f"it is off by {percent(fp64.error)}."
        )
    all_hold = all(map(_holds, (*profile.recipes.values(), *profile.uniform.values())))
    why = f"nothing that was tried is {better}" if all_hold else f"nothing {better} is good enough"
    if _keeps_today(profile):
        return f"Keep what you run today: {why}."
    widen = "Keep the weights in FP32. " if profile.training and plan.widen_to_fp32 else ""
    if plan.recipe == HIGHEST.name and not plan.overrides:
        return f"{widen}{'Use' if today else 'Stay with'} FP32: {why}."
    if plan.recipe == HIGHEST.name and set(plan.overrides.values()) == {"fp32"}:
        layers = count(len(plan.overrides), "layer")
        return (
            f"{widen}Use FP32, and switch off TF32 in {layers}: PyTorch uses it for convolutions and RNNs by default."
        )
    return f"{widen}{'Stay with' if today == outcome else 'Use'} {name}. {_gain(profile)}".rstrip()


def _gain(profile: Profile) -> str:
    outcome, basis = profile.outcome, "timed" if profile.is_timed else "estimated"
    if outcome.speedup is None:
        return ""
    memory = words.memory(outcome, profile)
    if words.shows_weights(profile):
        fp32 = words.size(profile.recipes[HIGHEST.name].weight_bytes)
        space = f", and its weights take {words.size(outcome.weight_bytes)} in place of {fp32}"
    else:
        space = f", in {memory:.0%} of the memory" if memory and not 0.95 < memory < 1.05 else ""
    return f"It is {words.times(outcome.speedup)} as fast as FP32 ({basis}){space}."


def _why(profile: Profile) -> Iterator[str]:
    """Say how the advised setting fared when it was run."""
    outcome = profile.current.outcome if profile.current and _keeps_today(profile) else profile.outcome
    if outcome.failure or outcome.error == math.inf:
        return
    facts, whose = [], "its"
    if not profile.checked and not profile.plan.meets_budget:
        whose = "FP32's"
    elif not profile.checked and profile.current and not _holds(profile.current.outcome):
        whose = "the advised setting's"
    if scoring := profile.scoring:
        allowed = f"In FP32 it is {words.score(scoring.baseline)}, and it may drop by {words.score(scoring.max_drop)}"
        facts.append(f"The score is {words.score(outcome.score)}. {allowed}.")
    what = "gradient" if profile.judged == "the gradient" else "output"
    budget = f"; the budget allows {percent(profile.budget)}" if profile.budget < math.inf else ""
    facts.append(
        f"Against a run in float64 (FP64), {whose} {what} is off by {percent(outcome.error)}{budget}. "
        f"That error was measured {words.how_measured(profile)}."
    )
    if outcome.top1_agreement is not None:
        facts.append(f"The top choice is the same {outcome.top1_agreement:.1%} of the time.")
    if outcome.metric is not None:
        facts.append(f"Your metric is {outcome.metric:.4g}, and {profile.reference_metric:.4g} in FP64.")
    if outcome.headroom is not None and outcome.headroom > 1:
        facts.append(f"Its {_peak(outcome)}.")
    yield " ".join(facts)


def _unused(profile: Profile) -> Iterator[str]:
    """Give the reason for each format that was asked for and is not advised."""
    plan, gpu = profile.plan, GPUS[profile.gpu]
    if profile.checked or not plan.meets_budget:
        return
    used = {RECIPES[plan.recipe].format.name, "fp32", *plan.overrides.values()}
    reasons: dict[str, list[str]] = {}
    for name in profile.asked:
        if name in used:
            continue
        tried = [each for row, each in words.outcomes(profile).items() if _format_of(row) == name]
        if not SCHEMES[name].runs_on(gpu):
            reason = f"the {gpu.label} lacks it"
        elif not tried:
            reason = "no layer can take it"
        elif any(each.verdict in ("within budget", "not scored") for each in tried):
            reason = f"it would be no {'smaller' if profile.optimize == 'memory' else 'faster'}"
        else:
            reason = f"it {_problem(min(tried, key=lambda each: each.error), profile)}"
        reasons.setdefault(reason, []).append(words.format_label(name))
    if reasons:
        yield " ".join(f"Not {listed(names, 'or')}: {reason}." for reason, names in reasons.items())


def _format_of(row: str) -> str:
    return RECIPES[row].format.name if row in RECIPES else row.removeprefix("all ")


def asked_rows(profile: Profile) -> dict[str, Outcome]:
    """Return the table's rows for the formats that were named, beside FP32, today and the plan."""
    if not profile.asked:
        return {}
    always, rows = (TODAY, HIGHEST.name, words.chosen(profile)), words.outcomes(profile).items()
    return {row: each for row, each in rows if row in always or (_format_of(row) in profile.asked and row != "medium")}


def causes(profile: Profile) -> tuple[dict[str, Blame], list[Hazard]]:
    """Return the lines to blame and the hazards that explain the answers."""
    runs = {TODAY, PLAN, profile.plan.recipe, profile.explained, *asked_rows(profile)}
    if not _holds(profile.recipes[HIGHEST.name]):
        runs.add(HIGHEST.name)
    if not (profile.current or profile.checked):  # the user may be running any of them
        runs |= set(_usual(profile))
    narrowed = (replace(each, recipes=tuple(filter(runs.__contains__, each.recipes))) for each in profile.hazards)
    blame = blame_words.shown({name: each for name, each in profile.blame.items() if name in runs})
    own = {TODAY, PLAN, profile.plan.recipe}
    return blame, sorted((each for each in narrowed if each.recipes), key=lambda each: own.isdisjoint(each.recipes))


def precedes_hazards(name: str, profile: Profile) -> bool:
    """Whether this run's lines to blame are shown before the hazards: it is today's, FP32's, or was asked about."""
    return name in (TODAY, HIGHEST.name, profile.explained)


def own_curves(profile: Profile) -> dict[str, Curve]:
    """Return the loss curves of FP64, FP32, today, the plan and the formats that were named."""
    advised = training_answers.curve_of(profile, keeps_today=_keeps_today(profile))
    wanted = {"fp64", HIGHEST.name, TODAY, advised, *asked_rows(profile)}
    curves = profile.training.curves if profile.training else {}
    return {name: each for name, each in curves.items() if name in wanted}
