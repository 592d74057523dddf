"""What runs keep, and what the language server makes of it."""

import asyncio
import gzip
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from lsprotocol import types

from fplint.cli import main
from fplint.domain.findings import Cause, Finding, Position
from fplint.domain.hazards import HAZARDS
from fplint.domain.located import Located
from fplint.domain.measurements import Hint
from fplint.workspace.measurements import MAX_RECORDS, Recorder, Store

EXAMPLES = Path(__file__).parents[2] / "examples"

# In fp16, `up` overflows on row 10.
MODEL = """\
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(64, 64)
        torch.nn.init.constant_(self.up.weight, 3e4)

    def forward(self, x):
        y = self.up(x)
        return y * 2

def get_inputs():
    return torch.rand(64, 64)
"""
LINE = "        y = self.up(x)\n"


def measure(path, row=10, message="too large", command="profile", recorder=None):
    """Keep a hazard and a hint on one row, with a cause on the next."""
    at, below = Position(row, 1), Position(row + 1, 1)
    finding = Finding("FP901", message, at, at, causes=(Cause("called from here", below, below, str(path)),))
    recorder = recorder or Recorder(command, str(path))
    recorder.keep([Located(str(path), finding)], [(str(path), Hint(row, "use bf16", message))])


async def rows(editor, text):
    """The rows of the hazards in this text, which have to be those of the hints too."""
    hazards = [each.range.start.line + 1 for each in await editor.type(text) if each.code == "FP901"]
    assert [hint.position.line + 1 for hint in await editor.hints()] == hazards
    return hazards


def kept(path):
    return [(finding.start.row, finding.message) for run in Store().about(path) for finding in run.findings]


@pytest.fixture
def model(project):
    return project.write("my model.py", MODEL)


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """A working directory for real runs, since the editor's project holds modules that must not be imported."""
    folder = tmp_path / "runs"
    folder.mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.mark.asyncio
async def test_a_profile_reaches_the_open_file(editor, elsewhere):
    (elsewhere / "a model.py").write_text(MODEL)
    editor = editor.beside(elsewhere / "a model.py")
    assert await editor.type(MODEL) == await editor.hints() == []
    assert CliRunner().invoke(main, ["profile", "a model.py"]).exit_code == 0
    await asyncio.wait_for(editor.client.hints_refreshed.wait(), 60)  # with no word from the editor

    [hazard] = [each for each in editor.client.diagnostics[editor.document.uri] if each.code == "FP901"]
    assert hazard.range == types.Range(types.Position(9, 8), types.Position(9, len(LINE) - 1))
    assert "`fplint profile 'a model.py'`" in hazard.message
    assert HAZARDS["FP901"].advice in hazard.message
    hover = await editor.client.text_document_hover_async(types.HoverParams(editor.document, hazard.range.start))
    assert HAZARDS["FP901"].page in hover.contents.value
    [hint] = await editor.hints()
    assert hint.position == hazard.range.end
    assert hint.label.startswith("use TF32 (adds 0.00")
    assert "fp16 overflows" in hint.tooltip
    assert "`fplint profile 'a model.py'`" in hint.tooltip
    assert [path.name for path in elsewhere.iterdir()] == ["a model.py"]


@pytest.mark.asyncio
async def test_a_failed_step_reaches_its_line(editor, elsewhere):
    text = (EXAMPLES / "late_nan.py").read_text()
    script = elsewhere / "train.py"
    script.write_text(text)
    command = [sys.executable, "-m", "fplint", "run", "train.py"]
    subprocess.run(command, capture_output=True, check=True)
    [failure] = [each for each in await editor.beside(script).type(text) if each.code == "FP916"]
    assert "p.log()" in text.splitlines()[failure.range.start.line]
    assert "the loss is NaN" in failure.message
    assert "`fplint run train.py`" in failure.message

    script.write_text("import no_such_module\n" + text)
    assert subprocess.run(command, capture_output=True).returncode == 1
    assert kept(script) != []  # a run that took no step has disproved nothing


@pytest.mark.asyncio
async def test_a_comparison_marks_both_sides_until_they_agree(editor, elsewhere, without_worker):
    a, b, port = elsewhere / "a.py", elsewhere / "b.py", MODEL.replace("y * 2", "y * 3")
    a.write_text(MODEL)
    b.write_text(port)
    assert CliRunner().invoke(main, ["compare", "a.py", "b.py"]).exit_code == 1
    for path, text, other in ((a, MODEL, b), (b, port, a)):
        [found] = await editor.beside(path).type(text)
        assert (found.code, found.range.start.line) == ("FP917", 10)
        assert "`fplint compare a.py b.py`" in found.message
        assert found.related_information[-1].location.uri == other.as_uri()
    b.write_text(MODEL)
    assert CliRunner().invoke(main, ["compare", "b.py", "a.py"]).exit_code == 0
    assert kept(a) == kept(b) == []


@pytest.mark.asyncio
async def test_a_measurement_follows_its_line(model, editor):
    measure(model)
    assert await rows(editor, "# edited while closed\n" + MODEL) == [11]
    [hazard] = await editor.type("\n\n" + MODEL)
    assert [cause.location.range.start.line + 1 for cause in hazard.related_information] == [13]
    assert await rows(editor, MODEL.replace("import torch\n\n", "")) == [8]
    assert await rows(editor, MODEL + "def half_typed(") == [10]
    head, forward = MODEL.split("    def forward")
    assert await rows(editor, f"class First:\n    def forward{forward}{head}") == [3]


@pytest.mark.asyncio
async def test_a_measurement_goes_when_its_line_changes(model, editor):
    measure(model)
    for changed in ("", LINE.replace("(x)", "(x.float())"), f"        with wide():\n    {LINE}"):
        assert await rows(editor, MODEL.replace(LINE, changed)) == []
    assert await rows(editor, MODEL) == [10]  # undone


@pytest.mark.asyncio
async def test_a_measurement_does_not_jump_to_a_twin_of_its_line(project, editor):
    text = f"{MODEL}\nclass Other:\n    def forward(self, x):\n{LINE}"
    measure(project.write("my model.py", text))
    assert await rows(editor, "\n" + text) == [11]
    assert await rows(editor, text.replace(LINE, "        y = x\n", 1)) == []


@pytest.mark.asyncio
async def test_damaged_records_are_ignored(model, editor, measurements):
    measure(model, row=11, command="run")
    [record] = measurements.iterdir()
    good = record.read_bytes()
    measure(model)
    assert sorted(await rows(editor, MODEL.replace("y * 2", "y"))) == [10]
    flipped = good[:40] + bytes([good[40] ^ 1]) + good[41:]
    wrong_shape = gzip.decompress(good).replace(b'"row": 11', b'"row": null')
    for damaged in (b"", b"text", good[:-9], flipped, *map(gzip.compress, (b"[]", b"{", b"\xff", wrong_shape))):
        record.write_bytes(damaged)
        assert await rows(editor, MODEL) == [10]
    record.unlink()
    record.mkdir()
    assert await rows(editor, MODEL) == [10]
    assert editor.client.messages == []


@pytest.mark.asyncio
async def test_files_as_people_save_them_are_measured_alike(project, editor):
    text = MODEL.replace("(x)\n", "(x)  # é\n").replace("import torch\n\n", "# coding: latin-1\nimport torch\n")
    link = project.root / "link.py"
    link.symlink_to("my model.py")
    with_bom = text.replace("latin-1", "utf-8")
    for saved in (text.replace("\n", "\r\n").encode("latin-1"), with_bom.encode("utf-8-sig")):
        project.write("my model.py", saved)
        measure(link)
        assert await rows(editor, text) == await rows(editor, "\ufeff" + text.replace("\n", "\r\n")) == [10]


@pytest.mark.asyncio
async def test_settings_and_noqa_silence_a_hazard(project, model, editor):
    measure(model, message="two\nlines")
    [hazard] = await editor.type(MODEL)
    assert hazard.message.startswith("two\\nlines\n")
    [noqa] = await editor.actions(9)
    silenced = editor.edited(noqa)
    measure(project.write("my model.py", silenced))
    assert await editor.type(silenced) == []
    measure(project.write("my model.py", MODEL))
    project.settings('ignore = ["FP901"]')
    assert await editor.type(MODEL) == []


@pytest.mark.asyncio
async def test_an_installed_package_shows_measurements_and_is_not_linted(project, editor):
    path = project.write(".venv/site-packages/library/layers.py", MODEL + project.BUG)
    measure(path)
    assert [each.code for each in await editor.beside(path).type(MODEL + project.BUG)] == ["FP901"]


def test_a_run_replaces_the_last_of_its_command_and_target(model, measurements, monkeypatch):
    measure(model, message="old")
    measure(model, row=11, command="run")
    monkeypatch.chdir(model.parents[1])
    measure(model.relative_to(Path.cwd()), message="new")
    assert sorted(kept(model)) == [(10, "new"), (11, "too large")]
    Recorder("profile", str(model)).keep([])
    assert kept(model) == [(11, "too large")]


def test_a_measurement_belongs_to_the_text_that_ran(project, model, measurements):
    layers = project.write("layers.py", MODEL)
    measure(model)
    [before] = Store().about(model)
    recorder = Recorder("profile", str(model))
    time.sleep(0.05)
    for path in (model, layers):
        path.write_text("# saved during the run\n" + MODEL)
    measure(model, recorder=recorder)
    assert [run.lines for run in Store().about(model)] == [before.lines]
    measure(layers, recorder=recorder)
    assert kept(layers) == []


def test_only_the_latest_runs_are_kept(model, measurements):
    measure(model, message="oldest")
    os.utime(next(measurements.iterdir()), (0, 0))
    (measurements / "notes.txt").touch()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: measure(model, recorder=Recorder("profile", f"{model}:Net({n})")), range(MAX_RECORDS)))
    assert kept(model) == [(10, "too large")] * MAX_RECORDS
    assert len(list(measurements.iterdir())) == MAX_RECORDS + 1


def test_the_folder_is_in_the_users_cache(model, tmp_path, monkeypatch):
    monkeypatch.delenv("FPLINT_MEASUREMENTS_DIR")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name, appauthor: tmp_path / "cache" / name)
    measure(model)
    assert len(list((tmp_path / "cache/fplint/measurements").iterdir())) == 1

    def homeless(name, appauthor):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.setattr("platformdirs.user_cache_path", homeless)
    measure(model)
    assert kept(model) == []


def test_a_cache_that_cannot_be_written_fails_no_command(model, measurements, without_worker):
    measurements.write_text("a file is in the way")
    result = CliRunner().invoke(main, ["profile", model.name, "--output-format", "concise"])
    assert (result.exit_code, "FP901" in result.stdout, kept(model)) == (0, True, [])
