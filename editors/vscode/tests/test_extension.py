import json
import sys
import venv
import zipfile

from playwright.sync_api import expect

BUG = "import torch\ny = torch.log(1 + torch.rand(3))\n"
MODEL = """\
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(64, 64)
        self.head = nn.Linear(64, 64)
        nn.init.normal_(self.up.weight, std=3e4)

    def forward(self, x):
        hidden = self.up(x)
        return self.head(hidden.relu())


def get_inputs():
    return torch.randn(64, 64)
"""

# It has the Python extension's id and as much of its API as fplint uses. Its command selects the second interpreter.
PYTHON_EXTENSION = """
const vscode = require("vscode");
exports.activate = () => {
  const changed = new vscode.EventEmitter();
  vscode.commands.registerCommand("python.setInterpreter", () => changed.fire({ path: (paths.shift(), paths[0]) }));
  return { environments: {
    getActiveEnvironmentPath: () => ({ path: paths[0] }),
    resolveEnvironment: async ({ path }) => ({ executable: { uri: vscode.Uri.file(path) } }),
    onDidChangeActiveEnvironmentPath: changed.event,
  } };
};
"""


def test_a_diagnostic_appears_while_typing_and_its_fix_works(vscode):
    (vscode.project / "train.py").write_text("import torch\n")
    (vscode.project / "random.py").write_text("raise SystemExit('the project was imported')")
    page = vscode.start()
    vscode.open("train.py")
    vscode.run("View: Focus Problems")
    vscode.line("import torch").click()
    page.keyboard.press("Control+End")
    page.keyboard.type(BUG.splitlines()[1])
    expect(vscode.problem("FP503")).to_contain_text("Ln 2, Col 5")
    vscode.quick_fix("FP503")
    expect(vscode.line("y = torch.log1p(torch.rand(3))")).to_be_visible()
    expect(vscode.problem("FP503")).to_have_count(0)
    assert (vscode.project / "train.py").read_text() == "import torch\n"


def test_a_notebook_cell_is_flagged_and_fixed(vscode):
    sources = ["%matplotlib inline\nimport torch", "x = torch.rand(3)\ny = torch.log(x)"]
    cells = [{"cell_type": "code", "metadata": {}, "outputs": [], "source": [source]} for source in sources]
    cells.insert(1, {"cell_type": "markdown", "metadata": {}, "source": ["Some (words"]})
    whole = {"cells": cells, "metadata": {"language_info": {"name": "python"}}, "nbformat": 4, "nbformat_minor": 4}
    (vscode.project / "notes.ipynb").write_text(json.dumps(whole))
    page = vscode.start()
    for _ in range(20):  # it opens as JSON until VS Code has loaded its notebook editor
        vscode.open("notes.ipynb")
        if page.locator(".notebookOverlay:visible").count():
            break
        vscode.run("View: Close All Editors")
    vscode.run("View: Focus Problems")
    vscode.line("torch.log(x)").click()
    for key in ("End", "ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    page.keyboard.type("1 + ")
    expect(vscode.problem("FP503")).to_contain_text("Ln 2, Col 5")
    expect(page.locator(".code-cell-row", has_text="torch.log(").locator(".squiggly-warning")).to_have_count(1)
    vscode.screenshot("notebook")
    vscode.quick_fix("FP503")
    expect(vscode.line("y = torch.log1p(x)")).to_be_visible()
    expect(vscode.problem("FP503")).to_have_count(0)


def test_a_profiled_model_shows_its_hazard_and_hints(vscode):
    name = "-my $(touch a) ${env:HOME}; é's model.py"
    (vscode.project / name).write_text(MODEL)
    page = vscode.start()
    vscode.open(name)
    vscode.run("fplint: Profile This File")
    expect(vscode.line("self.up(x)")).to_contain_text("use bf16 (adds")
    expect(vscode.line("self.head(hidden")).to_contain_text("use bf16 (adds")
    expect(page.locator(".editor-group-container").nth(1).locator(".view-lines")).to_contain_text("bf16")
    vscode.screenshot("profile")
    vscode.line("self.up(x)").get_by_text("use bf16").hover()
    expect(page.locator(".monaco-hover:visible")).to_contain_text("The plan for Model runs up in bf16")
    vscode.screenshot("hint")
    assert [path.name for path in vscode.project.iterdir()] == [name]

    vscode.run("View: Focus Problems")
    expect(vscode.problem("FP901").first).to_contain_text("Ln 13, Col 9")
    vscode.line("import torch").click()
    page.keyboard.press("Control+Home")
    page.keyboard.press("Enter")
    expect(vscode.problem("FP901").first).to_contain_text("Ln 14, Col 9")
    vscode.line("self.up(x)").get_by_text(".up").hover()
    expect(page.locator(".monaco-hover:visible")).to_contain_text("FP901")
    vscode.screenshot("hazard")
    page.keyboard.press("Escape")
    vscode.line("self.up(x)").get_by_text(".up").click()
    page.keyboard.press("End")
    page.keyboard.type(" / 2")
    expect(vscode.problem("Ln 14, Col 9")).to_have_count(0)
    expect(vscode.line("self.up(x)")).not_to_contain_text("use bf16")
    expect(vscode.line("self.head(hidden")).to_contain_text("use bf16")


def test_a_profile_that_fails_says_why_and_a_slow_one_can_be_cancelled(vscode):
    (vscode.project / "model.py").write_text("import no_such_module\n" + MODEL)
    (vscode.project / "slow.py").write_text("import time\ntime.sleep(600)\n" + MODEL)
    page = vscode.start()
    vscode.open("slow.py")
    vscode.run("fplint: Profile This File")
    page.locator(".notifications-toasts").get_by_role("button", name="Cancel").click()
    expect(page.locator(".output-view")).to_contain_text("Cancelled")
    vscode.open("model.py")
    vscode.run("fplint: Profile This File")
    expect(page.locator(".output-view")).to_contain_text("no_such_module")


def test_a_missing_fplint_is_explained_and_a_new_setting_restarts(vscode):
    (vscode.project / "train.py").write_text(BUG)
    vscode.select(vscode.folder / "no python")
    page = vscode.start()
    vscode.open("train.py")
    expect(page.locator(".notifications-toasts")).to_contain_text("fplint cannot find")
    vscode.select(sys.executable)
    expect(page.locator(".squiggly-warning")).to_have_count(1)


def test_the_python_extensions_choice_is_followed(vscode):
    venv.create(vscode.folder / "bare")
    paths = [str(vscode.folder / "bare/bin/python"), sys.executable]
    manifest = {"name": "python", "publisher": "ms-python", "version": "0.0.1", "engines": {"vscode": "^1.82.0"}}
    with zipfile.ZipFile(vscode.folder / "python.vsix", "w") as vsix:
        vsix.writestr("extension/package.json", json.dumps(manifest | {"main": "main.js", "activationEvents": []}))
        vsix.writestr("extension/main.js", f"const paths = {json.dumps(paths)};{PYTHON_EXTENSION}")
    vscode.install(vscode.folder / "python.vsix")
    (vscode.project / "train.py").write_text(BUG)
    page = vscode.start()
    vscode.open("train.py")
    expect(page.locator(".notifications-toasts")).to_contain_text(f'{paths[0]} -m pip install ".[profile]"')
    vscode.screenshot("missing")
    page.get_by_role("button", name="Select Interpreter").click()
    expect(page.locator(".squiggly-warning")).to_have_count(1)


def test_nothing_starts_until_the_workspace_is_trusted(vscode):
    (vscode.project / "train.py").write_text(BUG)
    page = vscode.start(trusted=False)
    vscode.open("train.py")
    expect(page.locator(".statusbar")).to_contain_text("Restricted Mode")
    page.keyboard.press("F1")
    page.locator(".quick-input-box input").fill(">fplint: Profile This File")
    expect(page.locator(".quick-input-list")).to_be_visible()
    expect(page.locator(".quick-input-list")).not_to_contain_text("fplint")
    page.keyboard.press("Escape")
    vscode.run("Manage Workspace Trust")
    page.locator(".workspace-trust-editor").get_by_role("button", name="Trust").first.click()
    expect(page.locator(".squiggly-warning")).to_have_count(1)
