import re
import subprocess

import pytest

from fplint.domain.findings import Edit, Finding, Fix, Position
from fplint.workspace import checking, run

LAYOUTS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed ends": lambda text: text.replace("\n", "\r\n", 1).encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "no last newline": lambda text: text.rstrip().encode(),
    "latin-1": lambda text: ("# coding: latin-1\n" + text.replace("y =", "é = 'ü'; y =")).encode("latin-1"),
    "shift-jis": lambda text: ("# -*- coding: shift_jis -*-\n# 日本語\n" + text).encode("shift_jis"),
    "form feed": lambda text: text.replace("\ny", "\n\f\n# a\u2028b\x85c\ny").encode(),
    "tabs and comments": lambda text: text.replace("y =", "if 1:  # why\n\t# note\n\ty = '😀',").encode(),
}


@pytest.fixture
def rewriting_rule(monkeypatch):
    """Stand in for the rules with ones that replace words: each is (pattern, replacement, safe)."""
    parse = checking.lint_source

    def install(*rewrites):
        def lint(text, rules, **options):
            parse(text, [], **options)
            for row, line in enumerate(text.splitlines(), start=1):
                for pattern, new, safe in rewrites:
                    for match in re.finditer(pattern, line):
                        start, end = Position(row, match.start() + 1), Position(row, match.end() + 1)
                        yield Finding("FP503", "old", start, end, fix=Fix("renew", (Edit(start, end, new),), safe))

        monkeypatch.setattr(checking, "lint_source", lint)

    return install


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fix_changes_nothing_else(project, layout):
    path = project.write("a.py", LAYOUTS[layout](project.BUG))
    path.chmod(0o751)
    assert project.check("--fix").exit_code == 0
    assert path.read_bytes() == LAYOUTS[layout](project.FIXED)
    assert path.stat().st_mode & 0o777 == 0o751


@pytest.mark.parametrize("layout", ["crlf", "bom", "no last newline", "latin-1", "form feed", "cr"])
def test_git_applies_the_diff(project, program, layout):
    path = project.write("my file.py", LAYOUTS[layout](project.BUG))
    result = project.check("--diff")
    assert result.exit_code == 1
    assert path.read_bytes() == LAYOUTS[layout](project.BUG)
    subprocess.run([program("git"), "apply"], input=result.stdout_bytes, check=True)
    assert path.read_bytes() == LAYOUTS[layout](project.FIXED)


def test_nested_fixes_reach_a_fixed_point(project):
    path = project.write("a.py", "import torch\ny = torch.log(1 + torch.log(1 + torch.rand(3)))\n")
    assert "2 fixed" in project.check("--fix").stderr
    assert path.read_text() == "import torch\ny = torch.log1p(torch.log1p(torch.rand(3)))\n"


def test_standard_input_is_fixed_to_standard_output(project):
    assert project.check("-", "--fix", input=project.BUG).stdout == project.FIXED
    broken = project.check("-", "--fix", input="def (")
    assert broken.stdout == "def ("
    assert "FP001" in broken.stderr


def test_a_link_stays_a_link(project):
    target = project.write("../elsewhere.py")
    (project.root / "link.py").symlink_to(target)
    project.check("--fix")
    assert (project.root / "link.py").is_symlink()
    assert target.read_text() == project.FIXED


def test_unsafe_fixes_wait_to_be_asked_for(project, rewriting_rule):
    rewriting_rule(("one", "1", True), ("two", "2", False))
    path = project.write("a.py", "x = one, two\n")
    project.check("--unsafe-fixes")
    assert path.read_text() == "x = one, two\n"
    assert project.check("--fix").exit_code == 1
    assert path.read_text() == "x = 1, two\n"
    assert project.check("--fix", "--unsafe-fixes").exit_code == 0
    assert path.read_text() == "x = 1, 2\n"


def test_a_fix_that_breaks_the_syntax_is_left_out(project, rewriting_rule):
    rewriting_rule(("one", "(", True), ("two", "2", True))
    path = project.write("a.py", "x = one, two\n")
    assert "would break the file" in project.check("--fix").stderr
    assert path.read_text() == "x = one, 2\n"


def test_fixes_that_never_settle_change_nothing(project, rewriting_rule):
    rewriting_rule(("one", "one + 1", True))
    path = project.write("a.py", "x = one\n")
    assert "did not settle" in project.check("--fix").stderr
    assert path.read_text() == "x = one\n"


@pytest.mark.parametrize("rewrite", [("one.*", "1", True), ("one", "'日本'", True)])
def test_a_fix_that_would_lose_a_comment_or_leave_the_encoding_is_not_offered(project, rewriting_rule, rewrite):
    rewriting_rule(rewrite)
    project.write("a.py", "# coding: latin-1\nx = one  # keep me\n")
    assert [item["fix"] for item in project.json("--fix")] == [None]


def test_a_file_that_changed_meanwhile_is_not_overwritten(project, monkeypatch):
    path = project.write("a.py")
    fix = run.Run.fix

    def edit_then_fix(*args, **options):
        path.write_text("newer = 1\n")
        return fix(*args, **options)

    monkeypatch.setattr(run.Run, "fix", edit_then_fix)
    result = project.check("--fix")
    assert result.exit_code == 2
    assert "changed while" in result.stderr
    assert path.read_text() == "newer = 1\n"
