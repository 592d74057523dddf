"""Spell numbers, recipes and layers, for every view of a profile."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from fplint.domain.files import display_path
from fplint.domain.gpus import GPUS
from fplint.domain.hazards import Hazard
from fplint.domain.plans import WIDE, Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.results import Layer, Outcome, Profile
from fplint.domain.schemes import SCHEMES
from fplint.domain.wording import count, listed, some

PLAN, TODAY = "the plan", "today"


def error(value: float | None) -> str:
    """Format an error as 2.9e-4."""
    if value is None:
        return "-"
    if not math.isfinite(value):
        return "inf"
    return re.sub(r"e\+?(-?)0?(?=\d)", r"e\1", f"{value:.1e}") if value else "0"


def times(value: float | None) -> str:
    return "-" if value is None else f"{value:.{2 if value < 0.95 else 1 if value < 99.5 else 0}f}x"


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
    return display_path(Path(file))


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


def percent(share: float) -> str:
    """Format an error as 36% or 0.0044%, unless it is too small or too large to read that way."""
    if not 1e-10 <= share < 100:
        return error(share)
    digits = max(0, 1 - math.floor(math.log10(100 * share)))
    return re.sub(r"(\.\d*[1-9])0+%|\.0+%", r"\1%", f"{100 * share:,.{digits}f}%")


def label(name: str) -> str:
    """Return what sentences call a recipe. Other rows keep their names."""
    if name not in RECIPES or RECIPES[name].kind == "autocast":
        return name
    return f"pure {name}" if RECIPES[name].kind == "cast" else format_label(RECIPES[name].format.name)


def format_label(name: str) -> str:
    return "FP32" if name == WIDE else name.upper() if name.endswith("32") else name


def row_label(name: str) -> str:
    """Return a recipe's label, with the value of the flag that selects it."""
    return f"{label(name)} ({name})" if name in RECIPES and RECIPES[name].kind == "flag" else label(name)


def plan_name(plan: Plan) -> str:
    sizes = Counter(map(format_label, plan.overrides.values()))
    parts = listed(f"{count(number, 'layer')} in {name}" for name, number in sizes.most_common())
    return f"{label(plan.recipe)} with {parts}" if parts else label(plan.recipe)


def overrides(plan: Plan, most: int) -> Iterator[str]:
    """Yield a sentence for each format that the plan gives to single layers."""
    for name in dict.fromkeys(map(format_label, plan.overrides.values())):
        layers = (layer for layer, its in plan.overrides.items() if format_label(its) == name)
        yield f"In {name}: {some(folded(layers), most)}."


def verdict(outcome: Outcome, budget: float) -> str:
    if outcome.verdict == "over budget" and outcome.reason:
        return "drops too far"
    if outcome.verdict == "over budget":
        return f"{times(outcome.error / budget)} over budget" if outcome.error < 1e3 * budget else "far over budget"
    if outcome.verdict == "low headroom":
        return "close to overflow"
    if outcome.verdict == "fails":
        return "fails to run"
    return f"{outcome.verdict}: {outcome.reason}" if outcome.reason else outcome.verdict


def outcomes(profile: Profile) -> dict[str, Outcome]:
    """Return the rows of the table: the program as it is, the recipes, each uniform scheme, and the plan."""
    today = {TODAY: profile.current.outcome} if profile.current else {}
    uniform = {f"all {name}": outcome for name, outcome in profile.uniform.items()}
    return {**today, **profile.recipes, **uniform, **({PLAN: profile.outcome} if chosen(profile) == PLAN else {})}


def chosen(profile: Profile) -> str:
    """Return the name of the table's row that is the advice."""
    plan = profile.plan
    if plan.recipe in profile.recipes and not plan.overrides:
        return plan.recipe
    return next((f"all {name}" for name, outcome in profile.uniform.items() if outcome == profile.outcome), PLAN)


def shows_weights(profile: Profile) -> bool:
    return profile.optimize == "memory" or any(each.held_bytes for each in outcomes(profile).values())


def formats(profile: Profile) -> list[str]:
    """Return the schemes that some layer has a sensitivity for."""
    return [name for name in SCHEMES if any(name in layer.sensitivity for layer in profile.layers)]


def how_measured(profile: Profile) -> str:
    return "on the GPU" if profile.execution == "native" else f"on the CPU, emulating the {GPUS[profile.gpu].label}"


def key(profile: Profile, columns: Collection[str]) -> str:
    """Explain these columns of the table of recipes."""
    batches = "one batch" if profile.batches == 1 else f"the worst of {profile.batches} batches"
    budget = (
        f" The budget is {error(profile.budget)}, or {percent(profile.budget)}." if profile.budget < math.inf else ""
    )
    meanings = {
        "Error": f"Error is the distance (L2) of {profile.judged} from FP64's, over its size, on {batches}.{budget}",
        "Speed": "Speed and memory are relative to FP32.",
        "Top-1": "Top-1 is how often the top choice is FP64's.",
        "KL": "KL (divergence) is how far the probabilities are from FP64's, and 0 if they are the same.",
    }
    return " ".join(meaning for column, meaning in meanings.items() if column in columns)


def memory(outcome: Outcome, profile: Profile) -> float | None:
    """Return the size of the weights and peak activations, as a share of that under `highest`."""
    base = profile.recipes[HIGHEST.name]
    total = (base.weight_bytes or 0) + (base.activation_bytes or 0)
    if outcome.weight_bytes is None or outcome.activation_bytes is None or not total:
        return None
    return (outcome.weight_bytes + outcome.activation_bytes) / total


def by_sensitivity(profile: Profile) -> list[Layer]:
    """Sort the layers, the most sensitive first: those that overflow, then by their error in the coarsest format."""
    if not profile.layers:
        return []
    coarsest = min(formats(profile), key=lambda name: SCHEMES[name].coarsest.fraction_bits)
    return sorted(
        profile.layers,
        key=lambda layer: (all(map(math.isfinite, layer.sensitivity.values())), -layer.sensitivity.get(coarsest, 0)),
    )


def hazards_by_line(hazards: Iterable[Hazard]) -> list[list[Hazard]]:
    """Group the hazards of one kind on one line of source, the worst first."""
    lines: dict[tuple[str, str, int | None], list[Hazard]] = {}
    for hazard in hazards:
        where = hazard.file or re.sub(r"\d[\d,.]*", "", hazard.message)  # with no line, those that read alike
        lines.setdefault((hazard.code, where, hazard.line), []).append(hazard)
    return [sorted(group, key=lambda hazard: -hazard.value) for group in lines.values()]


def hazard_sentence(hazard: Hazard) -> str:
    return f"{layer_name(hazard.layer)}: {hazard.message} [{', '.join(hazard.recipes)}]"


def under(hazard: Hazard) -> str:
    """Name the settings under which the hazard happens."""
    return listed("what you run today" if name == TODAY else label(name) for name in hazard.recipes)
