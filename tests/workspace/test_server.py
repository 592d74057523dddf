import asyncio
import sys

import pytest
import pytest_asyncio
from lsprotocol import types
from pytest_lsp import ClientServerConfig, client_capabilities

from fplint.workspace.rules import catalogue

pytestmark = pytest.mark.asyncio


class Editor:
    """One open document, whose text is never saved."""

    def __init__(self, client, path):
        self.client = client
        self.document = types.TextDocumentIdentifier(path.as_uri())
        self.text, self.version = None, 0

    def send(self, text):
        uri, self.version = self.document.uri, self.version + 1
        if self.text is None:
            item = types.TextDocumentItem(uri, "python", self.version, text)
            self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        else:
            versioned = types.VersionedTextDocumentIdentifier(self.version, uri)
            change = types.TextDocumentContentChangeWholeDocument(text)
            self.client.text_document_did_change(types.DidChangeTextDocumentParams(versioned, [change]))
        self.text = text

    async def published(self):
        await asyncio.wait_for(self.client.wait_for_notification(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS), 60)
        return list(self.client.diagnostics[self.document.uri])

    async def type(self, text):
        self.send(text)
        return await self.published()

    async def actions(self, line, only=None):
        cursor = types.Range(types.Position(line, 0), types.Position(line, 0))
        params = types.CodeActionParams(self.document, cursor, types.CodeActionContext([], only))
        return list(await self.client.text_document_code_action_async(params))

    def edited(self, action):
        """Apply the action as a client that counts in UTF-16 does."""
        lines = [line.decode().encode("utf-16-le") for line in self.text.encode().splitlines(keepends=True)]
        data = b"".join(lines)
        for edit in sorted(action.edit.changes[self.document.uri], key=lambda edit: edit.range.start, reverse=True):
            start, end = (
                sum(map(len, lines[: at.line])) + 2 * at.character for at in (edit.range.start, edit.range.end)
            )
            data = data[:start] + edit.new_text.encode("utf-16-le") + data[end:]
        return data.decode("utf-16-le")


@pytest_asyncio.fixture
async def editor(project):
    # If the server or its worker imported any of these from the project, they would fail.
    for module in ("torch", "signal", "pickle", "random"):
        project.write(f"{module}.py", "raise SystemExit('the project was imported')")
    client = await ClientServerConfig([sys.executable, "-P", "-m", "fplint", "server"]).start()
    capabilities = client_capabilities("visual-studio-code")
    await client.initialize_session(types.InitializeParams(capabilities, root_uri=project.root.as_uri()))
    yield Editor(client, project.root / "my model.py")
    await client.shutdown_session()
    await client.stop()


def codes(diagnostics):
    return [diagnostic.code for diagnostic in diagnostics]


async def test_diagnostics_follow_the_unsaved_text(project, editor):
    [diagnostic] = await editor.type(project.HALF)
    assert (diagnostic.code, diagnostic.source, diagnostic.range.start) == ("FP201", "fplint", types.Position(3, 12))
    assert diagnostic.related_information[0].location.range.start.line == 2
    assert await editor.type(project.FIXED) == []
    assert codes(await editor.type(project.BUG)) == ["FP503"]
    editor.client.text_document_did_close(types.DidCloseTextDocumentParams(editor.document))
    assert await editor.published() == []


async def test_half_typed_code_gives_at_most_one_diagnostic(project, editor):
    for length in range(0, len(project.HALF), 5):
        assert codes(await editor.type(project.HALF[:length])) in ([], ["FP001"], ["FP201"])
    assert codes(await editor.type("x = f'{" + "a or " * 50_000 + "a}'")) == ["FP003"]
    assert codes(await editor.type("x = '\ud83d'\n" + project.BUG)) == ["FP503"]
    assert editor.client.messages == []


async def test_a_burst_of_keystrokes_ends_on_the_last_text(project, editor):
    for length in range(len(project.BUG) + 1):
        editor.send(project.BUG[:length])
    fix, _ = await editor.actions(1)
    assert editor.edited(fix) == project.FIXED
    assert codes(editor.client.diagnostics[editor.document.uri]) == ["FP503"]


async def test_fixes_and_noqa_land_right_after_non_ascii_text(project, editor):
    def dressed(text):
        return "# coding: latin-1\r\n\f\r\n" + text.replace("y =", "s = 'é😀'; y =").replace("\n", "\r\n")

    [diagnostic] = await editor.type(dressed(project.BUG))
    assert diagnostic.range.start == types.Position(3, len("s = 'é..'; y = "))
    fix, noqa = await editor.actions(3)
    assert fix.is_preferred
    assert editor.edited(fix) == dressed(project.FIXED)
    [fix_all] = await editor.actions(0, only=["source.fixAll"])
    assert editor.edited(fix_all) == dressed(project.FIXED)
    assert await editor.actions(0) == []
    assert await editor.type(editor.edited(noqa)) == []

    for ending in ("  # noqa: E501 long", "  # why", " + \\\n  1", ' + f("""\n""")'):
        await editor.type(project.BUG.rstrip() + ending)
        assert await editor.type(editor.edited((await editor.actions(1))[-1])) == []


async def test_hover_shows_the_rules_page(project, editor):
    async def hover(line, character):
        params = types.HoverParams(editor.document, types.Position(line, character))
        return await editor.client.text_document_hover_async(params)

    await editor.type(project.BUG + "z = 1  # noqa: FP001\n")
    assert catalogue()["FP503"].page in (await hover(1, 8)).contents.value
    assert catalogue()["FP001"].page in (await hover(2, 16)).contents.value
    assert await hover(0, 3) is None
    assert await hover(99, 0) is None


async def test_settings_are_reloaded_and_broken_ones_are_named_once(project, editor):
    assert codes(await editor.type(project.BUG)) == ["FP503"]
    project.settings('ignore = ["FP503"]')
    assert await editor.published() == []  # with no word from the editor
    project.settings("ignore = [")
    assert await editor.type(project.BUG + "\n") == await editor.type(project.BUG) == []
    assert ["pyproject.toml" in message.message for message in editor.client.messages] == [True]
    for table, expected in (("", ["FP503"]), ('exclude = ["my *"]', [])):
        change = types.FileEvent(project.settings(table).as_uri(), types.FileChangeType.Changed)
        editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([change]))
        assert codes(await editor.published()) == expected


async def test_saving_an_imported_module_refreshes_its_importer(project, editor):
    (project.root / "torch.py").unlink()
    assert codes(await editor.type(project.TRAIN)) == ["FP101"]
    saved = types.TextDocumentIdentifier(project.write("policy.py", project.POLICY).as_uri())
    editor.client.text_document_did_save(types.DidSaveTextDocumentParams(saved))
    assert await editor.published() == []


async def test_saving_a_config_refreshes_the_models_that_it_casts(project, editor):
    editor = Editor(editor.client, project.write("net.py", ""))
    project.write("main.py", "from net import Net\nNet().to(config.dtype)\n")
    text = (
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, scores, padding):\n"
        "        return scores.masked_fill(padding, -1e9)\n"
    )
    assert await editor.type(text) == []
    config = project.write("my run.yaml", "name: é\ndtype: float16\n").as_uri()
    editor.client.text_document_did_save(types.DidSaveTextDocumentParams(types.TextDocumentIdentifier(config)))
    [diagnostic] = await editor.published()
    cause = diagnostic.related_information[-2]
    assert (diagnostic.code, cause.message) == ("FP401", "float16")
    assert (cause.location.uri, cause.location.range.start) == (config, types.Position(1, 7))
