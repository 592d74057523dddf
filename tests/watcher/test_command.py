"""`fplint run` is compared with `python`, in real processes."""

import json
import runpy
import subprocess
import sys
import textwrap

import pytest
from click.testing import CliRunner

import fplint
from fplint.cli import main

TRAINING = """
import sys, torch
torch.manual_seed(0)
class Net(torch.nn.Linear):
    def forward(self, x):
        return (super().forward(x).half() * x.amax().half()).float()
model = Net(16, 16)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
total = torch.tensor(256.0).bfloat16()
for step in range(30):
    x = torch.randn(8, 16) * (1000 if step == 25 else 1)
    total += 1
    model(x).pow(2).mean().backward()
    optimizer.step()
"""


@pytest.fixture
def python(tmp_path):
    def run(source, *command, name="train.py"):
        (tmp_path / name).write_bytes(source if isinstance(source, bytes) else textwrap.dedent(source).encode())
        return subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


# A background job starts with the signal ignored.
INTERRUPT = "import signal as s; s.signal(s.SIGINT, s.default_int_handler); s.raise_signal(s.SIGINT)"
RUN = ("-m", "fplint", "run")


@pytest.mark.parametrize("ending", ["sys.exit(3)", "sys.exit('stopped')", "1 / 0", "pass", "x = = 1"])
def test_a_script_runs_as_under_python(python, tmp_path, ending):
    (tmp_path / "helper.py").write_text("NAME = 'helper'")
    source = (
        "\ufeffimport atexit, sys, helper\r\natexit.register(lambda: print(helper.NAME))\r\n"
        "print(__name__, __file__, sys.argv, sys.path[0], 'torch' in sys.modules, 'numpy' in sys.modules)\r\n"
        f"{ending}\r\n"
    ).encode()
    bare = python(source, "my train.py", "--lr", "-o", name="my train.py")
    watched = python(source, *RUN, "my train.py", "--", "--lr", "-o", name="my train.py")
    assert (watched.returncode, watched.stdout) == (bare.returncode, bare.stdout)
    assert [line for line in watched.stderr.splitlines() if not line.startswith("fplint:")] == bare.stderr.splitlines()


def test_the_report_and_a_saved_step_that_the_profiler_opens(python, tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "step.py").write_text("mine")
    result = python(TRAINING, *RUN, "train.py", "--output-format", "json", "-o", "r.json", "--save-step", "saved")
    report = json.loads((tmp_path / "r.json").read_text())
    failure = report["failure"]
    assert (result.returncode, result.stdout, report["schema"], report["steps"]) == (0, "", 1, 30)
    assert [(each["code"], each["line"]) for each in report["hazards"]] == [("FP912", 12)]
    assert (failure["step"], failure["cause"], failure["line"]) == (25, "precision", 6)
    assert (tmp_path / "saved" / "step.py").read_text() == "mine"

    options = ("--formats", "fp16", "--output-format", "concise")
    assert "train.py:6:1: FP901" in python(TRAINING, "-m", "fplint", "profile", failure["saved"], *options).stdout


def test_the_report_survives_ctrl_c(python, tmp_path):
    source = TRAINING.replace("step == 25", "False") + INTERRUPT
    result = python(source, *RUN, "train.py")
    assert result.returncode == 130
    assert "KeyboardInterrupt" in result.stderr
    assert result.stderr.endswith("fplint: No step failed. 30 steps, 1 warning.\n")


@pytest.mark.parametrize(
    ("comment", "settings", "codes"),
    [
        ("", "", ["FP912", "FP916"]),
        ("  # noqa: FP912", "", ["FP916"]),
        ("", "ignore = ['failed-step']", ["FP912"]),
        ("", "select = ['FP2']", []),
    ],
)
def test_findings_obey_noqa_and_the_settings(tmp_path, capsys, comment, settings, codes):
    (tmp_path / "pyproject.toml").write_text(f"[tool.fplint]\n{settings}")
    (tmp_path / "train.py").write_text(TRAINING.replace("total += 1", f"total += 1{comment}"))
    with fplint.watch(output_format="sarif"):
        runpy.run_path(str(tmp_path / "train.py"))
    assert [each["ruleId"] for each in json.loads(capsys.readouterr().err)["runs"][0]["results"]] == codes


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["missing.py"], "cannot run missing.py"),
        (["train.py", "-o", "train.py"], "would replace the Python file"),
        (["train.py", "-o", "data.txt", "--", "--data=data.txt"], "which this command reads"),
        (["train.py", "--select", "XY1"], "no rule matches"),
    ],
)
def test_bad_options_are_refused_before_the_script_runs(tmp_path, monkeypatch, arguments, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("open('ran', 'w')")
    (tmp_path / "data.txt").touch()
    result = CliRunner().invoke(main, ["run", *arguments])
    assert (result.exit_code, said in result.stderr, (tmp_path / "ran").exists()) == (2, True, False)


RANKS = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(8):
    x = torch.randn(4, 4) / (step != 5 or dist.get_rank() != 1)
    loss = model(x).pow(2).mean()
    if sys.argv[1] == "raises" and not loss.isfinite():
        raise ArithmeticError
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("then", ["goes on", "raises"])
def test_a_nan_on_one_of_two_ranks_is_named_once_and_both_exit(python, monkeypatch, then):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
    result = python(RANKS, *torchrun, *RUN, "train.py", then)
    assert (result.returncode == 0) == (then == "goes on")
    assert "FP916 step 5 on rank 1" in result.stderr
    assert (result.stderr.count("fplint: Step 5 failed because of data."), result.stderr.count("fplint: ")) == (1, 1)
