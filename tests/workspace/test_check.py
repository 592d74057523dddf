import subprocess
import sys

import pytest
from click.testing import CliRunner

from fplint.cli import main
from fplint.domain.hazards import HAZARDS
from fplint.workspace import checking
from fplint.workspace.rules import all_rules, catalogue


def test_exit_status_tells_clean_from_findings_from_failure(project):
    project.write("good.py", project.FIXED)
    project.write("bad.py")
    assert [project.check(name).exit_code for name in ("good.py", "bad.py", "missing.py")] == [0, 1, 2]


def test_results_go_to_stdout_and_the_summary_to_stderr(project):
    project.write("bad.py")
    result = project.check("--output-format", "concise")
    assert result.stdout.startswith("bad.py:2:5: FP503 ")
    assert result.stdout.count("\n") == 1
    assert result.stderr == "1 finding in 1 file; 1 fixable with --fix.\n"


def test_a_missing_file_is_named_and_the_rest_is_checked(project):
    project.write("bad.py")
    result = project.check("missing.py", "bad.py")
    assert result.exit_code == 2
    assert "missing.py: No such file" in result.stderr
    assert "bad.py:2:5: FP503" in result.stdout


def test_an_empty_folder_says_so(project):
    result = project.check("--output-format", "json")
    assert (result.exit_code, result.stdout) == (0, "[]\n")
    assert "No Python files" in result.stderr


def test_a_syntax_error_is_reported_whatever_is_selected(project):
    project.write("broken.py", "x = 1\ndef (\n")
    assert project.found("--select", "FP503") == ["broken.py:2 FP001"]
    assert project.found("--ignore", "FP001") == []


def test_a_bug_in_a_rule_costs_one_file(project, monkeypatch):
    real = checking.lint_source
    monkeypatch.setattr(checking, "lint_source", lambda text, *a, **k: real(text, *a, **k) if text else 1 / 0)
    project.write("a.py", "")
    project.write("b.py")
    assert project.found() == ["a.py:1 FP004", "b.py:2 FP503"]


def test_standard_input_takes_the_settings_of_its_filename(project):
    project.settings('ignore = ["FP503"]', "quiet")
    assert project.found("-", input=project.BUG) == ["-:2 FP503"]
    assert project.found("--stdin-filename", "new.py", input=project.BUG) == ["new.py:2 FP503"]
    assert project.found("-", "--stdin-filename", "quiet/new.py", input=project.BUG) == []


@pytest.mark.parametrize(
    "args",
    [
        ["-", "a.py"],
        ["--statistics", "--output-format", "sarif"],
        ["--diff", "--output-format", "json"],
        ["--write-baseline", "b.json", "--diff"],
        ["--jobs", "0"],
        ["--select", "FP8"],
        ["--ignore", "E501"],
    ],
)
def test_senseless_options_are_refused(project, args):
    result = project.check(*args)
    assert (result.exit_code, result.stdout) == (2, "")


def test_statistics_count_each_rule(project):
    project.write("a.py", f"{project.BUG}z = {project.CALL}\n")
    project.write("b.py", "def (")
    assert project.check("--statistics").stdout == "2  FP503  log1p-expm1\n1  FP001  syntax-error\n"
    assert project.json("--statistics")[0] == {"code": "FP503", "name": "log1p-expm1", "count": 2}


def test_a_plain_run_imports_nothing_heavy(project):
    project.write("bad.py")
    run = subprocess.run([sys.executable, "-X", "importtime", "-m", "fplint", "check", "bad.py"], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.decode().splitlines()}
    assert b"FP503" in run.stdout
    assert "libcst" in imported
    assert not imported & {"torch", "numpy", "rich", "pygls", "pathspec", "libcst.matchers"}


def test_codes_and_names_are_unique():
    entries = [*catalogue().values(), *HAZARDS.values()]
    assert len({rule.code for rule in all_rules()}) == len(all_rules())
    assert len({entry.name for entry in entries}) == len(entries)


@pytest.mark.parametrize(
    ("word", "code"), [("FP503", "FP503"), ("fp001", "FP001"), ("FP901", "FP901"), ("log1p-expm1", "FP503")]
)
def test_rule_prints_a_page(word, code):
    page = {**catalogue(), **HAZARDS}[code].page
    assert page.strip() in CliRunner().invoke(main, ["rule", word]).stdout


def test_rule_lists_every_code_and_refuses_others():
    listed = [line.split()[0] for line in CliRunner().invoke(main, ["rule"]).stdout.splitlines()]
    assert listed == sorted([*catalogue(), *HAZARDS])
    unknown = CliRunner().invoke(main, ["rule", "syntax-eror"])
    assert unknown.exit_code == 2
    assert "did you mean syntax-error" in unknown.stderr
