"""A finding that rests on other files behaves like any other, however the file is checked."""

import json
import os

import pytest

from fplint.workspace import index

NET = """\
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Linear(8, 1)
    def forward(self, x, padding):
        return self.rate(x).masked_fill(padding, -1e9)
"""
MAIN = "from net import Net\nmodel = Net().to(config.dtype)\n"
CONFIG = "name: run\ndtype: float16\n"
FOUND = ["net.py:8 FP401"]
OPS = "import torch\ndef hide(scores, padding):\n    return scores.masked_fill(padding, -1e9)\n"
CALLER = "import torch\nfrom ops import hide\nhide(torch.ones(4).half(), padding)\n"
LIGHTNING = "import lightning\nfrom net import Net\nlightning.Trainer(**options).fit(Net())\n"


@pytest.fixture
def half(project):
    """A project whose model is cast to the dtype that a config gives."""
    for name, text in {"net.py": NET, "main.py": MAIN, "run.yaml": CONFIG}.items():
        project.write(name, text)
    return project


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"net.py": NET, "main.py": MAIN, "run.yaml": "DTYPE: Float16\n"}, FOUND),
        (
            {"net.py": NET, "main.py": LIGHTNING, "options.py": "parser.add_argument('--precision', default=16)\n"},
            FOUND,
        ),
        ({"ops.py": OPS, "main.py": CALLER}, ["ops.py:3 FP401"]),
    ],
    ids=["config", "option", "caller"],
)
def test_every_way_to_check_a_file_agrees(project, files, expected):
    for name, text in (files | {f"more/{number}.py": "" for number in range(20)}).items():  # enough for the shortcuts
        project.write(name, text)
    name = next(iter(files))
    assert project.found(name, "--no-cache") == expected
    alone = project.json(name, "--no-cache")
    assert project.json("-", "--stdin-filename", name, "--no-cache", input=files[name]) == alone
    assert project.json(".", "--jobs", "2") == project.json(".", "--jobs", "1") == project.json(name) == alone


@pytest.mark.parametrize("name", ["ignored/app.py", "tests/unit/app.py"])
def test_a_file_that_is_not_indexed_is_the_same_on_standard_input(project, name):
    text = NET + "def main():\n    Net().half()\n"
    project.write(".gitignore", "ignored/\n")
    project.write(name, text)
    assert project.found(name) == project.found("-", "--stdin-filename", name, input=text)


def test_the_cache_follows_the_evidence(half):
    steps = [
        ("run.yaml", CONFIG.replace("16", "32"), []),
        ("conf/new.json", '{"dtype": "float16"}', FOUND),
        (".gitignore", "conf/\n", []),
        (".gitignore", None, FOUND),
        ("main.py", MAIN.replace("Net()", "Other()"), []),
        ("serve.py", MAIN, FOUND),
        ("conf/new.json", None, []),
        ("pyproject.toml", "[tool.fplint]\nassume = ['fp16']\n", FOUND),
        ("pyproject.toml", None, []),
    ]
    assert half.found("net.py") == FOUND
    for name, text, expected in steps:
        (half.root / name).unlink() if text is None else half.write(name, text)
        assert half.found("net.py") == expected, name


def test_the_cache_follows_callers_imports_and_the_rows_of_causes(project):
    project.write("ops.py", OPS.replace("-1e9", "LOW").replace("import torch", "import torch; from limits import LOW"))
    assert project.found("ops.py") == []
    project.write("main.py", CALLER)
    project.write("limits.py", "LOW = -1e9\n")
    assert project.found("ops.py") == ["ops.py:3 FP401"]
    project.write("main.py", "\n" + CALLER)
    assert [cause["location"]["row"] for cause in project.json("ops.py")[0]["causes"]] == [4, 4]
    project.write("limits.py", "LOW = -1e4\n")
    assert project.found("ops.py") == []


def test_causes_in_other_files_are_shown_in_every_format(half):
    name = "conf/[bold]é 😀,%0A::x.yaml"
    (half.root / "run.yaml").unlink()
    half.write(name, CONFIG)
    output = {form: half.check("--output-format", form).stdout for form in ("full", "github", "json", "sarif")}
    assert f"= float16 at {name}:2\n  = the model is cast at main.py:2\n" in output["full"]
    assert f"%0Afloat16 at {name.replace('%', '%25')}:2%0Athe model is cast at main.py:2%0A" in output["github"]
    causes = json.loads(output["json"])[0]["causes"][-2:]
    assert [(os.path.relpath(each["filename"]), *each["location"].values()) for each in causes] == [
        (name, 2, 8),
        ("main.py", 2, 9),
    ]
    related = json.loads(output["sarif"])["runs"][0]["results"][0]["relatedLocations"][-2:]
    assert [each["physicalLocation"]["artifactLocation"]["uri"] for each in related] == [
        "conf/%5Bbold%5D%C3%A9%20%F0%9F%98%80%2C%250A%3A%3Ax.yaml",
        "main.py",
    ]


def test_noqa_is_used_for_as_long_as_the_evidence_lasts(half):
    half.write("net.py", NET.replace("-1e9)", "-1e9)  # noqa: FP401"))
    assert half.found("--extend-select", "FP005") == []
    half.write("run.yaml", "")
    assert half.found("--extend-select", "FP005") == ["net.py:8 FP005"]


def test_a_baseline_outlives_a_change_of_evidence(half):
    half.check("--write-baseline", "known.json")
    half.write("run.yaml", "")
    half.write("serve.py", "from net import Net\nNet().half()\n")
    assert (half.found(), half.found("--baseline", "known.json")) == (FOUND, [])


def test_fixes_land_in_the_file_of_the_finding(half):
    net = NET.replace("return self.rate(x).", "x = self.rate(x); return x.")
    others = {"main.py": MAIN + CALLER, "run.yaml": CONFIG}
    for name, text in (others | {"ops.py": OPS, "net.py": net}).items():
        half.write(name, text)
    assert half.check("--fix", "--unsafe-fixes").exit_code == 0
    assert {name: (half.root / name).read_text() for name in others} == others
    assert (half.root / "ops.py").read_text() == OPS.replace("-1e9", "torch.finfo(scores.dtype).min")
    assert (half.root / "net.py").read_text() == net.replace("-1e9", "torch.finfo(x.dtype).min")


def test_the_command_line_overrules_what_the_settings_assume(project):
    project.write("net.py", NET)
    project.settings('assume = ["bf16"]')
    assert project.found() == []
    [finding] = project.json("--assume", "bf16,fp16")
    assert finding["causes"][-1]["message"] == "Net is assumed to be cast to float16"


@pytest.mark.parametrize(
    ("table", "flags", "problem"),
    [
        ("", ["--assume", "fp8"], "cannot assume 'fp8': choose from fp16, bf16"),
        ('assume = ["half"]', [], "pyproject.toml: cannot assume 'half'"),
        ('assume = "fp16"', [], "'assume' must be a list of strings"),
    ],
)
def test_what_cannot_be_assumed_is_refused(half, table, flags, problem):
    half.settings(table)
    result = half.check(*flags)
    assert result.exit_code == 2
    assert problem in result.stderr


def test_a_notebook_is_judged_in_its_project(project):
    project.write("zoo.py", "import torch\ndef build():\n    return torch.nn.Linear(4, 4).bfloat16()\n")
    cell = project.HALF.replace("torch.nn.Linear(4, 4)\nmodel = model.to(torch.bfloat16)", "build()")
    project.notebook("train.ipynb", "md: Training", "%time\nfrom zoo import build\n", cell)
    [finding] = project.json()
    assert (finding["code"], finding["cell"], finding["location"]["row"]) == ("FP201", 3, 3)
    cause = finding["causes"][0]
    assert (os.path.relpath(cause["filename"]), cause["cell"], cause["location"]["row"]) == ("zoo.py", None, 3)


@pytest.mark.parametrize("name", ["run.yaml", "main.py"])
@pytest.mark.parametrize(
    "saved",
    [lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), lambda data: data.replace(b"\n", b"\r")],
    ids=["Windows", "CR"],
)
def test_line_ends_and_a_byte_order_mark_change_nothing(half, name, saved):
    before = half.json()
    half.write(name, saved((half.root / name).read_bytes()))
    assert half.json() == before != []


def test_broken_neighbours_are_no_evidence_and_no_error_and_nothing_is_run(half):
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    run = "open('ran', 'w')\n"
    broken = {
        "syntax.py": MAIN + "Net().half(\n",
        "encoding.py": b"from net import Net\nNet().half()  # \xff\n",
        "null.py": "from net import Net\nNet().half()\0\n",
        "deep.py": "from net import Net\nNet().half()" + ".eval()" * 5000 + "\n",
        "limits.py": run + "LOW = -1e9\n",
        "yaml.py": run,
        "unclosed.yaml": CONFIG + "a: [\n",
        "binary.yaml": bytes(range(256)) + CONFIG.encode(),
        "bomb.yaml": bomb + "dtype: float32  # not 16\n",
        "nested.yaml": "dtype: " + "[" * 50_000 + "float16",
        "tag.yaml": "precision: !!python/object/apply:builtins.open [ran, w]\n? [a, b]\n: {16: 16}\n",
        "nested.json": "[" * 50_000 + '{"dtype": "float16"}',
        "comma.json": '{"dtype": "float16",}',
        "number.json": '{"precision": 1' + "6" * 5000 + "}",
        "twice.toml": 'dtype = "float16"\n' * 2,
        "huge.yaml": CONFIG + "#" * index.MAX_CONFIG_BYTES,
        "long.sh": "touch ran; " + "a+" * 90_000 + " 16",
        "run.yaml": "",
    }
    for name, content in broken.items():
        half.write(name, content)
    (half.root / "loop.yaml").symlink_to("loop.yaml")
    os.mkfifo(half.root / "pipe.yaml")
    half.write("net.py", "from limits import LOW; from syntax import *; " + NET.replace("-1e9", "LOW"))
    assert half.found("net.py") == []
    half.write("run.yaml", CONFIG)
    assert half.found("net.py") == FOUND
    assert not (half.root / "ran").exists()


def test_the_shallowest_configs_are_read_when_there_are_too_many(half, monkeypatch):
    monkeypatch.setattr(index, "MAX_CONFIGS", 3)
    for number in range(5):
        half.write(f"a/{number}.yaml", "dtype: float32\n")
    assert half.found("net.py") == FOUND
    (half.root / "run.yaml").rename(half.root / "a" / "run.yaml")
    assert half.found("net.py") == []


def test_a_repository_that_is_a_package_takes_no_evidence_from_those_beside_it(project):
    files = {"plugin/__init__.py": "", "plugin/pyproject.toml": "", "plugin/net.py": NET, "other/run.yaml": CONFIG}
    for name, text in {**files, "plugin/main.py": MAIN.replace("from net", "from plugin.net")}.items():
        project.write(name, text)
    assert project.found("plugin") == []
    project.write("plugin/run.yaml", CONFIG)
    assert project.found("plugin") == ["plugin/net.py:8 FP401"]
