"""Render findings for people, in the full and concise formats and as diffs."""

import difflib
import io
import unicodedata
from collections.abc import Sequence

from click import style

from fplint.domain.findings import Position
from fplint.domain.located import Located
from fplint.report.plain import plain

_EXCERPT_WIDTH = 160


def concise(findings: Sequence[Located]) -> str:
    """Return one line for each finding: `path:row:column: CODE message`."""
    return "".join(f"{_heading(located, colour=False)}\n" for located in findings)


def full(findings: Sequence[Located]) -> str:
    """Return each finding with its source line, causes and advice. `click.echo` drops the colours off a terminal."""
    return "".join(_block(located) for located in findings)


def diff(path: str, before: bytes, after: bytes) -> bytes:
    """Return a unified diff in the file's own encoding, which `git apply` and `patch -p1` accept."""
    old, new = (f"{side}/{plain(path).lstrip('/')}".encode() for side in "ab")
    lines = difflib.diff_bytes(difflib.unified_diff, list(io.BytesIO(before)), list(io.BytesIO(after)), old, new)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def where(located: Located, position: Position) -> str:
    """Return `path:row`, or `path:cell 3:row` in a notebook."""
    place = located.place(position)
    # At the start of a line, "::" would be a command to GitHub Actions.
    path = f"./{located.path}" if located.path.lstrip().startswith("::") else located.path
    return f"{plain(path)}:{'' if place.cell is None else f'cell {place.cell}:'}{place.row}"


def _heading(located: Located, *, colour: bool) -> str:
    finding = located.finding
    location, code = f"{where(located, finding.start)}:{finding.start.column}:", finding.code
    if colour:
        location, code = style(location, bold=True), style(code, fg="red", bold=True)
    return f"{location} {code} {plain(finding.message)}"


def _block(located: Located) -> str:
    finding = located.finding
    row = str(located.place(finding.start).row)
    margin = " " * len(row)
    lines = [_heading(located, colour=True)]
    if located.line.strip():
        excerpt, marks = _excerpt(located)
        lines += [f"{margin} |", f"{row} | {excerpt}", f"{margin} | {style(marks, fg='red', bold=True)}"]
    notes = [f"{plain(cause.message)} at {where(located.home_of(cause), cause.start)}" for cause in finding.causes]
    if finding.help:
        notes.append(f"help: {plain(finding.help)}")
    if finding.fix:
        notes.append(f"fix (--fix{'' if finding.fix.safe else ' --unsafe-fixes'}): {plain(finding.fix.message)}")
    return "\n".join([*lines, *(f"{margin} = {note}" for note in notes), "", ""])


def _excerpt(located: Located) -> tuple[str, str]:
    """Return the line, cut around the finding if it is long, and the carets under it."""
    finding, line = located.finding, located.line.rstrip()
    start = finding.start.column - 1
    end = finding.end.column - 1 if finding.end.row == finding.start.row else len(line)
    first = max(0, start - _EXCERPT_WIDTH // 4) if len(line) > _EXCERPT_WIDTH else 0
    last = first + _EXCERPT_WIDTH
    opening, closing = "..." if first > 0 else "", "..." if last < len(line) else ""
    pieces = (opening + line[first:start], line[start : min(end, last)], line[end:last])
    before, marked, after = (plain(piece.replace("\t", "    ")) for piece in pieces)
    return before + marked + after + closing, " " * _width(before) + "^" * max(1, _width(marked))


def _width(text: str) -> int:
    visible = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in ("W", "F") else 1 for char in visible)
