"""Render a comparison, or a failed accuracy check, as text and as JSON."""

import math
import textwrap
from collections import Counter
from dataclasses import asdict
from typing import Any

from fplint.domain.comparisons import VERDICTS, Closeness, Comparison, Distance, Inaccuracy, PairResult
from fplint.domain.formats import FP64

_WIDTH = 100
_ENTRIES_SHOWN = 10


def comparison_text(comparison: Comparison) -> str:
    worst, several = comparison.entries[0], len(comparison.entries) > 1
    verdict = comparison.verdict + (f" ({comparison.explained_by.name})" if comparison.explained_by else "")
    if comparison.only_if:
        verdict = f"rounding ({comparison.only_if}) only if {comparison.only_if} was used, and otherwise a bug"
    if not several:
        lines = [_wrapped(f"{verdict}: {worst.reason}.")]
    else:
        counts = Counter(entry.verdict for entry in comparison.entries)
        tally = ", ".join(f"{counts[kind]:,} {kind}" for kind in reversed(VERDICTS) if counts[kind])
        lines = [_wrapped(f"{verdict}: of {len(comparison.entries):,} entries, {tally}.")]
        lines += _table([entry for entry in comparison.entries if entry.verdict != "identical"])
        if worst.verdict != "identical" or "NaN" in worst.reason:
            lines += ["", _wrapped(f"{_printable(worst.name)}: {worst.reason}.")]
    details = _dtype_rows(comparison.entries)
    if worst.distance:
        details += _distance_rows(worst.distance, "A", "B")
    if comparison.closeness:
        details.append(_row("reference", _closer(comparison.closeness)))
    if comparison.verdict == "rounding" and (tolerance := comparison.tolerance):
        details.append(_row("in a test", f"rtol={tolerance.rtol:g}, atol={tolerance.atol:g}"))
    if comparison.only_if:
        advice = f"no tolerance, since it could hide the bug. If {comparison.only_if} was used, add --formats"
        details.append(_row("in a test", f"{advice} {comparison.only_if} to get one"))
    if comparison.assumptions:
        details.append(_row("assumed", "; ".join(comparison.assumptions)))
    return "\n".join([*lines, "", *details] if details else lines)


def comparison_json(comparison: Comparison) -> dict[str, Any]:
    closeness = comparison.closeness
    return {
        "schema": 1,
        **_verdict_json(comparison),
        "reason": comparison.entries[0].reason,
        "closer": closeness and closeness.closer,
        "reference_error": closeness and asdict(closeness),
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


def inaccuracy_text(found: Inaccuracy) -> str:
    return "\n".join(
        [
            _wrapped(f"{_printable(found.name)} is not accurate to {found.precision.name}: {found.problem}."),
            "",
            _row("cause", found.cause),
            *_distance_rows(found.distance, "the result", "FP64"),
        ]
    )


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


def _table(entries: list[PairResult]) -> list[str]:
    if not entries:
        return []
    shown = entries[:_ENTRIES_SHOWN]
    width = max(len(_printable(entry.name)) for entry in shown)
    lines = [""]
    for entry in shown:
        size = f"{entry.distance.relative:.1e}  " if entry.distance else ""
        note = entry.explained_by.name if entry.explained_by else entry.reason.partition(". ")[0]
        if entry.only_if:
            note = f"only if {entry.only_if} was used"
        lines.append(f"  {_printable(entry.name):{width}}  {entry.verdict:9}  {size}{note}")
    if len(entries) > len(shown):
        lines.append(f"  and {len(entries) - len(shown):,} more (--output-format json lists all)")
    return lines


def _dtype_rows(entries: tuple[PairResult, ...]) -> list[str]:
    """Return a row for each change of dtype, with the entries that it affects."""
    changes: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        if entry.dtypes:
            changes.setdefault(entry.dtypes, []).append(_printable(entry.name))
    rows = []
    for (a, b), names in changes.items():
        text = f"changes from {a} in A to {b} in B"
        if len(entries) > 1:
            text += f": {', '.join(names[:3])}" + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
        rows.append(_row("dtype", text))
    return rows


def _distance_rows(distance: Distance, a: str, b: str) -> list[str]:
    rows = [_row("unequal", f"{distance.unequal:,} of {distance.elements:,} elements")]
    if distance.unit and distance.largest > 0:
        direction = "larger" if distance.bias > 0 else "smaller"
        bias = f"{a} is {direction} than {b} in magnitude, by {abs(distance.bias):.1e} on average"
        rows += [
            _row("distance", f"relative L2 {distance.relative:.1e}, largest {distance.largest:.2g}"),
            _row(
                f"{distance.unit.name} ULPs",
                f"median {_count(distance.median_ulps)}, largest {_count(distance.largest_ulps)}",
            ),
            _row("bias", bias if distance.biased else "none to speak of"),
        ]
    for position, element in enumerate(distance.worst):
        digits = math.ceil((distance.unit or FP64).fraction_bits * math.log10(2)) + 2
        ulps = f"  ({_count(element.ulps)} ULPs)" if distance.unit and math.isfinite(element.ulps) else ""
        place = f"{list(element.index)}  " if element.index else ""
        rows.append(
            _row("" if position else "worst", f"{place}{element.a:.{digits}g} against {element.b:.{digits}g}{ulps}")
        )
    return rows


def _closer(closeness: Closeness) -> str:
    errors = f"relative error {closeness.a:.2e} for A, {closeness.b:.2e} for B"
    if closeness.closer == "neither":
        return f"neither is closer: {errors}"
    slightly = max(closeness.a, closeness.b) < 1.25 * min(closeness.a, closeness.b)
    return f"{closeness.closer.upper()} is closer{', but only just' if slightly else ''}: {errors}"


def _count(x: float) -> str:
    return f"{x:,.0f}" if 10 <= x < 1e7 else f"{x:.2g}"


def _printable(name: str) -> str:
    return name if name.isprintable() else ascii(name)


def _row(label: str, text: str) -> str:
    return _wrapped(text, first=f"  {label:11}", rest=" " * 13)


def _wrapped(text: str, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )
