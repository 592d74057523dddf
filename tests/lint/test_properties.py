"""On generated programs the linter never crashes, and the names of variables mean nothing to it."""

import ast
import builtins

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fplint.lint.stubs import registry, table

HEAD = "import torch, numpy, copy, argparse, math, functools, lightning, accelerate, transformers, peft, pytest\n"
NAMES = st.sampled_from("abcd")
ATOMS = st.sampled_from(
    [
        "0",
        "1",
        "-1",
        "2",
        "1e-8",
        "1e9",
        "0.999",
        "None",
        "True",
        "'cuda'",
        "'16-true'",
        "()",
        "[]",
        "{}",
        "...",
        "torch.float16",
        "torch.bfloat16",
        "torch.float64",
        "torch.nn.Linear(a,b)",
        "torch.nn.Sequential()",
        "torch.ones(2).half()",
        "torch.arange(a)",
        "torch.amp.GradScaler()",
        "torch.nan",
        "torch.optim.Adam(a.parameters())",
        "argparse.ArgumentParser()",
        "lightning.Trainer()",
        "torch.autocast('cuda')",
        "f",
        "C",
    ]
)
METHODS = st.sampled_from(sorted({*table.RESULTS, "add_", "mul_", "lerp_", *(name for _, name in registry.METHODS)}))
FUNCTIONS = st.sampled_from(
    sorted(
        {f"{package}.{name}".removeprefix("builtins.") for package, name in registry.FUNCTIONS}
        | {f"torch.{name}" for name in table.RESULTS}
    )
)
KEYWORDS = st.sampled_from(["", "", "", "*", "**", "dtype=", "dim=", "alpha=", "eps=", "enabled=", "input="])
OPERATORS = st.sampled_from(["+", "-", "*", "/", "**", "@", "==", "!=", "<", "is", "in", "and", "or", "<<", "%"])


def larger(inner):
    arguments = st.builds(
        lambda plain, how, last: ", ".join([*plain, how + last]), st.lists(inner, max_size=3), KEYWORDS, inner
    )
    arguments |= st.just("")
    return st.one_of(
        st.builds("({}).{}({})".format, inner, METHODS, arguments),
        st.builds("{}({})".format, FUNCTIONS | NAMES, arguments),
        st.builds("({} {} {})".format, inner, OPERATORS, inner),
        st.builds("({}).{}".format, inner, st.sampled_from(["data", "grad", "dtype", "weight", "shape", "T", "e"])),
        st.builds("({})[{}]".format, inner, inner | st.just(":")),
        st.builds("({} if {} else {})".format, inner, inner, inner),
        st.builds("[{} for a in {} if {}]".format, inner, inner, inner),
        st.builds("({}, {})".format, inner, inner),
        st.builds("(lambda a: {})".format, inner),
    )


EXPRESSIONS = st.recursive(NAMES | ATOMS, larger, max_leaves=6)
TARGETS = NAMES | st.sampled_from(["a.e", "b.data", "c[0]", "d[a]"])
SIMPLE = EXPRESSIONS | st.builds("{} {} {}".format, TARGETS, st.sampled_from(["=", "=", "+=", "-="]), EXPRESSIONS)
HEADS = st.sampled_from(["if {}:", "for a, b in {}:", "while {}:", "with {}:", "def f(a, b={}):", "class C({}):"])


def block(head, expression, body):
    return "\n".join([head.format(expression), *("    " + line for line in "\n".join(body).split("\n"))])


STATEMENTS = st.recursive(
    SIMPLE | st.builds("return {}".format, EXPRESSIONS),
    lambda inner: st.builds(block, HEADS, EXPRESSIONS, st.lists(inner, min_size=1, max_size=3)),
    max_leaves=5,
)


def renamed(text):
    """With new names for the variables and parameters. Keywords keep theirs, since a library may read them."""
    tree = ast.parse(text)
    nodes = list(ast.walk(tree))
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        for field in ("arg", "attr", "name", "asname", "value"):
            if not isinstance(node, ast.arg) and isinstance(kept := getattr(node, field, None), str):
                names.discard(kept)
    new = {name: f"v{index}" for index, name in enumerate(sorted(names - {*vars(builtins)}, reverse=True))}
    for node in nodes:
        if isinstance(node, ast.Name):
            node.id = new.get(node.id, node.id)
        elif isinstance(node, ast.arg):
            node.arg = new.get(node.arg, node.arg)
    return ast.unparse(tree)


def summary(findings):
    return [(finding.start.row, finding.code, finding.message) for finding in findings]


@settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(STATEMENTS, min_size=1, max_size=6))
def test_generated_programs(lint, fixed, statements):
    text = ast.unparse(ast.parse(HEAD + "\n".join(statements)))
    findings = lint(text)
    assert summary(lint(renamed(text))) == summary(findings)
    for finding in findings:
        ast.parse(fixed(text, [finding]))


def test_renaming_changes_no_finding_of_a_real_program(programs, lint):
    for text in programs[::2]:
        assert summary(lint(renamed(text))) == summary(lint(ast.unparse(ast.parse(text))))
