"""Reads `# noqa` comments: what they silence, which are unused, and how to add one."""

import re
import tokenize
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from fplint.domain.findings import Edit, Finding, Fix, Position
from fplint.workspace.notices import UNUSED_SUPPRESSION
from fplint.workspace.text import line_at

_CODE = re.compile(r"[A-Z]+[0-9]+", re.IGNORECASE)
_DIRECTIVE = re.compile(
    rf"#\s*(?P<file>fplint\s*:\s*)?noqa\b(?P<colon>\s*:\s*(?P<codes>{_CODE.pattern}(?:[,\s]+{_CODE.pattern})*\b)?)?",
    re.IGNORECASE,
)
_OURS = re.compile(r"FP[0-8][0-9]{2}")  # FP9xx come from runs, so `check` cannot tell whether they are used
_MENTION = re.compile(r"noqa.*FP[0-9]", re.IGNORECASE)


@dataclass(frozen=True)
class _Directive:
    row: int
    match: re.Match[str]  # within its whole line

    @property
    def codes(self) -> list[str]:
        return _CODE.findall((self.match["codes"] or "").upper())

    def covers(self, code: str) -> bool:
        return code in self.codes or self.match["colon"] is None


@dataclass(frozen=True)
class _Layout:
    comments: dict[int, int]  # row -> offset of its comment
    comment_rows: dict[int, int]  # row -> the row that can hold its comment, past strings and backslashes
    statements: dict[int, int]  # row -> first row of its logical line


class Suppressions:
    """These are one file's `# noqa` comments. The file is tokenised only if a comment can matter."""

    def __init__(self, lines: Sequence[str]) -> None:
        self._lines = lines
        self._used: set[tuple[_Directive, str]] = set()

    def named_codes(self) -> set[str]:
        if not any(map(_MENTION.search, self._lines)):
            return set()
        return {code for directive in self._directives for code in directive.codes}

    def silence(self, finding: Finding) -> bool:
        """Returns whether a comment silences the finding; that comment then counts as used."""
        covering = [
            directive
            for directive in self._directives
            if directive.covers(finding.code) and (directive.match["file"] or directive.row in self._rows_of(finding))
        ]
        self._used.update((directive, finding.code) for directive in covering)
        return bool(covering)

    def unused(self, known: Collection[str]) -> Iterator[Finding]:
        """Yields a finding for each unused comment. Call it after every finding has been through `silence`."""
        if not self.named_codes():
            return
        for directive in self._directives:
            ours = [code for code in directive.codes if _OURS.fullmatch(code) and code != UNUSED_SUPPRESSION.code]
            stale = [code for code in ours if (directive, code) not in self._used]
            if stale:
                named = ", ".join(code if code in known else f"{code} (no such rule)" for code in stale)
                start, end = (Position(directive.row, offset + 1) for offset in directive.match.span())
                fix = Fix("Remove the unused suppression", (_removal(directive, stale),), safe=True)
                yield Finding(
                    UNUSED_SUPPRESSION.code, f"unused suppression of {named}", start, end, "remove it", fix=fix
                )

    def addition(self, finding: Finding) -> Edit:
        """Returns the edit that silences a finding."""
        row = self._layout.comment_rows.get(finding.start.row, finding.start.row)
        for directive in self._directives:
            if directive.row == row and directive.codes and not directive.match["file"]:
                at = Position(row, directive.match.end() + 1)
                return Edit(at, at, f", {finding.code}")
        line = line_at(self._lines, row)
        return Edit(Position(row, len(line.rstrip()) + 1), Position(row, len(line) + 1), f"  # noqa: {finding.code}")

    def drops_comment(self, fix: Fix) -> bool:
        """Returns whether applying the fix would lose a comment."""
        written = "".join(edit.content for edit in fix.edits)
        for edit in fix.edits:
            for row in range(edit.start.row, edit.end.row + 1):
                line = line_at(self._lines, row)
                offset = self._layout.comments.get(row) if "#" in line else None
                replaced = offset is not None and edit.start <= Position(row, offset + 1) < edit.end
                if replaced and line[offset:].rstrip() not in written:
                    return True
        return False

    def _rows_of(self, finding: Finding) -> set[int]:
        """Returns the first row, and the last if it is in the same statement: formatters move comments there."""
        first, last = finding.start.row, finding.end.row
        rows = {first, last} if self._layout.statements.get(first) == self._layout.statements.get(last) else {first}
        return {self._layout.comment_rows.get(row, row) for row in rows}

    @cached_property
    def _directives(self) -> list[_Directive]:
        rows = [row for row, line in enumerate(self._lines, start=1) if "noqa" in line.lower()]
        return [
            _Directive(row, match)
            for row in rows
            if row in self._layout.comments
            for match in _DIRECTIVE.finditer(self._lines[row - 1], self._layout.comments[row])
        ]

    @cached_property
    def _layout(self) -> _Layout:
        layout = _Layout({}, {}, {})
        first = statement = 1
        lines = (line.rstrip("\r\n") + "\n" for line in self._lines)
        with suppress(tokenize.TokenError, SyntaxError):  # syntax that is newer than this Python
            for token in tokenize.generate_tokens(lines.__next__):
                row, offset = token.start
                if token.type == tokenize.COMMENT:
                    layout.comments[row] = offset
                elif token.type in (tokenize.NL, tokenize.NEWLINE):
                    layout.comment_rows.update(dict.fromkeys(range(first, row + 1), row))
                    layout.statements.update(dict.fromkeys(range(first, row + 1), statement))
                    first = row + 1
                    statement = first if token.type == tokenize.NEWLINE else statement
        return layout


def _removal(directive: _Directive, stale: Collection[str]) -> Edit:
    match, row = directive.match, directive.row
    if kept := [code for code in _CODE.findall(match["codes"]) if code.upper() not in stale]:
        return Edit(Position(row, match.start("codes") + 1), Position(row, match.end("codes") + 1), ", ".join(kept))
    line = match.string.rstrip("\r\n")
    before, words = line[: match.start()], line[match.end() :].lstrip(" \t,-#").rstrip()
    end = Position(row, len(line) + 1)
    if words:
        return Edit(Position(row, len(before) + 1), end, f"# {words}")
    if before.strip():
        return Edit(Position(row, len(before.rstrip()) + 1), end, "")
    return Edit(Position(row, 1), Position(row + 1, 1), "")
