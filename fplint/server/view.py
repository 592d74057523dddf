"""Presents one analysis in the terms of the Language Server Protocol."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from lsprotocol import types
from pygls.workspace import PositionCodec

from fplint.domain.findings import Cause, Edit, Finding, Position
from fplint.server.analysis import Analysis
from fplint.workspace.noqa import Suppressions
from fplint.workspace.notices import UNCHECKED, UNUSED_SUPPRESSION
from fplint.workspace.rules import catalogue
from fplint.workspace.text import line_at, split_lines

FIX_ALL = f"{types.CodeActionKind.SourceFixAll.value}.fplint"


class LspView:
    def __init__(self, uri: str, analysis: Analysis, codec: PositionCodec) -> None:
        self._uri = uri
        self._findings = analysis.findings
        self._codec = codec
        self._bom = "\ufeff" if analysis.text.startswith("\ufeff") else ""
        self._lines = split_lines(analysis.text.removeprefix(self._bom))

    def diagnostics(self) -> list[types.Diagnostic]:
        return [self._diagnostic(finding) for finding in self._findings]

    def quick_fixes(self, selected: types.Range) -> Iterator[types.CodeAction]:
        """Yields actions for the findings on the selected lines. The cursor need not be on the very column."""
        suppressions = Suppressions(self._lines)
        for finding in self._findings:
            if finding.end.row <= selected.start.line or finding.start.row > selected.end.line + 1:
                continue
            if fix := finding.fix:
                title = f"{finding.code}: {fix.message}{'' if fix.safe else ' (may change behaviour)'}"
                yield self._action(title, finding, fix.edits, preferred=fix.safe)
            if finding.code not in UNCHECKED and finding.code != UNUSED_SUPPRESSION.code:
                yield self._action(f"{finding.code}: add noqa to this line", finding, [suppressions.addition(finding)])

    def fix_all(self, fixed: str) -> types.CodeAction:
        # The end of a text that ends in a newline is the start of the row after it.
        rows = len(self._lines) + (1 if self._lines[-1].endswith(("\n", "\r")) else 0)
        everything = Edit(Position(1, 1), Position(rows, len(line_at(self._lines, rows)) + 1), fixed)
        return types.CodeAction("fplint: apply all safe fixes", kind=FIX_ALL, edit=self._edit([everything]))

    def hover(self, at: types.Position) -> types.Hover | None:
        """Returns the page of each finding under the pointer, or of a code that is written there."""
        row = at.line + 1
        spans = [(finding.code, finding.start, finding.end) for finding in self._findings]
        spans += [
            (match[0], Position(row, match.start() + 1), Position(row, match.end() + 1))
            for match in re.finditer(r"\bFP\d{3}\b", line_at(self._lines, row))
        ]
        codes = {code for code, start, end in spans if self._position(start) <= at <= self._position(end)}
        pages = [f"# {code} {rule.name}\n\n{rule.page}" for code, rule in catalogue().items() if code in codes]
        return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, "\n\n".join(pages))) if pages else None

    def _diagnostic(self, finding: Finding) -> types.Diagnostic:
        causes = [types.DiagnosticRelatedInformation(self._location(cause), cause.message) for cause in finding.causes]
        return types.Diagnostic(
            self._range(finding.start, finding.end),
            f"{finding.message}\nhelp: {finding.help}" if finding.help else finding.message,
            severity=types.DiagnosticSeverity.Error if finding.code in UNCHECKED else types.DiagnosticSeverity.Warning,
            code=finding.code,
            source="fplint",
            tags=[types.DiagnosticTag.Unnecessary] if finding.code == UNUSED_SUPPRESSION.code else None,
            related_information=causes or None,
        )

    def _location(self, cause: Cause) -> types.Location:
        if cause.filename is None:
            return types.Location(self._uri, self._range(cause.start, cause.end))
        start, end = (types.Position(at.row - 1, at.column - 1) for at in (cause.start, cause.end))
        return types.Location(Path(cause.filename).as_uri(), types.Range(start, end))

    def _action(self, title: str, finding: Finding, edits: Iterable[Edit], preferred: bool = False) -> types.CodeAction:
        return types.CodeAction(
            title,
            kind=types.CodeActionKind.QuickFix,
            diagnostics=[self._diagnostic(finding)],
            is_preferred=preferred,
            edit=self._edit(edits),
        )

    def _edit(self, edits: Iterable[Edit]) -> types.WorkspaceEdit:
        changes = [types.TextEdit(self._range(edit.start, edit.end), edit.content) for edit in edits]
        return types.WorkspaceEdit(changes={self._uri: changes})

    def _range(self, start: Position, end: Position) -> types.Range:
        return types.Range(self._position(start), self._position(end))

    def _position(self, position: Position) -> types.Position:
        """Converts a position for the client, which counts columns in UTF-16 or UTF-8 units and not in characters."""
        bom = self._bom if position.row == 1 else ""
        before = bom + line_at(self._lines, position.row)[: position.column - 1]
        return types.Position(position.row - 1, self._codec.client_num_units(before))
