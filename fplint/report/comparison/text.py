"""Render a comparison, or a failed accuracy check, as text."""

from collections.abc import Iterable

from fplint.domain.comparisons import Comparison, Divergence, Inaccuracy, PairResult
from fplint.report.comparison import words
from fplint.report.comparison.words import Row
from fplint.report.plain import plain
from fplint.report.table import paragraph

_WIDTH = 100
_ENTRIES_SHOWN = 10


def comparison_text(comparison: Comparison) -> str:
    details = comparison.implementations
    blocks = [[_wrapped(f"{words.verdict(comparison)}: {words.summary(comparison)}")]]
    if details:
        blocks.append([_wrapped(f"Warning: {warning}") for warning in details.warnings])
        if details.divergence:
            blocks += _divergence(details.divergence)
    blocks.append(_table(words.listed_entries(comparison), brief=details is not None))
    blocks.append([_wrapped(sentence) for sentence in words.about_entries(comparison)])
    blocks.append(_rows(words.rows(comparison)))
    return "\n\n".join("\n".join(block) for block in blocks if block)


def inaccuracy_text(found: Inaccuracy) -> str:
    rows = [Row("cause", found.cause), *words.distance_rows(found.distance, "the result", "FP64")]
    return "\n".join(
        [_wrapped(f"{found.name} is not accurate to {found.precision.name}: {found.problem}."), "", *_rows(rows)]
    )


def _divergence(found: Divergence) -> list[list[str]]:
    blocks = []
    for label, place in words.places(found):
        width = max((len(words.at(line)) for line in place.lines), default=0)
        lines = [
            plain(f"  {'>' if line == place.lines[0] else ' '} {words.at(line):{width}}  {line.text.expandtabs(1)}")
            for line in sorted(place.lines, key=lambda line: (line.file, line.line))
        ]
        blocks.append([_wrapped(f"First in {label}: {words.where(place) or 'the model'}"), *lines])
    return [*blocks, _rows(words.divergence_rows(found))]


def _table(entries: list[PairResult], *, brief: bool) -> list[str]:
    shown = entries[: _ENTRIES_SHOWN // 2 if brief else _ENTRIES_SHOWN]
    width = max((len(plain(entry.name)) for entry in shown), default=0)
    lines = []
    for entry in shown:
        size = f"{entry.distance.relative:.1e}  " if entry.distance else ""
        note = "" if brief else plain(words.entry_note(entry))
        lines.append(f"  {plain(entry.name):{width}}  {entry.verdict:9}  {size}{note}".rstrip())
    if len(entries) > len(shown):
        lines.append(f"  and {len(entries) - len(shown):,} more (--output-format json lists all)")
    return lines


def _rows(rows: Iterable[Row]) -> list[str]:
    return [_wrapped(text, first=f"  {label:11}", rest=" " * 13) for label, text in rows]


def _wrapped(text: str, first: str = "", rest: str = "") -> str:
    return "\n".join(paragraph(text, _WIDTH, first, rest))
