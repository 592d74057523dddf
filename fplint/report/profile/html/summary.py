"""Group the hazards for the page, and say how each kind of figure was made."""

from collections.abc import Iterable

from fplint.domain.hazards import HAZARDS, Hazard, HazardKind
from fplint.domain.results import Profile
from fplint.report.profile import words


def error_basis(profile: Profile) -> str:
    return "measured" if profile.execution == "native" else "emulated"


def speed_basis(profile: Profile) -> str:
    return "measured" if profile.is_timed else "estimated"


def by_kind(hazards: Iterable[Hazard]) -> dict[HazardKind, list[list[Hazard]]]:
    """Group the hazards by kind, then by line of source, each line's worst first."""
    kinds: dict[HazardKind, list[list[Hazard]]] = {}
    for group in words.hazards_by_line(hazards):
        kinds.setdefault(HAZARDS[group[0].code], []).append(group)
    return kinds


def others(hazards: Iterable[Hazard], shown: Iterable[Hazard]) -> list[Hazard]:
    """Return the hazards that are not among those shown, which may list fewer recipes."""
    known = {(each.code, each.layer, each.file, each.line) for each in shown}
    return [each for each in hazards if (each.code, each.layer, each.file, each.line) not in known]


def explanation(kind: HazardKind) -> str:
    """Return the text under the headings of the hazard's page."""
    return " ".join(section.partition("\n")[2].strip() for section in kind.page.split("\n## ")[1:])
