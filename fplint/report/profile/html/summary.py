"""Gather what the top of the report lists: the plan's figures, the recipes and the hazards."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from fplint.domain.hazards import HAZARDS, REQUIRED_HEADROOM, Hazard, HazardKind
from fplint.domain.results import Profile
from fplint.report.profile import words


@dataclass(frozen=True)
class Figure:
    label: str
    value: str
    detail: str
    basis: str


def error_basis(profile: Profile) -> str:
    return "measured" if profile.execution == "native" else "emulated"


def speed_basis(profile: Profile) -> str:
    return "measured" if profile.is_timed else "estimated"


def figures(profile: Profile) -> Iterator[Figure]:
    """Yield the figures that were measured when the plan was run."""
    outcome, basis = profile.outcome, error_basis(profile)
    has_budget = profile.budget < math.inf
    if profile.scoring:
        yield Figure("Score", words.score(outcome.score), words.about_the_score(profile), basis)
    if words.shows_weights(profile):
        yield Figure("Weights", words.size(outcome.weight_bytes), words.about_the_weights(profile), "estimated")
    limit = f"budget {words.error(profile.budget)}" if has_budget else "no budget"
    yield Figure("Error", words.error(outcome.error), limit, basis)
    if outcome.speedup is not None:
        yield Figure("Speed", words.times(outcome.speedup), "that of highest (FP32)", speed_basis(profile))
    if outcome.held_out_error is not None and has_budget:
        unseen = f"on {words.count(profile.held_out, 'unseen batch')}"
        yield Figure("Held-out error", words.error(outcome.held_out_error), unseen, basis)
    if profile.training and profile.training.gradient_noise is not None:
        yield Figure("Gradient noise", f"{profile.training.gradient_noise:.2g}", "between batches", "estimated")
    if outcome.headroom is not None:
        yield Figure("fp16 headroom", words.times(outcome.headroom), f"{REQUIRED_HEADROOM:.0f}x is needed", basis)
    if outcome.top1_agreement is not None:
        yield Figure("Top-1 choices", f"{outcome.top1_agreement:.1%}", "the same as in FP64", basis)
    if outcome.metric is not None:
        yield Figure("Your metric", f"{outcome.metric:.4g}", f"FP64: {profile.reference_metric:.4g}", basis)


def hazards(profile: Profile) -> dict[HazardKind, list[list[Hazard]]]:
    """Group the hazards by kind, then by line of source, each line's worst first."""
    kinds: dict[HazardKind, list[list[Hazard]]] = {}
    for group in words.hazards_by_line(profile):
        kinds.setdefault(HAZARDS[group[0].code], []).append(group)
    return kinds


def explanation(kind: HazardKind) -> str:
    """Return the text under the headings of the hazard's page."""
    return " ".join(section.partition("\n")[2].strip() for section in kind.page.split("\n## ")[1:])
