"""Render a profile for programs: as JSON, and with its hazards as findings."""

from dataclasses import asdict
from typing import Any

from fplint.domain.blame import Place
from fplint.domain.findings import Cause, Finding, Position
from fplint.domain.hazards import ERROR_SOURCE
from fplint.domain.located import Located
from fplint.domain.results import Profile
from fplint.report.profile import blame_words, torchao_code, words
from fplint.report.strict_json import finite

SCHEMA = 1


def as_dict(profile: Profile) -> dict[str, Any]:
    data = asdict(profile)
    if profile.training is None:
        del data["training"]
    for key in ("quantisation", "asked", "explained"):
        del data[key]
    data["notes"] += data.pop("details")
    data["torchao"] = "\n".join(torchao_code.lines(profile)) or None
    if current := data["current"]:
        data["current"] = {**current.pop("outcome"), **current}
    plan = {**data.pop("outcome"), **profile.plan.to_dict()}
    result: dict[str, Any] = finite({"schema": SCHEMA, **data, "plan": plan})
    return result


def as_findings(profile: Profile, target: str) -> list[Located]:
    """Return the hazards and the lines to blame. One with no line, as in a bare Sequential, goes on line 1."""
    found = []
    for hazard in profile.hazards:
        at = Position(hazard.line or 1, 1)
        finding = Finding(hazard.code, words.hazard_sentence(hazard), at, at)
        found.append(Located(words.path(hazard.file or target), finding, scope=hazard.layer))
    for name, blame in blame_words.shown(profile.blame).items():
        for place, line in enumerate(each for each in blame_words.top_lines(blame.lines) if each.share > 0):
            at = Position(line.line or 1, 1)
            advice = "" if place else " ".join(filter(None, (*blame.notes, blame_words.repair(name, blame, profile))))
            message = blame_words.sentence(name, blame, line) + (f". {advice}" if advice else "")
            causes = tuple(_cause("called from here", each) for each in line.callers)
            finding = Finding(ERROR_SOURCE.code, message, at, at, causes=causes)
            found.append(Located(words.path(line.file or target), finding, scope=line.layer))
    return found


def _cause(message: str, place: Place) -> Cause:
    return Cause(message, Position(place.line, 1), Position(place.line, 1), place.file)
