import ast
import re

import pytest


def marked(text, pattern):
    lines = enumerate(text.splitlines(), 1)
    return [(row, match[1]) for row, line in lines if (match := re.search(pattern, line))]


def test_bad_program_gives_its_codes_on_marked_lines_and_good_one_is_clean(case, lint):
    assert lint((case / "good.py").read_text()) == []
    if (case / "bad.py").exists():
        text = (case / "bad.py").read_text()
        found = {(finding.start.row, finding.code) for finding in lint(text)}
        expected = set(marked(text, r"# expect (FP\d+)"))
        assert found
        assert found <= expected
        assert {code for _, code in found} == {code for _, code in expected}


def test_bad_twin_gives_exactly_its_findings(twin, lint):
    bad, _ = twin
    assert [(finding.start.row, finding.code) for finding in lint(bad)] == marked(bad, r"# (FP\d+)")


def test_good_twin_is_clean(twin, lint):
    _, good = twin
    ast.parse(good)
    assert [(finding.start.row, finding.code) for finding in lint(good)] == []


def test_fixes_parse_and_remove_their_findings(programs, lint, fixed):
    count = 0
    for text in programs:
        findings = lint(text)
        if any(finding.fix for finding in findings):
            count += 1
            repaired = fixed(text, findings)
            ast.parse(repaired)
            assert not any(finding.fix for finding in lint(repaired)), repaired
    assert count > 25


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize(("cast", "codes"), [("half", ["FP401"]), ("float", [])])
def test_a_cast_is_followed_through_forty_calls(lint, order, cast, codes):
    chain = [f"def start(x, mask):\n    return f0(x.{cast}(), mask)\n"]
    chain += [f"def f{index}(x, mask):\n    return f{index + 1}(x, mask)\n" for index in range(40)]
    chain += ["def f40(x, mask):\n    return x.masked_fill(mask, -1e9)\n"]
    assert [finding.code for finding in lint("".join(order(chain)))] == codes


@pytest.mark.parametrize(("mention", "codes"), [("", []), ("def loss(x):\n    return lightness(x)\n", ["FP506"])])
def test_a_long_file_with_no_word_of_gradients_processes_data(lint, mention, codes):
    text = f"import torch\n{mention}def lightness(x):\n    return torch.where(x > 0.1, x.sqrt(), x)\n" + "pass\n" * 200
    assert [finding.code for finding in lint(text)] == codes
