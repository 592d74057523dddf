"""Each rule's page is its test: both examples are linted, and both are run."""

import contextlib
import math
import re
import runpy
import warnings
from pathlib import Path

import pytest
import torch

from fplint.lint import lint_source

ROOT = Path(__file__).parents[2]


def is_finite(result):
    return bool(result.isfinite().all())


def near(expected, tolerance=1e-3):
    return lambda result: result.item() == pytest.approx(expected, rel=tolerance, abs=0)


# What the example's `result` has to be. The figures are worked out by hand, in exact arithmetic.
IS_RIGHT = {
    "FP101": lambda result: result == "high",
    "FP102": lambda result: result == "high",
    "FP103": lambda result: result == "highest",
    "FP104": lambda result: result == "high",
    "FP105": lambda result: result == "highest",
    "FP106": lambda result: result is False,
    "FP107": lambda result: result is True,
    "FP201": near(0.9),
    "FP202": near(0.999),
    "FP203": near(0.9),
    "FP204": near(2 - 0.999**1000),
    "FP205": near(5000),
    "FP206": near(1.002, 1e-4),
    "FP207": near(1 - math.exp(-1), 1e-2),
    "FP301": near(1e-8, 1e-2),
    "FP302": near(0.8),
    "FP303": near(0.8),
    "FP304": near(0.8),
    "FP305": near(1 - 19 * 0.1),  # the first step overflows, and is skipped
    "FP306": near(0.8),
    "FP307": near(0.8**38, 0.1),
    "FP308": near(1.002, 1e-6),
    "FP401": is_finite,
    "FP402": is_finite,
    "FP403": is_finite,
    "FP404": lambda result: result[-1].item() == pytest.approx(math.sin(8191 / 2), abs=1e-2),
    "FP405": lambda result: result.item() == 0.1,
    "FP406": lambda result: result[0].item() == pytest.approx(math.sqrt(2), rel=1e-3),
    "FP407": lambda result: result[0].item() == pytest.approx(15 * math.tanh(50 / 15), rel=1e-5),
    "FP408": lambda result: result[-1].item() == 199.25,
    "FP409": lambda result: result[-1].item() == pytest.approx(math.sin(16_001 / 8), abs=1e-2),
    "FP501": lambda result: result[1].item() == -110,
    "FP502": near(89 + math.log(2)),
    "FP503": near(1e-8),
    "FP504": near(1),
    "FP505": near(1),
    "FP506": is_finite,
    "FP508": is_finite,
    "FP509": near(math.log(1e-8)),
    "FP510": near(0.25),
    "FP601": bool,
    "FP602": bool,
    "FP603": bool,
    "FP701": lambda result: bool((result == 0.5).all()),
    "FP702": near(-math.log(50_000), 1e-5),
    "FP703": lambda result: result.tolist() == [[2], [0]],
    "FP704": near(512**2 / 2),
    "FP705": lambda result: result.tolist() == pytest.approx([1, -1], rel=1e-3),
    "FP706": is_finite,
    "FP707": is_finite,
    "FP708": near(0.125),
    "FP711": near(80_000, 1e-6),
    "FP712": lambda result: result.tolist() == [1.5, 0],
    "FP710": near(300**2 / 2, 1e-6),
    "FP709": lambda result: result[1].item() == pytest.approx(-110 - math.log(2), rel=1e-5),
}


def examples(rule):
    return re.findall(r"```python\n(.*?)```", rule.page, re.DOTALL)


@contextlib.contextmanager
def fresh_flags():
    precision = torch.get_float32_matmul_precision()
    cudnn = torch.backends.cudnn
    saved = cudnn.allow_tf32, cudnn.benchmark, torch.backends.mkldnn.matmul.fp32_precision
    torch.set_float32_matmul_precision("highest")
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            yield
    finally:
        vars(torch.backends.cuda).pop("allow_tf32", None)
        torch.set_float32_matmul_precision(precision)
        cudnn.allow_tf32, cudnn.benchmark, torch.backends.mkldnn.matmul.fp32_precision = saved


def result_of(example):
    namespace = {}
    with fresh_flags():
        exec(example, namespace)
    return namespace["result"]


def test_page_has_its_headings(rule):
    headings = re.findall(r"^## (.*)", rule.page, re.MULTILINE)
    assert headings == ["What it does", "Why it matters", "Example", "Use instead", "Fix safety"]


def test_example_is_reported_and_its_repair_is_not(rule, lint):
    bad, good = examples(rule)
    rows = [row for row, line in enumerate(bad.splitlines(), 1) if line.endswith(f"# {rule.code}")]
    findings = lint_source(bad, [rule], filename="example.py")
    assert [finding.start.row for finding in findings] == rows != []
    assert {finding.code for finding in lint(bad)} <= {rule.code}
    assert lint_source(good, [rule], filename="example.py") == lint(good) == []


def test_example_goes_wrong_and_its_repair_does_not(rule):
    bad, good = examples(rule)
    assert IS_RIGHT[rule.code](result_of(good))
    if rule.code in ("FP103", "FP104", "FP304", "FP306", "FP401"):
        with pytest.raises((RuntimeError, ValueError)):
            result_of(bad)
    else:
        assert not IS_RIGHT[rule.code](result_of(bad))


def test_fix_repairs_the_example(rule, fixed):
    bad, _ = examples(rule)
    findings = lint_source(bad, [rule], filename="example.py")
    if "No fix is offered" in rule.page or rule.code == "FP601":
        assert not findings[0].fix
    else:
        assert IS_RIGHT[rule.code](result_of(fixed(bad, findings)))


def test_the_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/generate_rules.py"))
    assert (ROOT / "docs/rules.md").read_text() == script["render"](), "run python docs/generate_rules.py"


def test_the_rule_in_the_contributing_guide_works():
    source = re.search(r"````python\n(.*?)````", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)[1]
    namespace = {}
    exec(source, namespace)
    rule = namespace["RULE"]
    bad, good = examples(rule)
    assert [len(lint_source(text, [rule], filename="example.py")) for text in (bad, good)] == [1, 0]
    assert [is_finite(result_of(text)) for text in (bad, good)] == [False, True]
