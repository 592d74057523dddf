import pytest
from lsprotocol import types

from fplint.workspace.rules import catalogue

pytestmark = pytest.mark.asyncio


class Notebook:
    """An open notebook that is never saved. A cell that starts with "md:" is Markdown."""

    def __init__(self, editor, path, *texts):
        self.editor, self.client, self.uri, self.made = editor, editor.client, path.as_uri(), 0
        self.cells = [self.cell(text) for text in texts]
        document = types.NotebookDocument(self.uri, "jupyter-notebook", 0, [cell.entry for cell in self.cells])
        opened = types.DidOpenNotebookDocumentParams(document, [cell.item for cell in self.cells])
        self.client.notebook_document_did_open(opened)

    def cell(self, text):
        self.made += 1
        uri = f"vscode-notebook-cell{self.uri.removeprefix('file')}#c{self.made}%3D"
        cell = type(self.editor)(self.client, uri)
        cell.text, is_code = text, not text.startswith("md:")
        cell.entry = types.NotebookCell(types.NotebookCellKind.Code if is_code else types.NotebookCellKind.Markup, uri)
        cell.item = types.TextDocumentItem(uri, "python" if is_code else "markdown", 0, text)
        return cell

    def change(self, **changes):
        event = types.NotebookDocumentChangeEvent(cells=types.NotebookDocumentCellChanges(**changes))
        notebook = types.VersionedNotebookDocumentIdentifier(1, self.uri)
        self.client.notebook_document_did_change(types.DidChangeNotebookDocumentParams(notebook, event))

    def type(self, cell, start, end, text):
        span = types.Range(types.Position(*start), types.Position(*end))
        versioned = types.VersionedTextDocumentIdentifier(1, cell.document.uri)
        change = types.TextDocumentContentChangePartial(span, text)
        self.change(text_content=[types.NotebookDocumentCellContentChanges(versioned, [change])])

    def splice(self, start, count, *texts):
        gone, new = self.cells[start : start + count], [self.cell(text) for text in texts]
        self.cells[start : start + count] = new
        array = types.NotebookCellArrayChange(start, count, [cell.entry for cell in new])
        opened, closed = [cell.item for cell in new], [cell.document for cell in gone]
        self.change(structure=types.NotebookDocumentCellChangeStructure(array, opened, closed))

    def shown(self, cell):
        return list(self.client.diagnostics.get(cell.document.uri, ()))

    async def found(self):
        """Each finding as (cell, line, character, code)."""
        await self.cells[-1].hints()  # a request is answered after the lint
        return [
            (number, each.range.start.line, each.range.start.character, each.code)
            for number, cell in enumerate(self.cells)
            for each in self.shown(cell)
        ]


async def test_cells_see_earlier_cells_past_magics_and_markdown(project, editor):
    imports, *rest = project.HALF.splitlines(keepends=True)
    cells = f"%matplotlib inline\n{imports}", "md: # (", "".join(rest[:2]), "%%bash\nls (", "!ls\n" + "".join(rest[2:])
    notebook = Notebook(editor, project.root / "my notes.ipynb", *cells)
    assert await notebook.found() == [(4, 1, 12, "FP201")]
    cause = notebook.shown(notebook.cells[4])[0].related_information[0].location
    assert (cause.uri, cause.range.start.line) == (notebook.cells[2].document.uri, 1)
    hover = types.HoverParams(notebook.cells[4].document, types.Position(1, 14))
    assert catalogue()["FP201"].page in (await editor.client.text_document_hover_async(hover)).contents.value

    notebook.splice(2, 1, rest[0])
    assert await notebook.found() == []
    notebook.splice(3, 0, rest[1])
    assert await notebook.found() == [(5, 1, 12, "FP201")]
    flagged = notebook.cells[5]
    notebook.splice(5, 1)
    assert await notebook.found() == notebook.shown(flagged) == []


async def test_keystrokes_land_after_form_feeds_and_emoji(project, editor):
    notebook = Notebook(editor, project.root / "n.ipynb", "import torch", "")
    cell = notebook.cells[1]
    notebook.type(cell, (0, 0), (0, 0), "\f\r\n")
    notebook.type(cell, (1, 0), (1, 0), "s = '😀'; y = torch.log(torch.rand(3))")
    assert await notebook.found() == []
    notebook.type(cell, (1, 24), (1, 24), "1 + ")
    assert await notebook.found() == [(1, 1, 14, "FP503")]
    notebook.type(cell, (1, 0), (1, 14), "(")
    assert [(number, code) for number, _, _, code in await notebook.found()] == [(1, "FP001")]

    closed = [each.document for each in notebook.cells]
    params = types.DidCloseNotebookDocumentParams(types.NotebookDocumentIdentifier(notebook.uri), closed)
    editor.client.notebook_document_did_close(params)
    assert await notebook.found() == []


async def test_fixes_stay_in_their_cells(project, editor):
    fixed = project.CALL.replace("log(1 + ", "log1p(")
    texts = ["import torch", f"%env A=1\r\ny = {project.CALL}", f"z = {project.CALL}\n", f"  w = {project.CALL}"]
    notebook = Notebook(editor, project.root / "n.ipynb", *texts)
    _, first, second, indented = notebook.cells
    assert await notebook.found() == [(1, 1, 4, "FP503"), (2, 0, 4, "FP503"), (3, 0, 6, "FP503")]
    assert await first.actions(0) == await indented.actions(0) == []

    fix, noqa = await first.actions(1)
    assert list(fix.edit.changes) == [first.document.uri]
    assert first.edited(fix) == f"%env A=1\r\ny = {fixed}"
    assert first.edited(noqa) == f"{first.text}  # noqa: FP503"

    assert await first.actions(0, only=["source.fixAll"]) == []
    [everything] = await first.actions(0, only=["notebook.source.fixAll"])
    assert [first.edited(everything), second.edited(everything)] == [first.edited(fix), f"z = {fixed}\n"]


async def test_a_notebook_follows_the_settings_and_may_be_empty(project, editor):
    project.settings('per-file-ignores = { "*.ipynb" = ["FP503"] }')
    notebook = Notebook(editor, project.root / "n.ipynb")
    notebook.splice(0, 0, project.BUG, project.HALF)
    assert await notebook.found() == [(1, 3, 12, "FP201")]
    assert editor.client.messages == []
