"""Programs to lint, and ways to lint them.

cases/ holds whole programs, modelled on public bug reports: `# expect FP201` in bad.py marks each line on which that
rule may report the bug, and good.py must be clean. twins/ holds short ones after `=== title`: `<<bad||good>>` gives
each in two versions, and `# FP201` marks every finding of the bad one.
"""

import re
from pathlib import Path

import pytest

from fplint.lint import lint_source
from fplint.workspace.rules import all_rules

HERE = Path(__file__).parent
PRELUDE = """\
import argparse, contextlib, copy, functools, itertools, math, unittest
from dataclasses import dataclass, field
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
"""
ALTERNATIVES = re.compile(r"<<(?! )(.*?)\|\|(.*?)>>|<<( [=*].*?)\|\|(.*?)>>")


def _twins():
    for path in sorted(HERE.glob("twins/*.txt")):
        for block in path.read_text().split("=== ")[1:]:
            title, _, body = block.partition("\n")
            bad = ALTERNATIVES.sub(lambda match: match[1] or match[3] or "", body)
            good = ALTERNATIVES.sub(lambda match: match[2] or match[4] or "", body)
            yield f"{path.stem}: {title}", (PRELUDE + bad, PRELUDE + good)


TWINS = dict(_twins())


def pytest_generate_tests(metafunc):
    if "twin" in metafunc.fixturenames:
        metafunc.parametrize("twin", TWINS.values(), ids=TWINS.keys())
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", sorted(HERE.glob("cases/*/")), ids=lambda path: path.name)
    if "rule" in metafunc.fixturenames:
        metafunc.parametrize("rule", all_rules(), ids=lambda rule: rule.code)


@pytest.fixture(scope="session")
def programs():
    whole = [path.read_text() for path in sorted(HERE.glob("cases/*/*.py"))]
    return whole + [version for twin in TWINS.values() for version in twin]


@pytest.fixture(scope="session")
def lint():
    """Lints with every rule but FP107, which would fire beside FP101 on most scripts, and the suspects.

    A program gets the suspects too if it marks one, and is taken to run in half precision if it says `# assume ...`.
    """

    def run(text, filename="program.py", **options):
        left_out = ("FP107",) if "# FP7" in text or "# suspects" in text else ("FP107", "FP7")
        rules = [rule for rule in all_rules() if not rule.code.startswith(left_out)]
        options.setdefault("assume", re.findall(r"# assume (b?float16)", text))
        return lint_source(text, rules, filename=filename, **options)

    return run


@pytest.fixture(scope="session")
def fixed():
    """The text with these findings' fixes, of which none may overlap."""

    def apply(text, findings):
        starts = [0, *(match.end() for match in re.finditer(r"\r\n?|\n", text))]
        edits = {edit for finding in findings if finding.fix for edit in finding.fix.edits}
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.end), reverse=True):
            start, end = (starts[at.row - 1] + at.column - 1 for at in (edit.start, edit.end))
            text = text[:start] + edit.content + text[end:]
        return text

    return apply
