"""What a finding needs from the file's name and from the modules that it imports."""

import pytest

SCRIPT = "import torch\n{}\nmodel = torch.nn.Linear(4, 4).cuda()\nmodel(torch.randn(4)).sum().backward()\n"
POLICY = "import torch\ntorch.backends.cuda.matmul.allow_tf32 = True\n"


@pytest.mark.parametrize(
    ("line", "modules", "is_reported"),
    [
        ("import setup", {"setup": POLICY}, False),
        ("import setup", {"setup": "# allow_tf32\n'set_float32_matmul_precision'"}, True),
        ("from lib import (\n  a,\n  flags,\n)", {"lib.flags": POLICY}, False),
        ("import lib.data", {"lib": POLICY}, False),
        ("from . import flags", {".flags": POLICY}, False),
        ("from lib.data import load", {"lib.data": "from .flags import x", "lib.flags": POLICY}, False),
        ("from .lib import load", {".lib": "from .flags import x", ".lib.flags": POLICY}, False),
        ("import a", {"a": "import b", "b": "import a"}, True),
    ],
)
def test_a_policy_in_an_imported_module_counts(lint, line, modules, is_reported):
    codes = [finding.code for finding in lint(SCRIPT.format(line), imports=modules.get)]
    assert codes == ["FP101"] * is_reported


def test_imports_are_not_followed_unless_a_finding_depends_on_them(lint):
    asked = []
    assert lint("import torch, helpers\ny = torch.log(1 + x)\n", imports=asked.append)
    assert asked == []


@pytest.mark.parametrize(
    ("filename", "is_reported"), [("model.py", True), ("conftest.py", False), ("test_a.py", False), ("a.ipynb", False)]
)
def test_only_a_library_is_reported_for_a_flag_on_import(lint, filename, is_reported):
    assert bool(lint(POLICY + "def f(): ...\n", filename=filename)) == is_reported
