import json

import pytest


@pytest.fixture
def functions(project):
    return lambda *names: "import torch\n" + "".join(f"def {name}():\n    return {project.CALL}\n" for name in names)


def test_known_findings_stay_hidden_when_code_moves(project):
    project.write("a.py")
    assert project.check("--write-baseline", "known.json").exit_code == 0
    project.write("a.py", f"import torch\r\n\r\ndef moved():\r\n    y = {project.CALL}\r\n")
    result = project.check("--baseline", "known.json")
    assert (result.exit_code, result.stdout) == (0, "")
    assert "1 hidden by the baseline" in result.stderr


def test_a_copy_of_a_known_line_is_new_and_the_copy_is_the_one_shown(project, functions):
    project.write("a.py", functions("old"))
    project.check("--write-baseline", "known.json")
    project.write("a.py", functions("new", "old"))
    project.write("b.py", functions("old"))
    assert project.found("--baseline", "known.json") == ["a.py:3 FP503", "b.py:3 FP503"]


def test_fix_leaves_known_findings_alone(project, functions):
    project.write("a.py", functions("old"))
    project.check("--write-baseline", "known.json")
    path = project.write("a.py", functions("new", "old"))
    assert project.check("--baseline", "known.json", "--fix").exit_code == 0
    assert path.read_text() == functions("new", "old").replace("log(1 + ", "log1p(", 1)


def test_the_setting_applies_from_any_directory(project, monkeypatch):
    project.settings('baseline = "known.json"')
    project.write("pkg/a.py")
    project.check("--write-baseline", "known.json")
    monkeypatch.chdir("pkg")
    assert project.check().exit_code == 0


def test_recording_some_files_keeps_the_others_and_drops_what_is_gone(project):
    paths = {name: project.write(f"{name}.py") for name in ("kept", "repaired", "deleted")}
    project.check("--write-baseline", "known.json")
    paths["repaired"].write_text(project.FIXED)
    paths["deleted"].unlink()
    project.check("repaired.py", "--write-baseline", "known.json")
    assert json.loads((project.root / "known.json").read_text()) == {
        "schema": 1,
        "findings": {"kept.py": [{"code": "FP503", "scope": "", "line": f"y = {project.CALL}"}]},
    }


def test_recording_keeps_the_entries_of_rules_that_did_not_run(project):
    project.write("a.py")
    project.check("--write-baseline", "known.json")
    project.check("--write-baseline", "known.json", "--select", "FP2")
    project.write("a.py", "def (")
    project.check("--write-baseline", "known.json")
    project.write("a.py")
    assert project.found("--baseline", "known.json") == []


@pytest.mark.parametrize("content", ["<<<<<<< HEAD", "[]", '{"schema": 2}', '{"schema": 1, "findings": {"a": [1]}}'])
def test_what_is_no_baseline_is_neither_used_nor_overwritten(project, content):
    project.write("a.py")
    path = project.write("known.json", content)
    for option in ("--baseline", "--write-baseline"):
        result = project.check(option, "known.json")
        assert result.exit_code == 2
        assert "known.json" in result.stderr
    assert path.read_text() == content


def test_a_missing_baseline_says_how_to_make_one(project):
    project.write("a.py")
    assert "--write-baseline" in project.check("--baseline", "known.json").stderr
