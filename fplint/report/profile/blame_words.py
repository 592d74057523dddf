"""Write what every view of a profile says about the lines to blame and their repair."""

import math
from collections.abc import Mapping, Sequence

from fplint.domain.blame import Blame, Line
from fplint.domain.recipes import HIGHEST
from fplint.domain.results import LOSS, UNSTABLE, Profile
from fplint.report.profile import words

_SHOWN = 8  # lines at most
_LEAST, _ENOUGH = 0.03, 0.9  # the share of the error that one line needs, and the total at which the list ends
_UNDOES = 0.2  # a negative share of this size is shown too, or the others would make no sense


def shown(blames: Mapping[str, Blame]) -> dict[str, Blame]:
    """Return the explanations, without any that only repeats an earlier one's top line."""
    tops: dict[object, str] = {}
    for name, blame in blames.items():
        top = blame.lines[0] if blame.lines else None
        tops.setdefault((top.file, top.line) if top and top.file else name, name)
    return {name: blames[name] for name in tops.values()}


def top_lines(lines: Sequence[Line]) -> list[Line]:
    found: list[Line] = []
    for line in lines[:_SHOWN]:
        if not found or (line.share >= _LEAST and sum(each.share for each in found) < _ENOUGH):
            found.append(line)
    return found + [line for line in lines[-2:] if line.share <= -_UNDOES and line not in found]


def title(name: str, blame: Blame) -> str:
    size = f" of {words.percent(blame.error)}" if blame.of == "error" and blame.error < math.inf else ""
    return f"Where {words.label(name)}'s {blame.of}{size} comes from"


def layer(line: Line) -> str:
    if line.layer == LOSS:
        return "the loss"
    return f"layer {line.layer}" if line.layer.isdigit() else line.layer or "the model itself"


def where(line: Line) -> str:
    """Name the layers and callers in which the line causes its error."""
    parts = [f"in {layer(line)}"] if line.layer and line.file else []
    if line.layers > 1:
        parts = [f"in {line.layers} layers, most in {layer(line)}"]
    if line.callers:
        parts.append(f"when called from {' and '.join(words.place(each.file, each.line) for each in line.callers)}")
    return ", ".join(parts)


def explanation(line: Line) -> str:
    first, stop, rest = line.reason.partition(". ")
    return f"{first}{f' ({where(line)})' if where(line) else ''}{stop}{rest}"


def sentence(name: str, blame: Blame, line: Line) -> str:
    return f"{line.share:.0%} of {words.label(name)}'s {blame.of}: {explanation(line)}"


def repair(name: str, blame: Blame, profile: Profile) -> str:
    """Say what the repair is and what it gives, or that there is none. It is empty where none is needed."""
    outcome = words.outcomes(profile).get(name)
    if blame.repair:
        luck = profile.fp64 and profile.fp64.reason == UNSTABLE and "float64" in blame.repair.edit
        doubt = " That holds by luck alone, since the formula is unstable in FP64 too: rearrange it." if luck else ""
        result = "is off by" if blame.of == "error" else "is within budget, and off by"
        return f"Repair: {blame.repair.edit} Rerun that way, it {result} {words.percent(blame.repair.error)}.{doubt}"
    if outcome is None or outcome.verdict not in ("over budget", "unsafe") or not (blame.lines or blame.closest):
        return ""
    if name != HIGHEST.name and profile.recipes[HIGHEST.name].error > profile.budget:
        where_else = "" if HIGHEST.name in profile.blame else " `--explain highest` looks for a repair in FP64."
        return f"Computing lines in FP32 is not enough, since FP32 itself misses the budget.{where_else}"
    none = "Computing a few lines in more precision is not enough."
    if blame.closest:
        best = f"{blame.closest.edit} Rerun that way, it is off by {words.percent(blame.closest.error)}."
        return f"{none} The closest: {best}"
    return none
