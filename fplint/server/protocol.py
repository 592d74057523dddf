"""Keeps the text of notebook cells, which editors send as edits even to a server that asks for whole texts."""

from collections.abc import Iterator
from typing import Any

from lsprotocol import types
from pygls.protocol import LanguageServerProtocol, lsp_method

from fplint.domain.findings import Edit, Position
from fplint.workspace.text import apply_edits, line_at, split_lines


class Protocol(LanguageServerProtocol):
    @lsp_method(types.NOTEBOOK_DOCUMENT_DID_CHANGE)
    def lsp_notebook_document__did_change(self, params: types.DidChangeNotebookDocumentParams) -> Iterator[Any]:
        cells = params.change.cells or types.NotebookDocumentCellChanges()
        edited, cells.text_content = cells.text_content or (), None
        self.workspace.update_notebook_document(params)
        for cell in edited:
            for change in cell.changes:
                whole = self._changed(self.workspace.get_text_document(cell.document.uri).source, change)
                self.workspace.update_text_document(cell.document, types.TextDocumentContentChangeWholeDocument(whole))
        yield self.fm.features[types.NOTEBOOK_DOCUMENT_DID_CHANGE], (params,), None

    def _changed(self, text: str, change: types.TextDocumentContentChangeEvent) -> str:
        if not isinstance(change, types.TextDocumentContentChangePartial):
            return change.text
        lines = split_lines(text)

        def position(at: types.Position) -> Position:
            line, in_line = line_at(lines, at.line + 1), types.Position(0, at.character)
            column = self.workspace.position_codec.position_from_client_units([f"{line}\n"], in_line).character
            return Position(at.line + 1, min(column, len(line)) + 1)

        return apply_edits(text, [Edit(position(change.range.start), position(change.range.end), change.text)])
