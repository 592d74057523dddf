import pytest

from fplint.domain.hazards import HAZARDS
from fplint.workspace.rules import catalogue, default_codes
from fplint.workspace.settings import Selection, SettingsFinder


def enabled(project, table, **command_line):
    project.settings(table)
    return SettingsFinder(Selection(**command_line)).for_folder(project.root).enabled


@pytest.mark.parametrize(
    ("table", "command_line", "on"),
    [
        ("", {}, True),
        ("select = []", {}, False),
        ('select = ["FP5"]', {}, True),
        ('select = ["log1p-expm1"]', {}, True),
        ('select = ["FP503"]\nignore = ["FP503"]', {}, False),
        ('select = ["FP503"]\nignore = ["FP5"]', {}, True),
        ('select = ["ALL"]\nignore = ["FP5"]', {}, False),
        ('select = []\nextend-select = ["fp503"]', {}, True),
        ('ignore = ["FP503"]', {"select": ("FP5",)}, True),
        ('ignore = ["FP503"]', {"extend": ("FP503",)}, True),
        ('select = ["FP503"]', {"ignore": ("FP5",)}, False),
        ('select = ["FP503"]', {"select": ("FP005",)}, False),
    ],
)
def test_which_choice_wins(project, table, command_line, on):
    assert ("FP503" in enabled(project, table, **command_line)) is on


def test_all_includes_the_rules_that_are_off_by_default(project):
    assert enabled(project, "") == default_codes() < enabled(project, 'select = ["ALL"]') == {*catalogue(), *HAZARDS}


def test_the_nearest_table_governs_a_file_from_any_directory(project, monkeypatch):
    project.settings('ignore = ["FP503"]')
    project.settings("", "own")
    project.write("plain/pyproject.toml", '[project]\ndependencies = ["fplint"]\n')
    project.write("template/pyproject.toml", "{% not TOML %}")
    for folder in (".", "own/deep", "plain", "template"):
        project.write(f"{folder}/a.py")
    assert project.found() == ["own/deep/a.py:2 FP503"]
    monkeypatch.chdir("plain")
    assert project.found("..") == ["../own/deep/a.py:2 FP503"]


def test_per_file_ignores(project):
    for name in ("src/a.py", "src/old_a.py", "scripts/deep/b.py"):
        project.write(name)
    project.settings('per-file-ignores = { "scripts/*" = ["FP5"], "old_*.py" = ["FP503"] }')
    assert project.found() == ["src/a.py:2 FP503"]
    project.settings('per-file-ignores = { "!src/**" = ["FP503"] }')
    assert project.found() == ["src/a.py:2 FP503", "src/old_a.py:2 FP503"]


def test_settings_saved_on_windows(project):
    project.write("a.py")
    project.write("pyproject.toml", '\ufeff[tool.fplint]\r\nignore = ["FP503"]\r\n')
    assert project.check().exit_code == 0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[tool.fplint]\nselcet = []", "unknown setting 'selcet' in [tool.fplint]: did you mean 'select'?"),
        ("[tool.fplint]\nper_file_ignores = {}", "did you mean 'per-file-ignores'?"),
        ('[tool.fplint]\nselect = "FP201"', "'select' must be a list of strings"),
        ('[tool.fplint]\nignore = ["FP2011"]', "no rule matches 'FP2011'"),
        ('[tool.fplint]\nper-file-ignores = ["a"]', "must be a table"),
        ('[tool.fplint]\nper-file-ignores = { a = ["X1"] }', "no rule matches 'X1'"),
        ('[tool.fplint]\nexclude = ["!"]', "not a valid pattern"),
        ("[tool.fplint]\nbaseline = true", "'baseline' must be"),
        ("[tool]\nfplint = 1", "must be a table"),
        ("[tool.fplint\n", "line 1"),
        ("[tool.fplint]\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_settings_get_one_message_and_spare_the_rest(project, content, cause):
    project.write("bad/pyproject.toml", content)
    for name in ("bad/a.py", "bad/b.py", "good.py"):
        project.write(name)
    result = project.check("bad/a.py", "bad/b.py", "good.py")
    assert result.exit_code == 2
    assert result.stderr.count("error: ") == 1
    assert "bad/pyproject.toml" in result.stderr
    assert cause in result.stderr
    assert result.stdout.count("FP503") == 1


def test_the_documented_settings_are_valid(project, documented):
    project.write("pyproject.toml", documented("toml", "linter.md")[0])
    assert "FP005" in SettingsFinder().for_folder(project.root).enabled
