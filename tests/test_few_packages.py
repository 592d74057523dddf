"""A GPU machine often has torch, NumPy, click and rich, and none of fplint's other dependencies."""

import json
import os
import subprocess
import sys

import pytest

LACKING = ("libcst", "platformdirs", "cattrs", "pygls", "pathspec", "yaml", "safetensors", "cloudpickle")
TRAINING = """
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
total = torch.tensor(256.0).bfloat16()
for step in range(30):
    total += 1
    model(torch.randn(8, 4) * (torch.nan if step == 25 else 1)).pow(2).mean().backward()
    optimizer.step()
"""
WATCH = "import fplint, runpy\nwith fplint.watch(output_format='concise'): runpy.run_path('train.py')"


@pytest.fixture
def python(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({LACKING}))")
    (tmp_path / "train.py").write_text(TRAINING)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))}
    env.pop("FPLINT_MEASUREMENTS_DIR", None)

    def run(*command):
        return subprocess.run([sys.executable, *command], cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def test_a_model_is_profiled(python, tmp_path):
    (tmp_path / "model.py").write_text("from torch import nn\ndef get_model(): return nn.Linear(8, 8)\n")
    done = python("-m", "fplint", "profile", "model.py", "--input", "4x8", "--output-format", "json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["recipes"]


@pytest.mark.parametrize("command", [("-m", "fplint", "run", "train.py"), ("-c", WATCH)], ids=["run", "watch"])
def test_a_run_is_watched_under_settings_that_name_lint_rules(python, tmp_path, command):
    (tmp_path / "pyproject.toml").write_text("[tool.fplint]\nignore = ['FP2', 'half-ema', 'failed-step']")
    done = python(*command)
    assert done.returncode == 0, done.stderr
    assert "FP912" in done.stderr
    assert "A failure was silenced" in done.stderr


def test_a_code_that_no_rule_could_have_is_still_refused(python):
    done = python("-m", "fplint", "run", "train.py", "--select", "FP999")
    assert (done.returncode, "no rule matches 'FP999'" in done.stderr) == (2, True)
