"""Text as people save it, and as nobody should."""

import ast
import cProfile
import sys

import pytest

from fplint.domain.findings import Position
from fplint.lint import lint_source
from fplint.lint.source import MAX_DEPTH, SourceError, TooDeep
from fplint.workspace.rules import all_rules

LOG = "torch.log(1 + x)"
CHAINS = {
    "sum": lambda n: "y = " + " + ".join(["x"] * n),
    "or": lambda n: "y = " + " or ".join(["x"] * n),
    "calls": lambda n: "y = " + "f(" * n + "x" + ")" * n,
    "methods": lambda n: "y = x" + ".abs()" * (n // 2),
    "lists": lambda n: "y = " + "[" * n + "]" * n,
    "conditionals": lambda n: "y = " + "a if f else " * n + "b",
    "strings": lambda n: "y = (" + '"a"\n' * n + ")",
    "elifs": lambda n: "if a: y = 0\n" + "".join(f"elif a == {i}: y = {i}\n" for i in range(n)),
    "lambdas": lambda n: "y = " + "lambda: " * n + "x",
}


def text_at(text, finding):
    line = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")[finding.start.row - 1]
    return line[finding.start.column - 1 : finding.end.column - 1]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "body",
    [
        f"y = {LOG}",
        f"# é\n\n\ndef f(x):\n\tif x:\n\t\treturn 'é𝔁', {LOG}\n",
        f"\fy = {LOG}\n",
        f"\f\ndef f():\n\f    return {LOG}\n",
        f"try: pass\nexcept A : y = {LOG}\n",
        f'"""a\nb\u2028c"""\ny = 1 + \\\n    {LOG}\n',
        f"y = f'{{{LOG}}}'\n",
    ],
)
def test_positions_and_fixes(lint, fixed, body, line_end):
    text = f"#!/bin/python\n\nimport torch\n{body}".replace("\n", line_end)
    [finding] = lint(text)
    assert text_at(text, finding) == LOG
    assert fixed(text, [finding]) == text.replace(LOG, "torch.log1p(x)")


def test_an_inserted_line_keeps_indentation_comments_and_line_ends(lint, fixed):
    text = "def f(s, o, xs):\r\n\tfor x in xs:\r\n\t\ts.scale(x).backward()\r\n\t\ts.unscale_(o)\r\n\t\ts.step(o)  # go"
    assert fixed(text, lint(text)) == text + "\r\n\t\ts.update()"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import torch as th\ny = th.log(1 + x)\n", "import torch as th\ny = th.log1p(x)\n"),
        ("from torch import log\ny = log(x + 1)\n", "import torch\nfrom torch import log\ny = torch.log1p(x)\n"),
        (
            "def f(x):\n    import torch\n    return torch.log(1 + x)\n",
            "def f(x):\n    import torch\n    return torch.log1p(x)\n",
        ),
        (
            "from torch import log\ny = log(x + 1)\nimport torch\n",
            "import torch\nfrom torch import log\ny = torch.log1p(x)\nimport torch\n",
        ),
        ("import torch\ny = (1 + (a if c else b)).log()\n", "import torch\ny = torch.log1p(a if c else b)\n"),
        (
            "from torch.nn import functional as N\ny = (a - b).softmax(dim=-1).log()\n",
            "from torch.nn import functional as N\ny = N.log_softmax(a - b, dim=-1)\n",
        ),
        (
            "import torch\ny = x.exp().sum(1, keepdim=True,).log()\n",
            "import torch\ny = torch.logsumexp(x, 1, keepdim=True)\n",
        ),
    ],
)
def test_fixes_use_the_files_own_names(lint, fixed, text, expected):
    assert fixed(text, lint(text)) == expected


def test_a_cause_is_located(lint):
    text = "import torch\n\ndef load():\n    return build().bfloat16()\n\n\no = torch.optim.SGD(load().parameters())\n"
    [finding] = lint(text)
    [cause] = finding.causes
    assert (cause.message, text_at(text, cause)) == ("cast to bfloat16", "build().bfloat16()")


def test_the_newest_syntax(lint):
    text = (
        "import torch\ntype Pair[T] = tuple[T, T]\n"
        "class Box[T = int]:\n    async def get[U](self, *rest: *U):\n"
        "        async with a as b, c as (d, e):\n            return [await z async for z in b]\n"
        "try:\n    pass\nexcept* A:\n    pass\n"
        f"match x:\n    case [1, *_] | {{'a': B(c=1)}} if x:\n        y = f'{{x['a']}}', t'{{x}}', {LOG}\n"
    )
    assert [text_at(text, finding) for finding in lint(text)] == [LOG]


def test_a_syntax_error_has_a_place_and_a_plain_message(lint):
    with pytest.raises(SourceError) as raised:
        lint("x = (\n1 1\n)\n")
    assert raised.value.position == Position(2, 3)
    assert "byte" not in str(raised.value)


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS.keys())
def test_nesting_is_checked_up_to_the_limit_and_refused_past_it(lint, chain):
    limit = sys.getrecursionlimit()
    assert len(lint(f"import torch\n{chain(MAX_DEPTH - 10)}\nz = {LOG}\n")) == 1
    with pytest.raises(TooDeep, match="1,000"):
        lint(chain(20 * MAX_DEPTH))
    assert sys.getrecursionlimit() == limit


def test_long_flat_data_is_not_nesting(lint):
    text = "import torch\ny = torch.tensor([" + "-1.5e-3, " * 3000 + "])\n"
    ast.parse(text)
    assert lint(text) == []


def test_recursion_and_call_trees_end(lint):
    tree = "".join(f"def f{n}(x):\n    return f{n + 1}(x.half()) + f{n + 1}(x) + f0(x)\n" for n in range(40))
    assert len(lint(f"import torch\n{tree}\nz = {LOG}\n")) == 1


@pytest.mark.parametrize("line", [f"y = {LOG}", f"x = {LOG}", "y = x.half().masked_fill(mask, -1e9)"])
def test_work_grows_in_proportion_to_the_findings_in_a_function(line):
    def calls(findings):  # unlike seconds, they do not depend on the machine's load
        text = "import torch\ndef f(x, mask):\n" + f"    {line}\n" * findings
        with cProfile.Profile() as profile:
            assert len(lint_source(text, rules, filename="a.py")) == findings
        return sum(entry.callcount for entry in profile.getstats())

    rules = all_rules()
    assert calls(500) < 10.2 * calls(50)
