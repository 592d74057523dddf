import json

import pytest

from fplint.domain.findings import Edit, Position
from fplint.workspace.notebooks import Notebook


def test_values_are_followed_across_cells(project):
    lines = project.HALF.splitlines(keepends=True)
    project.notebook("n.ipynb", "md:title", "".join(lines[:3]), "", "# train\n" + "".join(lines[3:]))
    output = project.check().stdout
    assert output.startswith("n.ipynb:cell 4:2:13: FP201 ")
    assert " at n.ipynb:cell 2:3\n" in output
    [finding] = project.json()
    assert (finding["cell"], finding["location"]["row"], finding["causes"][0]["cell"]) == (4, 2, 2)


@pytest.mark.parametrize(
    "cell",
    [
        "%matplotlib inline\n!echo don't (",
        "!pip install \\\n  --quiet torch",
        "for name in 'ab':\n    !echo {name}",
        "files = !ls\nhome, rest = %env HOME",
        "torch.log?\n??torch.log",
        "pip install -q torch",
        "cd ../data\nls -la\n%cd ..",
        "ls",
        "%%bash\nfor f in *; do torch.log(1 + torch.rand(3)); done",
        "%%writefile a.py\ndef (",
        "%%time\nx = 1",
        "%time for _ in 'a': pass\n%time !ls\n%time x = f(\n  1)",
        "%timeit -n 3 f(a,\n    b=1)",
        "x = (5\n% 2\n!= 1)",
        "s = '''\n%%bash\n!ls'''",
        "run = 1\nrun -= 1\ncat in cats\nenv .step()",
        "await asyncio.sleep(0)",
        "  x = 1\n  y = 2",
    ],
)
def test_ipython_syntax_is_passed_over(project, cell):
    project.notebook("n.ipynb", cell, project.BUG)
    assert [(item["cell"], item["location"]["row"], item["code"]) for item in project.json()] == [(2, 2, "FP503")]


@pytest.mark.parametrize(("cell", "row", "column"), [("%%time\ny = ", 2, 5), ("%time y = ", 1, 11)])
def test_timed_code_is_checked(project, cell, row, column):
    project.notebook("n.ipynb", "import torch", cell + project.CALL)
    assert [item["location"] for item in project.json()] == [{"row": row, "column": column}]


def test_a_syntax_error_names_its_cell(project):
    project.notebook("n.ipynb", "x = 1", "y = 2\ndef (")
    assert project.check().stdout.startswith("n.ipynb:cell 2:2:")


def test_other_kernels_are_skipped(project):
    project.notebook("n.ipynb", "x <- c(1, 2) %>% f", language="R")
    assert project.check().exit_code == 0


@pytest.mark.parametrize(
    "content", ["", "{", "[]", '{"worksheets": []}', '{"cells": [{"cell_type": "code"}]}', b"\xff"]
)
def test_a_broken_notebook_is_one_finding(project, content):
    project.write("n.ipynb", content)
    assert project.found() == ["n.ipynb:1 FP002"]


@pytest.mark.parametrize(
    "layout",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: json.dumps(json.loads(text), indent=2),
        lambda text: json.dumps(json.loads(text)),
        lambda text: json.dumps(json.loads(text), separators=(",", ":")),
    ],
)
def test_a_fix_changes_no_other_byte(project, layout):
    cells = ("md:é", "%cd é\n# é\n{}", "!ls")
    before, after = (
        layout(project.notebook("n.ipynb", *(cell.format(code) for cell in cells)).read_text())
        for code in (project.BUG, project.FIXED)
    )
    path = project.write("n.ipynb", before)
    assert project.check("--fix").exit_code == 0
    assert path.read_bytes() == after.encode()


def test_inserted_lines_land_in_the_right_cell_and_never_above_a_cell_magic(project):
    notebook = Notebook.parse(project.notebook("n.ipynb", "import torch", "%%time\nx = 1").read_bytes())
    after_import, above_magic, below_magic = (Edit(Position(r, 1), Position(r, 1), "new()\n") for r in (2, 3, 4))
    assert [notebook.accepts(edit) for edit in (after_import, above_magic, below_magic)] == [True, False, True]
    cells = json.loads(notebook.edited([after_import, below_magic]))["cells"]
    assert ["".join(cell["source"]) for cell in cells] == ["import torch\nnew()", "%%time\nnew()\nx = 1"]
