"""Presents one analysis in the terms of the Language Server Protocol."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lsprotocol import types
from pygls.workspace import PositionCodec

from fplint.domain.files import with_line_feeds
from fplint.domain.findings import Cause, Edit, Finding, Position
from fplint.domain.hazards import ERROR_SOURCE
from fplint.server.analysis import Analysis
from fplint.workspace.noqa import Suppressions
from fplint.workspace.notebooks import Notebook
from fplint.workspace.notices import UNCHECKED, UNUSED_SUPPRESSION, Uncheckable
from fplint.workspace.rules import documented
from fplint.workspace.sources import Script, Source
from fplint.workspace.text import line_at, split_lines

FIX_ALL = f"{types.CodeActionKind.SourceFixAll.value}.fplint"
# On saving, VS Code asks all cells at once for the plain kind, and would apply the notebook's edits many times over.
FIX_NOTEBOOK = f"notebook.{FIX_ALL}"

_SEVERITIES = {
    **dict.fromkeys(UNCHECKED, types.DiagnosticSeverity.Error),
    ERROR_SOURCE.code: types.DiagnosticSeverity.Information,
}


@dataclass(frozen=True)
class _EditorText:
    """This is the part of what was linted that one URI names: a whole file, or a cell."""

    uri: str
    first_row: int  # in the text that was linted
    lines: Sequence[str]


class LspView:
    def __init__(self, analysis: Analysis, codec: PositionCodec) -> None:
        self._findings, self._hints, self._texts = analysis.findings, analysis.hints, analysis.texts
        self._codec = codec
        try:
            self._source: Source = analysis.result.job.source()
        except Uncheckable:  # its one finding is at the very start
            self._source = Script("", "utf-8")
        self._lines = split_lines(self._source.text)
        rows = [cell.first_row for cell in self._source.cells] or [1]
        self._parts = [
            _EditorText(uri, row, split_lines(text))
            for (uri, text), row in zip(self._texts.items(), rows, strict=False)
        ]
        self.fix_all_kind = FIX_NOTEBOOK if isinstance(self._source, Notebook) else FIX_ALL

    def diagnostics(self, uri: str) -> list[types.Diagnostic]:
        return [self._diagnostic(finding) for finding in self._findings_in(uri)]

    def quick_fixes(self, uri: str, selected: types.Range) -> Iterator[types.CodeAction]:
        """Yields actions for the findings on the selected lines. The cursor need not be on the very column."""
        suppressions = Suppressions(self._lines)
        for finding in self._findings_in(uri):
            span = self._range(finding.start, finding.end)
            if span.end.line < selected.start.line or span.start.line > selected.end.line:
                continue
            if fix := finding.fix:
                title = f"{finding.code}: {fix.message}{'' if fix.safe else ' (may change behaviour)'}"
                yield self._action(title, finding, fix.edits, preferred=fix.safe)
            can_be_silenced = finding.code not in UNCHECKED and finding.code != UNUSED_SUPPRESSION.code
            if can_be_silenced and self._source.accepts(noqa := suppressions.addition(finding)):
                yield self._action(f"{finding.code}: add noqa to this line", finding, [noqa])

    def fix_all(self, fixed: bytes) -> types.CodeAction:
        return types.CodeAction("fplint: apply all safe fixes", kind=self.fix_all_kind, edit=self._rewrite(fixed))

    def hover(self, uri: str, at: types.Position) -> types.Hover | None:
        """Returns the page of each finding under the pointer, or of a code that is written there."""
        spans = [(finding.code, finding.start, finding.end) for finding in self._findings_in(uri)]
        spans += [
            (match[0], Position(row, match.start() + 1), Position(row, match.end() + 1))
            for row in (part.first_row + at.line for part in self._parts if part.uri == uri)
            for match in re.finditer(r"\bFP\d{3}\b", line_at(self._lines, row))
        ]
        codes = {code for code, start, end in spans if self._position(start) <= at <= self._position(end)}
        pages = [f"# {code} {rule.name}\n\n{rule.page}" for code, rule in documented().items() if code in codes]
        return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, "\n\n".join(pages))) if pages else None

    def inlay_hints(self, shown: types.Range) -> list[types.InlayHint]:
        """Returns the hints at the ends of these lines. A tooltip that is a plain string is never read as Markdown."""
        return [
            types.InlayHint(self._line_end(hint.row), hint.label, tooltip=hint.detail, padding_left=True)
            for hint in self._hints
            if shown.start.line < hint.row <= shown.end.line + 1
        ]

    def _findings_in(self, uri: str) -> list[Finding]:
        return [finding for finding in self._findings if self._part_at(finding.start).uri == uri]

    def _diagnostic(self, finding: Finding) -> types.Diagnostic:
        causes = [types.DiagnosticRelatedInformation(self._location(cause), cause.message) for cause in finding.causes]
        return types.Diagnostic(
            self._range(finding.start, finding.end),
            f"{finding.message}\nhelp: {finding.help}" if finding.help else finding.message,
            severity=_SEVERITIES.get(finding.code, types.DiagnosticSeverity.Warning),
            code=finding.code,
            source="fplint",
            tags=[types.DiagnosticTag.Unnecessary] if finding.code == UNUSED_SUPPRESSION.code else None,
            related_information=causes or None,
        )

    def _location(self, cause: Cause) -> types.Location:
        if cause.filename is None:
            return types.Location(self._part_at(cause.start).uri, self._range(cause.start, cause.end))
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
        if isinstance(self._source, Notebook):
            return self._rewrite(self._source.edited(edits))
        changes = [types.TextEdit(self._range(edit.start, edit.end), edit.content) for edit in edits]
        return types.WorkspaceEdit(changes={self._parts[0].uri: changes})

    def _rewrite(self, contents: bytes) -> types.WorkspaceEdit:
        """Returns the edit that replaces each part which differs in these contents of the file."""
        if isinstance(self._source, Notebook):
            texts = [cell["source"] for cell in json.loads(contents)["cells"]]
        else:
            texts = [contents.decode()]
        changes = {}
        for part, text in zip(self._parts, texts, strict=True):
            old = self._texts[part.uri]
            if text != old.removeprefix("\ufeff"):
                *above, last = with_line_feeds(old).split("\n")
                start = types.Position(0, self._codec.client_num_units(_bom(old)))
                end = types.Position(len(above), self._codec.client_num_units(last))
                changes[part.uri] = [types.TextEdit(types.Range(start, end), text)]
        return types.WorkspaceEdit(changes=changes)

    def _part_at(self, position: Position) -> _EditorText:
        return next(part for part in reversed(self._parts) if part.first_row <= position.row)

    def _line_end(self, row: int) -> types.Position:
        return self._position(Position(row, len(line_at(self._lines, row)) + 1))

    def _range(self, start: Position, end: Position) -> types.Range:
        return types.Range(self._position(start), self._position(end))

    def _position(self, position: Position) -> types.Position:
        """Converts a position for the client, which counts columns in UTF-16 or UTF-8 units and not in characters."""
        part = self._part_at(position)
        row = position.row - part.first_row
        written, linted = line_at(part.lines, row + 1), line_at(self._lines, position.row)
        # A BOM, and the indent of a whole cell, were taken off before linting.
        taken_off = len(written) - len(linted) if written.endswith(linted) else 0
        return types.Position(row, self._codec.client_num_units(written[: taken_off + position.column - 1]))


def _bom(text: str) -> str:
    return "\ufeff" if text.startswith("\ufeff") else ""
