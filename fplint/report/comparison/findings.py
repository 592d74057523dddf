"""Render the place where two implementations part as a finding in each."""

from collections.abc import Iterator

from fplint.domain.comparisons import Comparison
from fplint.domain.findings import Cause, Finding, Position
from fplint.domain.hazards import DIVERGENCE
from fplint.domain.located import Located
from fplint.report.comparison import words


def as_findings(comparison: Comparison) -> Iterator[Located]:
    """Yield a finding on each side's likeliest line. The other lines of both sides are its causes."""
    details = comparison.implementations
    if details is None or (found := details.divergence) is None:
        return
    for place, other, other_name in ((found.a, found.b, details.b), (found.b, found.a, details.a)):
        if not place.lines:
            continue
        first, *rest = place.lines
        related = [("or on this line", line) for line in rest] + [("the other side", line) for line in other.lines[:1]]
        causes = (Cause(text, Position(line.line, 1), Position(line.line, 1), line.file) for text, line in related)
        op = f" ({words.where(place)})" if words.where(place) else ""
        message = f"the first difference from {other_name} is here{op}: {found.pattern}"
        at = Position(first.line, 1)
        yield Located(first.file, Finding(DIVERGENCE.code, message, at, at, "; ".join(found.clues), tuple(causes)))
