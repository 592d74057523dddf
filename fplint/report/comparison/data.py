"""Give a comparison as plain values, for JSON."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from fplint.domain.comparisons import Comparison, Distance, Implementations, PairResult, Place
from fplint.domain.files import display_path


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    closeness, details = comparison.closeness, comparison.implementations
    return {
        "schema": 1,
        **_verdict_json(comparison),
        "reason": comparison.entries[0].reason,
        "closer": closeness and closeness.closer,
        "reference_error": closeness and asdict(closeness),
        "first": _first_json(comparison),
        **(_implementations_json(details) if details else {}),
        "assumptions": comparison.assumptions,
        "entries": [
            {
                "name": entry.name,
                **_verdict_json(entry),
                "reason": entry.reason,
                "dtypes": entry.dtypes and dict(zip("ab", entry.dtypes, strict=True)),
                "distance": entry.distance and _distance_json(entry.distance),
            }
            for entry in comparison.entries
        ],
    }


def _first_json(comparison: Comparison) -> dict[str, Any] | None:
    if not comparison.first:
        return None
    if not comparison.implementations:
        return {"layer": comparison.first.name, "lines": []}
    found = comparison.implementations.divergence
    if not found:
        return {"layer": None, "lines": []}
    a, b = _place_json(found.a), _place_json(found.b)
    return {
        "layer": found.layer,
        "lines": [{**line, "side": side} for side, place in (("b", b), ("a", a)) for line in place["lines"]],
        "a": a,
        "b": b,
        "pattern": found.pattern,
        "clues": found.clues,
        "last_agreed": found.agreed and dict(zip("ab", map(_place_json, found.agreed), strict=True)),
    }


def _place_json(place: Place) -> dict[str, Any]:
    lines = [{"file": display_path(Path(each.file)), "line": each.line} for each in place.lines]
    return asdict(place) | {"lines": lines}


def _implementations_json(details: Implementations) -> dict[str, Any]:
    return {
        "a": details.a,
        "b": details.b,
        "fp64_gap": details.fp64_gap,
        "judged": [asdict(part) | {"side": part.side.lower()} for part in details.judged],
        "weights": [asdict(each) for each in details.weights],
        "log_probabilities": details.log_probabilities and asdict(details.log_probabilities),
        "warnings": details.warnings,
    }


def _verdict_json(judged: Comparison | PairResult) -> dict[str, Any]:
    exact = 0.0 if judged.verdict == "identical" else None
    return {
        "verdict": judged.verdict,
        "explained_by": judged.explained_by and judged.explained_by.name,
        "only_if": judged.only_if,
        "rtol": judged.tolerance.rtol if judged.tolerance else exact,
        "atol": judged.tolerance.atol if judged.tolerance else exact,
    }


def _distance_json(distance: Distance) -> dict[str, Any]:
    return asdict(distance) | {"unit": distance.unit and distance.unit.name}
