"""`fplint compare` on targets."""

import json
import os
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from fplint.cli import main

MODEL = """\
import torch
from torch import nn

import activation


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 4)

    def forward(self, x):
        return self.last(self.drop(activation.gelu(self.first(x))))


def half():
    return Net().cuda().bfloat16()


def compiled():
    open("notes.txt", "w").write("changed")
    return torch.compile(Net())
"""
SCRIPT = """\
import torch
from model import Net

net = Net().cuda()
for _ in range(100):
    with torch.autocast("cuda", torch.bfloat16):
        net(torch.randn(4, 8).cuda()).sum().backward()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command beside two versions of a project, of which the newer has another GELU."""
    for folder, form in (("old", "none"), ("new", "tanh")):
        (root := tmp_path / folder).mkdir()
        (root / "model.py").write_text(MODEL)
        (root / "train.py").write_text(SCRIPT)
        body = f"    return F.gelu(x, approximate={form!r})  # <script>[bold]\x1b[2J"
        (root / "activation.py").write_text(f"from torch.nn import functional as F\ndef gelu(x):\n{body}\n")
    monkeypatch.chdir(tmp_path)

    def run(line, status):
        result = CliRunner().invoke(main, ["compare", *line.split()], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.stderr if status == 2 else result.stdout

    return run


@pytest.mark.usefixtures("without_worker")
def test_two_versions_of_a_project_each_get_their_own_modules(run):
    first = json.loads(run("old/model.py new/model.py --output-format json", 1))["first"]
    assert [first[side]["lines"][0] for side in "ab"] == [
        {"file": os.path.join(folder, "activation.py"), "line": 3}  # noqa: PTH118
        for folder in ("old", "new")
    ]
    assert first["last_agreed"]["b"]["layer"] == "first"


@pytest.mark.usefixtures("without_worker")
def test_source_stays_text(run):
    text = run("old/model.py:Net new/model.py:Net --input 4x8", 1)
    assert "<script>[bold]" in text
    assert "\x1b" not in text
    run("old/model.py:Net new/model.py:Net --input 4x8 --output-format html -o report.html", 1)
    page = Path("report.html").read_text()
    assert "&lt;script&gt;[bold]" in page
    assert "<script" not in page


@pytest.mark.usefixtures("without_worker")
@pytest.mark.parametrize(
    "line", ["old/model.py:half old/model.py:Net --inputs x.pt --train", "old/train.py old/model.py:Net"]
)
def test_a_side_runs_in_the_precision_that_it_asks_for(run, line):
    torch.save(torch.linspace(-2, 2, 32).view(4, 8), "x.pt")
    found = json.loads(run(f"{line} --output-format json", 0))
    assert (found["verdict"], found["explained_by"], found["closer"]) == ("rounding", "bf16", "b")


@pytest.mark.usefixtures("without_worker")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("old/model.py new/model.py:Nope", "cannot load B (new/model.py:Nope)"),
        ("old/model.py:Net new/model.py:Net --input 4x9", "running A (old/model.py:Net) failed"),
        ("old/model.py x.pt", "old/model.py is a target and x.pt is not"),
        ("x.pt x.pt --train", "nothing runs"),
        ("old/model.py new/model.py --terms 4", "for tensor files"),
        ("x.pt x.pt -o x.pt", "x.pt"),
    ],
)
def test_a_mistake_gets_a_message(run, line, message):
    torch.save(torch.ones(2), "x.pt")
    assert message in run(line, 2)


def test_inductor_really_runs_in_the_sandbox(run):
    Path("notes.txt").write_text("kept")
    found = json.loads(run("old/model.py:Net old/model.py:compiled --input 4x8 --output-format json", 0))
    assert found["judged"] == [{"side": "b", "layer": "", "why": "it is compiled"}]
    assert not [note for note in found["assumptions"] if "refused" in note]
    assert Path("notes.txt").read_text() == "kept"
