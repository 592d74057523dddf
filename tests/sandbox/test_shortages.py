"""Running out of memory or disk is exit status 2 and a message. Status 1 would be a verdict on the model."""

import resource
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import fplint
from fplint.cli import main
from fplint.domain.errors import FplintError

PETABYTE = 2**50


def test_comparing_more_than_fits(project):
    torch.save(torch.ones(1).expand(PETABYTE), "a.pt")
    with (project / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (PETABYTE,)})
    for name in ("a.pt", "a.npy"):
        result = CliRunner().invoke(main, ["compare", name, name])
        assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
        assert "out of memory" in result.stderr


def test_a_recipe_that_runs_out_of_memory_gets_no_verdict():
    class Greedy(nn.Linear):
        def forward(self, x):
            torch.empty(PETABYTE if x.dtype == torch.bfloat16 else 1)
            return super().forward(x)

    with pytest.raises(FplintError, match=r"(?s)under bf16.*out of memory"):
        fplint.profile(Greedy(4, 4), torch.ones(2, 4), formats="bf16")


def test_a_worker_that_runs_out_of_memory(sandboxed, capfd):
    with pytest.raises(FplintError, match="out of memory"):
        sandboxed(f"bytearray({PETABYTE})")
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("room", [0, 100, 2000], ids=["for nothing", "not for the job", "not for the result"])
def test_a_full_disk(project, room):
    (project / "model.py").write_text("from torch import nn\ndef get_model(): return nn.Linear(4, 4)")
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    command = [sys.executable, "-B", "-m", "fplint", "profile", "model.py"]
    result = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert result.stderr.startswith("fplint: error: out of disk space")


def test_a_crash_is_no_verdict_either(monkeypatch):
    monkeypatch.setattr("fplint.cli.compare._of_files", lambda *_: 1 / 0)
    result = CliRunner().invoke(main, ["compare", "a.pt", "b.pt"])
    assert result.exit_code == 2
    assert "ZeroDivisionError" in result.stderr
