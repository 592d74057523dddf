import os
import sys
from pathlib import Path

import pytest
from lsprotocol import types

from fplint.workspace.rules import catalogue

pytestmark = pytest.mark.asyncio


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
    editor = editor.beside(project.write("net.py", ""))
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


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_workers_do_not_inherit_the_editors_pipe(project, editor):
    """On Windows they would hang on it."""
    await editor.type(project.BUG)
    server = Path("/proc", str(editor.client._server.pid))
    workers = [pid for file in server.glob("task/*/children") for pid in file.read_text().split()]
    assert {Path("/proc", pid, "fd/0").readlink() for pid in workers} == {Path(os.devnull)}
