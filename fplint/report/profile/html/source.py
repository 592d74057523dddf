"""Lay out the source around the lines to blame."""

import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from fplint.domain.blame import Blame, Line
from fplint.report.profile import blame_words

_CONTEXT = 2  # lines on each side
_WIDEST = 300


@dataclass(frozen=True)
class SourceRow:
    number: int
    text: str
    line: Line | None
    is_top: bool
    is_repaired: bool


def excerpts(blame: Blame) -> Iterator[tuple[str, list[SourceRow]]]:
    """Yield each stretch of a file that has a top line, a caller of one, or a line of the repair, the worst first."""
    top, repair = blame_words.top_lines(blame.lines), blame.repair or blame.closest
    repaired = [(each.file, each.line) for each in repair.lines] if repair else []
    lines = {(each.file, each.line): each for each in blame.lines}
    marked = [(line.file, line.line) for line in top]
    marked += [(each.file, each.line) for line in top for each in line.callers] + repaired
    for file in dict.fromkeys(file for file, _ in marked if file):
        wanted = [number for name, number in marked if name == file and number]
        near = {number + offset for number in wanted for offset in range(-_CONTEXT, _CONTEXT + 1)}
        numbers = sorted(number for number in near if number in wanted or linecache.getline(file, number))
        runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0])]
        for run in sorted(runs, key=lambda run: min(wanted.index(number) for number in run if number in wanted)):
            texts = [linecache.getline(file, number).rstrip().expandtabs(4)[:_WIDEST] for number in run]
            indent = min((len(text) - len(text.lstrip()) for text in texts if text), default=0)
            found = [lines.get((file, number)) for number in run]
            rows = zip(run, texts, found, strict=True)
            yield (
                file,
                [SourceRow(at, text[indent:], line, line in top, (file, at) in repaired) for at, text, line in rows],
            )
