"""The set-ups in docs/integrations.md and docs/editor.md, taken from those pages and given to the real programs."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from fplint.cli import main

ROOT = Path(__file__).parents[2]

DRIVE_NEOVIM = """
local seen = {}
local ok, problem = pcall(function()
  assert(vim.wait(60000, function() return #vim.diagnostic.get(0) > 0 end), "no diagnostic")
  local shown = vim.diagnostic.get(0)[1]
  seen = { code = shown.code or shown.user_data.lsp.code, line = shown.lnum, byte = shown.col }
  vim.api.nvim_win_set_cursor(0, { shown.lnum + 1, shown.col })
  vim.ui.select = function(actions, _, choose) choose(actions[1]) end
  vim.lsp.buf.code_action()
  assert(vim.wait(60000, function() return #vim.diagnostic.get(0) == 0 end), "the diagnostic stayed")
  vim.cmd("write")
end)
seen.problem = problem
vim.fn.writefile({ vim.json.encode(seen) }, "seen.json")
vim.cmd("qall!")
"""

# The first layer's output passes fp16's largest number.
OVERFLOWING_MODEL = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(8, 8)
        torch.nn.init.constant_(self.up.weight, 3e4)

    def forward(self, x):
        return self.up(x)

def get_inputs():
    return torch.ones(2, 8)
"""


def test_neovim_shows_a_diagnostic_and_applies_its_fix(project, program, documented, tmp_path):
    prefix = "s = 'é😀'; y = "
    path = project.write("model.py", project.BUG.replace("y = ", prefix))
    project.write("init.lua", documented("lua", "editor.md")[0])
    project.write("drive.lua", DRIVE_NEOVIM)
    home = {f"XDG_{kind}_HOME": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA", "STATE")}
    command = [program("nvim"), "--headless", "-n", "-u", "init.lua", "model.py", "-c", "luafile drive.lua"]
    subprocess.run(command, env=os.environ | home, stdin=subprocess.DEVNULL, timeout=180, check=True)
    seen = json.loads((project.root / "seen.json").read_text())
    assert seen == {"code": "FP503", "line": 1, "byte": len(prefix.encode())}
    assert path.read_text() == project.FIXED.replace("y = ", prefix)


def problems(documented, label):
    """What the VS Code task of this label would put in the Problems panel."""
    [task] = [task for task in json.loads(documented("json")[0])["tasks"] if task["label"] == label]
    args = [arg.replace("${relativeFile}", "my model.py") for arg in task["args"]]
    pattern = dict(task["problemMatcher"]["pattern"])
    matches = map(re.compile(pattern.pop("regexp")).match, CliRunner().invoke(main, args).output.splitlines())
    return [{field: match[group] for field, group in pattern.items()} for match in matches if match]


def test_the_problem_matcher_reads_check(project, documented):
    project.write("my model.py")
    project.notebook("n.ipynb", project.BUG)
    expected = {"line": "2", "column": "5", "code": "FP503", "message": project.json()[0]["message"]}
    assert problems(documented, "fplint check") == [{"file": name, **expected} for name in ("my model.py", "n.ipynb")]


def test_the_problem_matcher_reads_profile(project, documented):
    project.write("my model.py", OVERFLOWING_MODEL)
    found = {(Path(item["file"]).name, item["line"], item["code"]) for item in problems(documented, "fplint profile")}
    assert ("my model.py", "11", "FP901") in found


def test_the_ci_recipes_report_a_finding_where_they_say(project, documented):
    project.write("a.py")
    recipes = [block for block in documented("yaml") if "fplint check" in block]
    assert len(recipes) == 3
    for recipe in recipes:
        [(command, report)] = re.findall(r"(fplint check .*?(?:> (\S+))?)\n", recipe)
        run = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert run.returncode == 1
        assert "FP503" in (Path(report).read_text() if report else run.stdout)
        assert not report or json.dumps(yaml.safe_load(recipe)).count(report) == 2  # written, then uploaded


@pytest.mark.skipif(not os.environ.get("CI"), reason="pre-commit installs from the package index: set CI to run this")
def test_pre_commit_blocks_a_bug_and_passes_the_repair(project, program, documented, tmp_path, monkeypatch):
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "hooks"))

    def git(*args, cwd=project.root):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.run([program("git"), *identity, *args], cwd=cwd, capture_output=True, text=True)

    def commit(cwd=project.root):
        git("add", "--all", cwd=cwd)
        return git("commit", "-m", "Change", cwd=cwd)

    clone = tmp_path / "fplint"
    for folder in ("fplint", "rules"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE", ".pre-commit-hooks.yaml"):
        shutil.copy(ROOT / file, clone)
    git("init", cwd=clone)
    commit(clone)
    revision = git("rev-parse", "HEAD", cwd=clone).stdout.strip()

    git("init")
    config = documented("yaml")[0].replace("/path/to/fplint", str(clone)).replace("COMMIT", revision)
    project.write(".pre-commit-config.yaml", config)
    subprocess.run([program("pre-commit"), "install"], check=True)
    project.settings('exclude = ["vendor"]')
    project.write("vendor/old.py")
    project.write("model.py")
    project.notebook("try.ipynb", project.BUG)
    blocked = commit()
    assert blocked.returncode != 0
    assert re.findall(r"^(.+): FP503", blocked.stderr, re.MULTILINE) == ["model.py:2:5", "try.ipynb:cell 1:2:5"]

    project.write("model.py", project.FIXED)
    project.notebook("try.ipynb", project.FIXED)
    assert commit().returncode == 0
    installed = {path.name for path in (tmp_path / "hooks").glob("*/py_env-*/lib/*/site-packages/*")}
    assert "libcst" in installed
    assert "torch" not in installed
