"""`fplint profile` on scripts that clear up and overwrite their last run."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import pytest

from fplint.targets.sandbox import landlock

CLEARS_UP = """
import logging, os, shutil, sys, time
import torch
from torch import nn

shutil.rmtree("out"); os.makedirs("out")
os.system("rm -rf logs && mkdir logs")
logging.basicConfig(filename="logs/train.log", filemode="w")
os.rename("last.pt", "last.bak"); torch.save({"migrated": True}, "last.pt"); os.remove("last.bak")
with open("data.pt", "wb") as file: torch.save(torch.randn(8, 8), file)
data = torch.load("data.pt")

class Model(nn.Linear):
    def forward(self, x):
        open("config.json", "w").write("also while it is profiled")
        return super().forward(x)

def train():
    model = Model(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    try:
        while True:
            model(data).square().mean().backward()
            optimizer.step()
    finally:
        torch.save(model.state_dict(), "out/best.pt")
"""
COMMAND = [sys.executable, "-m", "fplint", "profile"]


@pytest.fixture
def profile(project, temp, snapshot):
    def run(ending, *options, target="train.py"):
        Path("train.py").write_text(CLEARS_UP + textwrap.dedent(ending))
        before = snapshot(project)
        result = subprocess.run([*COMMAND, target, *options], capture_output=True, text=True, check=False)
        assert snapshot(project) == before
        assert not list(temp.iterdir())
        return result

    return run


def test_a_script_gives_a_full_report_and_changes_nothing(profile):
    result = profile(
        "os.system('echo > last.pt; echo noise'); print('chatter')\ntrain()", "--train", "--output-format", "json"
    )
    report = json.loads(result.stdout)
    assert (result.returncode, len(report["layers"])) == (0, 1)
    assert "chatter" in result.stderr
    assert "`echo > last.pt; echo noise`. --allow-processes" in result.stdout


def test_an_imported_file_and_a_metric_change_nothing(profile, project):
    (project / "metric.py").write_text(
        "import os\ndef gap(a, b):\n    open('last.pt', 'w')\n    return (a - b).max()\n"
    )
    options = ("--input", "4x8", "--metric", "metric.py:gap")
    assert profile("", *options, target="train.py:Model(8, 2)").returncode == 0


def test_a_script_that_raises_changes_nothing(profile):
    result = profile("open('missing.csv')\ntrain()")
    assert (result.returncode, "missing.csv" in result.stderr, "--writable" in result.stderr) == (2, True, False)


@pytest.mark.skipif(not landlock.version(), reason="needs Landlock")
@pytest.mark.parametrize(
    ("failing", "said"),
    [
        ("import ctypes\nassert ctypes.CDLL(None).fopen(b'last.pt', b'w')", "--writable DIR"),
        ("import subprocess\nsubprocess.run(['tar', 'cf', 'all.tar', 'config.json'], check=True)", "--allow-processes"),
    ],
)
def test_a_script_that_fails_on_a_refused_write_is_told_why(profile, failing, said):
    result = profile(f"{failing}\ntrain()")
    assert (result.returncode, said in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGTERM, -15), (os.kill, 9, -9), (os.killpg, 9, -9)],
    ids=["ctrl-c", "terminate", "kill", "kill-group"],
)
def test_an_interrupted_profile_leaves_nothing(project, temp, snapshot, send, number, status):
    waits = (
        "print('ready', flush=True)\nwhile True:\n    try: time.sleep(1)\n    except KeyboardInterrupt: pass\ntrain()"
    )
    Path("train.py").write_text(CLEARS_UP + waits)
    before = snapshot(project)
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores Ctrl-C
    process = subprocess.Popen(
        [*COMMAND, "train.py"], stderr=subprocess.PIPE, start_new_session=True, preexec_fn=listen
    )
    assert b"ready\n" in process.stderr
    send(process.pid, number)
    process.communicate(timeout=60)  # the pipe closes once the worker and the cleanup process have ended
    assert process.returncode == status
    assert snapshot(project) == before
    assert not list(temp.iterdir())
