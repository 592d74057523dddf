"""Handles the editor's messages."""

import asyncio
import os
import sys
from pathlib import Path
from typing import BinaryIO

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from fplint import __version__
from fplint.domain.files import is_notebook
from fplint.server.analysis import Analysis, BackgroundLinter
from fplint.server.protocol import Protocol
from fplint.server.view import FIX_ALL, FIX_NOTEBOOK, LspView

# Many editors cannot watch files for a server, so it looks at the settings and the measurements itself.
_POLL_SECONDS = 2

_PYTHON_CELLS = types.NotebookDocumentSyncOptions(
    [types.NotebookDocumentFilterWithCells([types.NotebookCellLanguage("python")])]
)


class _Document:
    """A document is an open file or notebook. One lint runs at a time, and keystrokes meanwhile cause one more."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.analysis: Analysis | None = None
        self.published: Analysis | None = None
        self.stale = False
        self.task: asyncio.Task[None] | None = None


class Server(LanguageServer):
    def __init__(self) -> None:
        # Whole texts, because pygls applies ranges wrongly after a form feed.
        super().__init__("fplint", __version__, types.TextDocumentSyncKind.Full, _PYTHON_CELLS, protocol_cls=Protocol)
        self.linter = BackgroundLinter(self._complain)
        self.documents: dict[str, _Document] = {}
        self.watcher: asyncio.Task[None] | None = None

    def path_of(self, uri: str) -> Path:
        on_disk = uri.startswith("file:") and to_fs_path(uri)
        return Path(on_disk or Path(self.workspace.root_path or ".", "untitled")).absolute()

    def open(self, uri: str, path: Path) -> None:
        self.documents.setdefault(uri, _Document(path))
        self.refresh(uri)

    def close(self, uri: str) -> None:
        document = self.documents.pop(uri, None)
        if document and document.task:
            document.task.cancel()
            for part in document.published.texts if document.published else [uri]:
                self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(part, []))

    def refresh(self, uri: str) -> None:
        if document := self.documents.get(uri):
            document.stale = True
            if document.task is None or document.task.done():
                document.task = asyncio.create_task(self._lint(uri, document))

    def texts(self, uri: str) -> dict[str, str]:
        """Returns a file's text, or those of a notebook's Python cells, by URI."""
        notebook = self.workspace.get_notebook_document(notebook_uri=uri)
        if notebook is None:
            return {uri: self.workspace.get_text_document(uri).source}
        code = (cell.document for cell in notebook.cells if cell.kind == types.NotebookCellKind.Code)
        opened = {cell: self.workspace.get_text_document(cell) for cell in code}
        return {cell: text.source for cell, text in opened.items() if text.language_id == "python"}

    def owner(self, uri: str) -> str:
        """Returns the notebook that a cell is in. A file is its own owner."""
        notebook = self.workspace.get_notebook_document(cell_uri=uri)
        return notebook.uri if notebook else uri

    async def current(self, uri: str) -> Analysis | None:
        """Returns the analysis of the text as it is now. An edit from an older one would land in the wrong place."""
        document = self.documents.get(self.owner(uri))
        if document is None or document.task is None:
            return None
        await asyncio.wait([document.task])
        return None if document.stale else document.analysis

    def view(self, analysis: Analysis) -> LspView:
        return LspView(analysis, self.workspace.position_codec)

    async def watch_disk(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            for uri, document in self.documents.items():
                idle = document.task is not None and document.task.done()
                if idle and document.analysis and self.linter.is_outdated(document.analysis):
                    self.refresh(uri)

    async def _lint(self, uri: str, document: _Document) -> None:
        while document.stale:
            document.stale, document.analysis = False, None
            document.analysis = await self.linter.analyse(document.path, self.texts(uri))
        if document.analysis:
            self._publish(document.analysis, document.published)
            document.published = document.analysis

    def _publish(self, analysis: Analysis, earlier: Analysis | None) -> None:
        view = self.view(analysis)
        for uri in {**(earlier.texts if earlier else {}), **analysis.texts}:  # a deleted cell's are cleared
            version = self.workspace.get_text_document(uri).version
            self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, view.diagnostics(uri), version))
        # The editor asks for hints after an edit, but cannot know of a new run or new settings.
        is_news = earlier and earlier.hints != analysis.hints and earlier.texts == analysis.texts
        can = self.client_capabilities.workspace
        if is_news and can and can.inlay_hint and can.inlay_hint.refresh_support:
            self.workspace_inlay_hint_refresh(None)

    def _complain(self, problem: str) -> None:
        text = problem.replace("](", "] (")  # VS Code would show `[text](command:name)` as a link
        self.window_show_message(types.ShowMessageParams(types.MessageType.Error, f"fplint: {text}"))


def serve() -> None:
    """Serves one client over standard input and output."""
    server = Server()
    kinds = types.CodeActionOptions(code_action_kinds=[types.CodeActionKind.QuickFix, FIX_ALL, FIX_NOTEBOOK])
    server.feature(types.INITIALIZED)(_initialized)
    server.feature(types.TEXT_DOCUMENT_DID_OPEN)(_opened)
    server.feature(types.TEXT_DOCUMENT_DID_CHANGE)(_changed)
    server.feature(types.TEXT_DOCUMENT_DID_SAVE)(_saved)
    server.feature(types.TEXT_DOCUMENT_DID_CLOSE)(_closed)
    server.feature(types.NOTEBOOK_DOCUMENT_DID_OPEN)(_notebook_opened)
    server.feature(types.NOTEBOOK_DOCUMENT_DID_CHANGE)(_notebook_changed)
    server.feature(types.NOTEBOOK_DOCUMENT_DID_CLOSE)(_notebook_closed)
    server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)(_refresh_all)
    server.feature(types.WORKSPACE_DID_CHANGE_CONFIGURATION)(_refresh_all)
    server.feature(types.TEXT_DOCUMENT_CODE_ACTION, kinds)(_code_actions)
    server.feature(types.TEXT_DOCUMENT_HOVER)(_hover)
    server.feature(types.TEXT_DOCUMENT_INLAY_HINT)(_inlay_hints)
    try:
        server.start_io(_take_standard_input())
    finally:
        server.linter.close()


def _take_standard_input() -> BinaryIO:
    """Returns the editor's pipe, and leaves the null device in its place for workers to inherit.

    On Windows, a new Python hangs at start-up while its parent is reading the same pipe.
    """
    pipe = os.fdopen(os.dup(sys.stdin.fileno()), "rb")
    with Path(os.devnull).open("rb") as null:
        os.dup2(null.fileno(), sys.stdin.fileno())
    return pipe


def _initialized(ls: Server, _params: types.InitializedParams) -> None:
    ls.watcher = asyncio.create_task(ls.watch_disk())


def _opened(ls: Server, params: types.DidOpenTextDocumentParams) -> None:
    uri = params.text_document.uri
    path = ls.path_of(uri)
    if params.text_document.language_id == "python" or path.suffix == ".py":
        # A plugin that shows a notebook as a script sends Python under the notebook's name.
        ls.open(uri, path.with_suffix(".py") if is_notebook(path) or not uri.startswith("file:") else path)


def _changed(ls: Server, params: types.DidChangeTextDocumentParams) -> None:
    ls.refresh(params.text_document.uri)


def _saved(ls: Server, _params: types.DidSaveTextDocumentParams) -> None:
    for uri, document in ls.documents.items():
        analysis = document.analysis
        if analysis and (analysis.depends_on_other_files or ls.linter.is_outdated(analysis)):
            ls.refresh(uri)


def _closed(ls: Server, params: types.DidCloseTextDocumentParams) -> None:
    ls.close(params.text_document.uri)


def _notebook_opened(ls: Server, params: types.DidOpenNotebookDocumentParams) -> None:
    uri = params.notebook_document.uri
    ls.open(uri, ls.path_of(uri).with_suffix(".ipynb"))


def _notebook_changed(ls: Server, params: types.DidChangeNotebookDocumentParams) -> None:
    ls.refresh(params.notebook_document.uri)


def _notebook_closed(ls: Server, params: types.DidCloseNotebookDocumentParams) -> None:
    ls.close(params.notebook_document.uri)


def _refresh_all(ls: Server, _params: object) -> None:
    for uri in ls.documents:
        ls.refresh(uri)


async def _code_actions(ls: Server, params: types.CodeActionParams) -> list[types.CodeAction]:
    uri = params.text_document.uri
    analysis = await ls.current(uri)
    if analysis is None:
        return []
    view = ls.view(analysis)
    # Editors ask at every move of the cursor, so fixing the whole file waits until it is asked for by kind.
    only = params.context.only or [types.CodeActionKind.QuickFix]
    actions = list(view.quick_fixes(uri, params.range)) if types.CodeActionKind.QuickFix in only else []
    if any(f"{view.fix_all_kind}.".startswith(kind + ".") for kind in only):
        fixed = await ls.linter.fixed(analysis)
        if fixed is not None and ls.texts(ls.owner(uri)) == analysis.texts:
            actions.append(view.fix_all(fixed))
    return actions


async def _hover(ls: Server, params: types.HoverParams) -> types.Hover | None:
    analysis = await ls.current(params.text_document.uri)
    return ls.view(analysis).hover(params.text_document.uri, params.position) if analysis else None


async def _inlay_hints(ls: Server, params: types.InlayHintParams) -> list[types.InlayHint]:
    analysis = await ls.current(params.text_document.uri)
    return ls.view(analysis).inlay_hints(params.range) if analysis else []
