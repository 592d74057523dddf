"""`fplint profile`, as a user meets it."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import fplint
from fplint.targets.sizing.forecast import RATES

MODEL = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range({depth}))

    def forward(self, x):
        print("chatter")
        for layer in self.layers:
            x = x + {gain} * layer(x).tanh()
        return x

def get_inputs():
    return torch.randn(8, 64)
"""
SMALL = MODEL.format(depth=3, gain=1)
OVERFLOWS = MODEL.format(depth=1, gain=1e5)


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_a_slow_profile_says_so_before_it_starts(profile_file, monkeypatch):
    assert "will take" not in profile_file(SMALL).stderr
    monkeypatch.setitem(RATES, False, replace(RATES[False], start=300))
    result = profile_file(SMALL, "--output-format", "json")
    assert "The profile of Model will take about 5 minutes" in result.stderr
    assert strict(result.stdout)["expected_seconds"] == pytest.approx(300, abs=1)


def test_fp32_is_not_kept_for_its_accuracy_where_every_setting_is_accurate():
    report = " ".join(str(fplint.profile(torch.nn.BatchNorm2d(8).eval(), torch.rand(2, 8, 32, 32))).split())
    assert "Every usual setting is accurate enough" in report
    assert "Stay with FP32: nothing that was tried is faster." in report


def test_json_is_alone_on_stdout_and_has_the_documented_keys(profile_file):
    result = profile_file(OVERFLOWS, "--output-format", "json")
    report = strict(result.stdout)
    assert (result.exit_code, "chatter" in result.stderr) == (0, True)
    assert {
        "schema": 1,
        "gpu": "a100",
        "execution": "emulated",
        "budget": 0.01,
        "uncovered": [],
    }.items() <= report.items()
    assert report["recipes"]["fp16"]["error"] is None
    assert {"name", "file", "line", "flops", "local_error", "sensitivity", "recommended"} <= report["layers"][0].keys()
    assert {"recipe", "overrides", "error", "speedup", "meets_budget"} <= report["plan"].keys()
    assert {"code", "layer", "message", "file", "line"} <= report["hazards"][0].keys()
    assert fplint.Plan.from_dict(report).recipe == report["plan"]["recipe"]


def test_hazards_reach_an_editor(profile_file):
    concise = profile_file(OVERFLOWS, "--output-format", "concise").stdout
    assert re.fullmatch(r"model\.py:12:1: FP901 .*65,504.*\nmodel\.py:12:1: FP910 .*Repair: .*\n", concise)
    found = strict(profile_file(OVERFLOWS, "--output-format", "sarif").stdout)["runs"][0]["results"]
    lines = [(each["ruleId"], each["locations"][0]["physicalLocation"]["region"]["startLine"]) for each in found]
    assert lines == [("FP901", 12), ("FP910", 12)]


def test_two_hundred_layers_fit_one_screen(profile_file):
    lines = profile_file(
        MODEL.format(depth=200, gain=0.1).replace("64", "256"), "--budget", "1e-4", "--formats", "tf32", "--gpu", "h100"
    ).stdout.splitlines()
    assert re.search(r"Use .* with \d\d+ layers in", " ".join(lines))
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 80


def test_the_lines_to_paste_run(profile_file, relative):
    text = profile_file(SMALL, "--budget", "2e-4", "--formats", "tf32").stdout
    pasted = re.search(r"^    import fplint\n.*?^    }}\)$", text, re.DOTALL | re.MULTILINE)[0]
    scope = {"torch": torch, "nn": torch.nn}
    exec(SMALL + "model = Model(); x = get_inputs(); exact = model(x).double()\nif True:\n" + pasted, scope)
    with fplint.emulate("highest"):
        assert 1e-5 < relative(scope["model"](scope["x"]), scope["exact"]) < 2e-4


def test_a_saved_plan_is_checked(profile_file, tmp_path):
    assert profile_file(SMALL, "--save-plan", "plan.json", "--budget", "2e-3").exit_code == 0
    assert strict((tmp_path / "plan.json").read_text())["recipe"] == "fp16"
    holds = profile_file(SMALL, "--check", "plan.json")
    assert (holds.exit_code, "still holds" in holds.stdout) == (0, True)
    broken = profile_file(MODEL.format(depth=3, gain=1e5), "--check", "plan.json")
    assert (broken.exit_code, "no longer holds" in broken.stdout) == (1, True)
    other = profile_file(OVERFLOWS, "--check", "plan.json")
    assert (other.exit_code, "other layers" in other.stderr) == (2, True)


def test_a_budget_that_nothing_meets_exits_with_1_and_keeps_the_old_plan(profile_file, tmp_path):
    (tmp_path / "plan.json").write_text("old")
    assert profile_file(SMALL, "--budget", "1e-12", "--save-plan", "plan.json", "-o", "report.txt").exit_code == 1
    assert "FP64" in (tmp_path / "report.txt").read_text()
    assert (tmp_path / "plan.json").read_text() == "old"


def test_a_metric_is_loaded_from_a_file(profile_file):
    source = SMALL + "def worst(output, exact):\n    return (output - exact).abs().max()\n"
    recipes = strict(profile_file(source, "--metric", "model.py:worst", "--output-format", "json").stdout)["recipes"]
    assert 0 < recipes["highest"]["metric"] < recipes["high"]["metric"] < recipes["bf16"]["metric"]


def test_odd_names_stay_text(profile_file):
    source = """
    def get_model():
        model = nn.Sequential()
        model.add_module("[red]\\x1b[2J\\n::error::", nn.Linear(8, 8))
        return model
    """
    text = profile_file(source, "--input", "4x8", "-v").stdout
    assert r"[red]\x1b[2J\n::error::" in text


@pytest.mark.parametrize(
    ("body", "options", "said"),
    [
        ("(x @ x.T - 1e9).sqrt()", (), "model.py:4, where `sqrt` gives NaN: it is given -1e+09"),
        ("0 * x @ x.T", (), "all zeros"),
        ("(x @ x.T).numel()", (), "no tensor that is computed"),
        ("x @ x", (), 'model.py", line 4, in f'),
        ("x @ x.T", ("--budget", "-1"), "above 0"),
        ("x @ x.T", ("--explain", "bf17"), "choose from"),
        ("x @ x.T", ("--explain", "today"), "nothing shows how"),
        ("x @ x.T", ("--gpu", "a1000"), "choose from"),
        ("x @ x.T", ("--formats", "fp64"), "no candidate"),
        ("x @ x.T", ("-o", "nowhere/report.txt"), "no folder"),
    ],
)
def test_bad_input_gets_one_clear_message(profile_file, body, options, said):
    source = f"def f(x):\n    return {body}\nclass Model(nn.Module):\n    forward = staticmethod(f)\n"
    result = profile_file(source, "--input", "4x8", *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr
    assert "fplint/profiler" not in result.stderr


def test_two_ranks_give_the_plan_of_one(profile_file, tmp_path):
    source = SMALL + "def get_inputs():\n    yield from torch.randn(3, 8, 64)\n"
    options = ("--budget", "2e-4", "--output-format", "json")
    alone = strict(profile_file(source, *options).stdout)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", "-m", "fplint", "profile", "model.py", *options]
    shared = strict(subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path).stdout)
    assert alone["plan"]["overrides"]
    assert shared["plan"]["overrides"] == alone["plan"]["overrides"]
    assert shared["plan"]["error"] == pytest.approx(alone["plan"]["error"], rel=1e-2)
    for ours, theirs in zip(shared["layers"], alone["layers"], strict=True):
        assert ours["sensitivity"]["bf16"] == pytest.approx(theirs["sensitivity"]["bf16"], rel=1e-2)
