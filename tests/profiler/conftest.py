import textwrap

import pytest
import torch
from click.testing import CliRunner

from fplint.cli import main


@pytest.fixture(autouse=True)
def _seeded_and_emulated(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("fplint.profiler.options.local_gpu", lambda: "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the ranks that torchrun starts


@pytest.fixture
def profile_file(tmp_path, monkeypatch, without_worker):
    """Write model.py and run `fplint profile` on it."""
    monkeypatch.chdir(tmp_path)

    def run(source, *options, name="model.py"):
        (tmp_path / name).write_text("import torch\nfrom torch import nn\n" + textwrap.dedent(source))
        return CliRunner().invoke(main, ["profile", name, *options], catch_exceptions=False)

    return run


@pytest.fixture
def relative():
    return lambda value, exact: ((value.double() - exact).norm() / exact.norm()).item()
