"""What users stored with a released fplint still opens. The folder is named for the commit that wrote its files."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import fplint
from fplint.cli import main

STORED = Path(__file__).with_name("f25f2db")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))
    return lambda command: CliRunner().invoke(main, command.split(), catch_exceptions=False)


@pytest.mark.parametrize("name", ["plan.json", "report.json"])
def test_a_plan_opens_whole_and_applies(name):
    stored = json.loads((STORED / "plan.json").read_text())
    assert stored["overrides"]
    assert fplint.Plan.load(STORED / name).to_dict() == stored
    source = runpy.run_path(str(STORED / "model.py"))
    x = source["get_inputs"]()
    exact = source["get_model"]().double()(x.double())
    with fplint.emulate(stored["recipe"]):
        output = fplint.apply(source["get_model"](), STORED / name)(x)
    assert ((output - exact).norm() / exact.norm()).item() == pytest.approx(stored["error"], rel=0.05)


def keys(data, path=""):
    if isinstance(data, list):
        return {key for item in data for key in keys(item, path)}
    if isinstance(data, dict):
        return {key for name, item in data.items() for key in keys(item, f"{path}/{name}")}
    return {path}


def test_a_plan_still_holds_and_a_report_keeps_its_keys(run):
    result = run("profile model.py --check plan.json --formats tf32 --output-format json")
    assert result.exit_code == 0
    assert keys(json.loads((STORED / "report.json").read_text())) <= keys(json.loads(result.stdout))


def test_a_baseline_hides_its_finding(run):
    assert "FP201" in run("check --no-cache model.py").stdout
    assert run("check --no-cache model.py --baseline baseline.json").exit_code == 0


@pytest.mark.parametrize("name", ["flag", "autocast", "cast", "traced"])
def test_a_model_saved_under_a_plan_still_follows_it(name):
    saved = torch.load(STORED / "models.pt", weights_only=False)[name]
    with fplint.emulate(saved["plan"]["recipe"]):
        output = saved["model"](torch.linspace(-2, 2, 64).view(4, 16))
    torch.testing.assert_close(output, saved["output"], rtol=1e-5, atol=1e-6)
