"""Write what every view of a comparison says."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fplint.domain.comparisons import (
    VERDICTS,
    Closeness,
    Comparison,
    Distance,
    Divergence,
    Gap,
    Implementations,
    PairResult,
    Place,
    SourceLine,
)
from fplint.domain.files import display_path
from fplint.domain.formats import FP64
from fplint.domain.wording import some
from fplint.report.profile.words import folded

_WEIGHTS_SHOWN = 5


class Row(NamedTuple):
    label: str
    text: str


def verdict(comparison: Comparison) -> str:
    if comparison.only_if:
        return f"rounding ({comparison.only_if}) only if {comparison.only_if} was used, and otherwise a bug"
    return comparison.verdict + (f" ({comparison.explained_by.name})" if comparison.explained_by else "")


def summary(comparison: Comparison) -> str:
    if len(comparison.entries) == 1:
        return f"{comparison.entries[0].reason}."
    if comparison.implementations:
        first = comparison.first
        return f"{first.name}: {first.reason}." if first else f"{comparison.entries[0].reason}."
    counts = Counter(entry.verdict for entry in comparison.entries)
    tally = ", ".join(f"{counts[kind]:,} {kind}" for kind in reversed(VERDICTS) if counts[kind])
    return f"of {len(comparison.entries):,} entries, {tally}."


def listed_entries(comparison: Comparison) -> list[PairResult]:
    """Return the entries for a table. Where two implementations differ, those that agree would only distract."""
    if len(comparison.entries) == 1:
        return []
    hidden = ("identical", "rounding") if comparison.implementations and comparison.first else ("identical",)
    return [entry for entry in comparison.entries if entry.verdict not in hidden]


def entry_note(entry: PairResult) -> str:
    if entry.only_if:
        return f"only if {entry.only_if} was used"
    return entry.explained_by.name if entry.explained_by else entry.reason.partition(". ")[0]


def about_entries(comparison: Comparison) -> list[str]:
    """Return a sentence on the first of several entries that differs, and one on the worst."""
    worst, first = comparison.entries[0], comparison.first
    if len(comparison.entries) == 1 or comparison.implementations:
        return []
    if worst.verdict == "identical" and not worst.has_nan:
        return []
    if first and first != worst:
        return [
            f"The first that differs is {first.name}: {first.reason}.",
            f"The worst is {worst.name}: {worst.reason}.",
        ]
    if first and comparison.entries[1].verdict == "different":
        return [f"The first that differs, and the worst, is {worst.name}: {worst.reason}."]
    return [f"{worst.name}: {worst.reason}."]


def where(place: Place) -> str:
    parts = [place.op, "in the backward pass" if place.backward else ""]
    if place.layer:
        parts.append(f"{'of' if place.backward else 'in'} {place.layer}")
    return " ".join(filter(None, parts))


def at(line: SourceLine) -> str:
    """Return the file and line. Two versions of a project have files of one name, so a short path is shown whole."""
    path = Path(display_path(Path(line.file)))
    return f"{path.name if path.is_absolute() or len(path.parts) > 3 else path}:{line.line}"


def places(found: Divergence) -> list[tuple[str, Place]]:
    return [(label, place) for label, place in (("A", found.a), ("B", found.b)) if place != Place("")]


def divergence_rows(found: Divergence) -> list[Row]:
    rows = [Row("pattern", found.pattern), *(Row("clue", clue) for clue in found.clues)]
    if found.agreed and found.agreed[1].op == "input":
        rows.append(Row("agree on", "the inputs, and nothing that is computed from them"))
    elif found.agreed:
        a, b = (" at ".join([where(place), *map(at, place.lines)]) for place in found.agreed)
        rows.append(Row("agree on", f"A's {a}, and B's {b}"))
    return rows


def rows(comparison: Comparison) -> list[Row]:
    """Return the figures, each with its label."""
    details, worst = comparison.implementations, comparison.entries[0]
    found = _dtype_rows(comparison.entries)
    if worst.distance and not details:
        found += distance_rows(worst.distance, "A", "B")
    elif worst.distance and comparison.verdict == "rounding":
        found += distance_rows(worst.distance, "A", "B")[:2]
    if comparison.closeness and (comparison.verdict != "identical" or not details):
        found.append(Row("to FP64" if details else "reference", _closer(comparison.closeness)))
    if comparison.verdict == "rounding" and (tolerance := comparison.tolerance):
        found.append(Row("in a test", f"rtol={tolerance.rtol:g}, atol={tolerance.atol:g}"))
    if comparison.only_if:
        advice = f"no tolerance, since it could hide the bug. If {comparison.only_if} was used, add --formats"
        found.append(Row("in a test", f"{advice} {comparison.only_if} to get one"))
    if details:
        found += [*_weight_rows(details), *_language_rows(details), *_coverage_rows(comparison, details)]
        found += _under("notes", comparison.assumptions)
    elif comparison.assumptions:
        found.append(Row("assumed", "; ".join(comparison.assumptions)))
    return found


def _under(label: str, texts: Iterable[str]) -> list[Row]:
    """Return a row for each text, with the label on the first."""
    return [Row("" if place else label, text) for place, text in enumerate(texts)]


def _weight_rows(details: Implementations) -> list[Row]:
    pairs = [each for each in details.weights if each.a and each.b]
    lines = [f"A's {each.a} differs from B's {each.b}: {each.pattern}" for each in pairs[:_WEIGHTS_SHOWN]]
    if len(pairs) > _WEIGHTS_SHOWN:
        lines.append(f"and {len(pairs) - _WEIGHTS_SHOWN:,} more differ. Do both sides load the same checkpoint?")
    only_a = [each.a for each in details.weights if each.a and not each.b]
    only_b = [each.b for each in details.weights if each.b and not each.a]
    for label, names in (("A", only_a), ("B", only_b)):
        if names:
            lines.append(f"only {label} has the values of {some(folded(names))}")
    return _under("weights", lines)


def _language_rows(details: Implementations) -> Iterator[Row]:
    def sized(gap: Gap) -> str:
        return f"{gap.mean:.2g} on average and {gap.largest:.2g} at most"

    if (found := details.log_probabilities) and found.observed.largest:
        alone = f". Rounding alone gives {sized(found.rounding)}" if found.rounding else ""
        if found.rounding and sized(found.rounding) == sized(found.observed):
            alone = ", which is the gap that rounding alone gives"
        yield Row("log-probs", f"of {found.tokens:,} next tokens differ by {sized(found.observed)}{alone}")


def _coverage_rows(comparison: Comparison, details: Implementations) -> Iterator[Row]:
    if details.fp64_gap is None:
        yield Row("proven", "nothing: only the size and pattern of the results' difference were judged")
    elif comparison.verdict != "different":
        yield Row("proven", f"equal in FP64 on these inputs{', but for what was judged' if details.judged else ''}")
    layers: dict[tuple[str, str], list[str]] = {}
    for part in details.judged:
        layers.setdefault((part.side, part.why), []).append(part.layer)
    lines = []
    for (side, why), names in layers.items():
        lines.append(f"{side}: {why}" if "" in names else f"in {side}, {some(folded(names))}: {why}")
    yield from _under("judged", lines)


def _dtype_rows(entries: tuple[PairResult, ...]) -> list[Row]:
    """Return a row for each change of dtype, with the entries that it affects."""
    changes: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        if entry.dtypes:
            changes.setdefault(entry.dtypes, []).append(entry.name)
    rows = []
    for (a, b), names in changes.items():
        text = f"changes from {a} in A to {b} in B"
        if len(entries) > 1:
            text += f": {some(names)}"
        rows.append(Row("dtype", text))
    return rows


def distance_rows(distance: Distance, a: str, b: str) -> list[Row]:
    rows = [Row("unequal", f"{distance.unequal:,} of {distance.elements:,} elements")]
    if distance.unit and distance.largest > 0:
        direction = "larger" if distance.bias > 0 else "smaller"
        bias = f"{a} is {direction} than {b} in magnitude, by {abs(distance.bias):.1e} on average"
        rows += [
            Row("distance", f"relative L2 {distance.relative:.1e}, largest {distance.largest:.2g}"),
            Row(
                f"{distance.unit.name} ULPs",
                f"median {_count(distance.median_ulps)}, largest {_count(distance.largest_ulps)}",
            ),
            Row("bias", bias if distance.biased else "none to speak of"),
        ]
    digits, worst = math.ceil((distance.unit or FP64).fraction_bits * math.log10(2)) + 2, []
    for element in distance.worst:
        ulps = f"  ({_count(element.ulps)} ULPs)" if distance.unit and math.isfinite(element.ulps) else ""
        place = f"{list(element.index)}  " if element.index else ""
        worst.append(f"{place}{element.a:.{digits}g} against {element.b:.{digits}g}{ulps}")
    return rows + _under("worst", worst)


def _closer(closeness: Closeness) -> str:
    errors = f"relative error {closeness.a:.2e} for A, {closeness.b:.2e} for B"
    if closeness.closer == "neither":
        return f"neither is closer: {errors}"
    slightly = max(closeness.a, closeness.b) < 1.25 * min(closeness.a, closeness.b)
    return f"{closeness.closer.upper()} is closer{', but only just' if slightly else ''}: {errors}"


def _count(x: float) -> str:
    return f"{x:,.0f}" if 10 <= x < 1e7 else f"{x:.2g}"
