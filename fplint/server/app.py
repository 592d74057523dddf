"""Handles the editor's messages."""

import asyncio
from pathlib import Path

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from fplint import __version__
from fplint.server.analysis import Analysis, BackgroundLinter
from fplint.server.view import FIX_ALL, LspView
from fplint.workspace.sources import is_notebook

# Many editors cannot watch files for a server, so it looks at the settings itself.
_SETTINGS_POLL_SECONDS = 2


class _Document:
    """A document is an open file. One lint of it runs at a time, and keystrokes meanwhile cause one more."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.analysis: Analysis | None = None
        self.stale = False
        self.task: asyncio.Task[None] | None = None


class Server(LanguageServer):
    def __init__(self) -> None:
        # Whole texts, because pygls applies ranges wrongly after a form feed.
        super().__init__("fplint", __version__, text_document_sync_kind=types.TextDocumentSyncKind.Full)
        self.linter = BackgroundLinter(self._complain)
        self.documents: dict[str, _Document] = {}
        self.watcher: asyncio.Task[None] | None = None

    def refresh(self, uri: str) -> None:
        if document := self.documents.get(uri):
            document.stale = True
            if document.task is None or document.task.done():
                document.task = asyncio.create_task(self._lint(uri, document))

    async def current(self, uri: str) -> Analysis | None:
        """Returns the analysis of the text as it is now. An edit from an older one would land in the wrong place."""
        document = self.documents.get(uri)
        if document is None or document.task is None:
            return None
        await asyncio.wait([document.task])
        return None if document.stale else document.analysis

    def view(self, uri: str, analysis: Analysis) -> LspView:
        return LspView(uri, analysis, self.workspace.position_codec)

    async def watch_settings(self) -> None:
        while True:
            await asyncio.sleep(_SETTINGS_POLL_SECONDS)
            for uri, document in self.documents.items():
                idle = document.task is not None and document.task.done()
                if idle and document.analysis and document.analysis.settings != self.linter.settings(document.path):
                    self.refresh(uri)

    async def _lint(self, uri: str, document: _Document) -> None:
        while document.stale:
            document.stale, document.analysis = False, None
            opened = self.workspace.get_text_document(uri)
            document.analysis = await self.linter.analyse(document.path, opened.source)
        diagnostics = self.view(uri, document.analysis).diagnostics() if document.analysis else []
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, diagnostics, opened.version))

    def _complain(self, problem: str) -> None:
        self.window_show_message(types.ShowMessageParams(types.MessageType.Error, f"fplint: {problem}"))


def serve() -> None:
    """Serves one client over standard input and output."""
    server = Server()
    kinds = types.CodeActionOptions(code_action_kinds=[types.CodeActionKind.QuickFix, FIX_ALL])
    server.feature(types.INITIALIZED)(_initialized)
    server.feature(types.TEXT_DOCUMENT_DID_OPEN)(_opened)
    server.feature(types.TEXT_DOCUMENT_DID_CHANGE)(_changed)
    server.feature(types.TEXT_DOCUMENT_DID_SAVE)(_saved)
    server.feature(types.TEXT_DOCUMENT_DID_CLOSE)(_closed)
    server.feature(types.WORKSPACE_DID_CHANGE_WATCHED_FILES)(_refresh_all)
    server.feature(types.WORKSPACE_DID_CHANGE_CONFIGURATION)(_refresh_all)
    server.feature(types.TEXT_DOCUMENT_CODE_ACTION, kinds)(_code_actions)
    server.feature(types.TEXT_DOCUMENT_HOVER)(_hover)
    try:
        server.start_io()
    finally:
        server.linter.close()


def _initialized(ls: Server, _params: types.InitializedParams) -> None:
    ls.watcher = asyncio.create_task(ls.watch_settings())


def _opened(ls: Server, params: types.DidOpenTextDocumentParams) -> None:
    uri = params.text_document.uri
    on_disk = uri.startswith("file:") and to_fs_path(uri)
    path = Path(on_disk or Path(ls.workspace.root_path or ".", "untitled.py")).absolute()
    if params.text_document.language_id == "python" or path.suffix == ".py":
        # A plugin that shows a notebook as a script sends Python under the notebook's name.
        ls.documents.setdefault(uri, _Document(path.with_suffix(".py") if is_notebook(path) else path))
        ls.refresh(uri)


def _changed(ls: Server, params: types.DidChangeTextDocumentParams) -> None:
    ls.refresh(params.text_document.uri)


def _saved(ls: Server, _params: types.DidSaveTextDocumentParams) -> None:
    for uri, document in ls.documents.items():
        analysis = document.analysis
        if analysis and (analysis.depends_on_other_files or analysis.settings != ls.linter.settings(document.path)):
            ls.refresh(uri)


def _closed(ls: Server, params: types.DidCloseTextDocumentParams) -> None:
    document = ls.documents.pop(params.text_document.uri, None)
    if document and document.task:
        document.task.cancel()
        ls.text_document_publish_diagnostics(types.PublishDiagnosticsParams(params.text_document.uri, []))


def _refresh_all(ls: Server, _params: object) -> None:
    for uri in ls.documents:
        ls.refresh(uri)


async def _code_actions(ls: Server, params: types.CodeActionParams) -> list[types.CodeAction]:
    uri = params.text_document.uri
    analysis = await ls.current(uri)
    if analysis is None:
        return []
    view = ls.view(uri, analysis)
    # Editors ask at every move of the cursor, so fixing the whole file waits until it is asked for by kind.
    only = params.context.only or [types.CodeActionKind.QuickFix]
    actions = list(view.quick_fixes(params.range)) if types.CodeActionKind.QuickFix in only else []
    if any(kind in ("source", "source.fixAll", FIX_ALL) for kind in only):
        fixed = await ls.linter.fixed_text(analysis)
        if fixed is not None and ls.workspace.get_text_document(uri).source == analysis.text:
            actions.append(view.fix_all(fixed))
    return actions


async def _hover(ls: Server, params: types.HoverParams) -> types.Hover | None:
    analysis = await ls.current(params.text_document.uri)
    return ls.view(params.text_document.uri, analysis).hover(params.position) if analysis else None
