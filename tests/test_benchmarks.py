"""The benchmarks are too slow to run here, but what they import must exist."""

import ast
from pathlib import Path

import pytest

BENCHMARKS = sorted(Path(__file__).parents[1].glob("benchmarks/**/*.py"))


@pytest.mark.parametrize("path", BENCHMARKS, ids=lambda path: path.name)
def test_what_a_benchmark_imports_from_fplint_exists(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("fplint"):
            module = __import__(node.module, fromlist=[each.name for each in node.names])
            assert [each.name for each in node.names if not hasattr(module, each.name)] == []
