"""Render a profile for programs: as JSON, and with its hazards as findings."""

from dataclasses import asdict
from typing import Any

from fplint.domain.findings import Finding, Position
from fplint.domain.located import Located
from fplint.domain.results import Profile
from fplint.report.profile import words
from fplint.report.strict_json import finite

SCHEMA = 1


def as_dict(profile: Profile) -> dict[str, Any]:
    data = asdict(profile)
    if profile.training is None:
        del data["training"]
    if current := data["current"]:
        data["current"] = {**current.pop("outcome"), **current}
    plan = {**data.pop("outcome"), **profile.plan.to_dict()}
    result: dict[str, Any] = finite({"schema": SCHEMA, **data, "plan": plan})
    return result


def as_findings(profile: Profile, target: str) -> list[Located]:
    """Return the hazards as findings. One with no line of the user's, as in a bare Sequential, goes on line 1."""
    found = []
    for hazard in profile.hazards:
        at = Position(hazard.line or 1, 1)
        finding = Finding(hazard.code, words.hazard_sentence(hazard), at, at)
        found.append(Located(words.path(hazard.file or target), finding, scope=hazard.layer))
    return found
