"""Saying a repair as an edit of the source."""

import ast
import linecache
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fplint.domain.wording import listed
from fplint.ops.sites import Site
from fplint.profiler.blame.lines import kind_of
from fplint.profiler.measure.region import Region
from fplint.profiler.measure.trial import INPUT

_NAMED = 4


def edit_for(region: Region, *, under_autocast: bool = False) -> str:
    """Return a sentence such as "Keep `total` in float32 from line 14 to line 16 of model.py."."""
    dtype = str(region.dtype).removeprefix("torch.")
    files: dict[str, list[int]] = defaultdict(list)
    for site in sorted(region.lines, key=lambda site: (site.file or "", site.line or 0)):
        if site.file and site.line:
            files[site.file].append(site.line)
    clauses = [_in_file(file, lines, dtype) for file, lines in files.items()]
    if layers := sorted(f"layer `{site.layer}`" for site in region.lines if not site.file and site.layer):
        clauses.append(f"run {listed(layers, most=_NAMED)} in {dtype}")
    if clauses and under_autocast:
        clauses[-1] += ", with autocast off"
    stored = sorted({_stored(name) for name in region.tensors if not name.startswith(INPUT)})
    if Site("") in region.lines or any(name.startswith(INPUT) for name in region.tensors):
        stored.append("the inputs" if clauses else "the whole model")
    if stored:
        clauses.append(f"leave {listed(stored, most=2 * _NAMED)} in {dtype}")
    sentence = "; ".join(clauses)
    return f"{sentence[0].upper()}{sentence[1:]}."


def _stored(name: str) -> str:
    layer, _, kind = name.rpartition(".")
    return f"`{kind_of(layer)}`'s weights" if layer and kind in ("weight", "bias") else f"`{kind_of(name)}`"


def _in_file(file: str, lines: Sequence[int], dtype: str) -> str:
    every = _statements(file)
    statements = [each for each in every if any(line in _own_lines(each) for line in lines)]
    looped = {each for loop in every if isinstance(loop, ast.For | ast.While) for each in ast.walk(loop)}
    names = [f"`{name}`" for name in _carried(statements, looped)]
    between = (each for each in every if lines[0] <= each.lineno <= lines[-1] and each not in statements)
    is_unbroken = not any(isinstance(each, ast.Assign | ast.AugAssign | ast.Expr | ast.Return) for each in between)
    where = f"line{'s' if lines[1:] else ''} {listed(map(str, lines))} of {Path(file).name}"
    if not names:
        return f"compute {where} in {dtype}"
    kept = listed(names, most=_NAMED)
    if lines[2:] and is_unbroken:
        return f"keep {kept} in {dtype} from line {lines[0]} to line {lines[-1]} of {Path(file).name}"
    return f"keep {kept} in {dtype} on {where}"


def _statements(file: str) -> list[ast.stmt]:
    with suppress(SyntaxError, ValueError, RecursionError):
        return [each for each in ast.walk(ast.parse("".join(linecache.getlines(file)))) if isinstance(each, ast.stmt)]
    return []


def _own_lines(statement: ast.stmt) -> range:
    """Return the statement's lines, without those of any block in it."""
    body = getattr(statement, "body", None)
    end = max(body[0].lineno - 1, statement.lineno) if body else statement.end_lineno or statement.lineno
    return range(statement.lineno, end + 1)


def _carried(statements: Collection[ast.stmt], looped: Collection[ast.AST]) -> list[str]:
    """Return the variables that one of the statements assigns and another reads, or the same one on its next turn."""
    found = []
    for statement in sorted(statements, key=lambda each: each.lineno):
        others = [each for each in statements if each is not statement or each in looped]
        reads = {ast.unparse(node) for each in others for node in _variables(each) if isinstance(node.ctx, ast.Load)}
        reads |= {ast.unparse(each.target) for each in others if isinstance(each, ast.AugAssign)}
        stores = (ast.unparse(node) for node in _variables(statement) if isinstance(node.ctx, ast.Store))
        found += [name for name in stores if name in reads]
    return list(dict.fromkeys(found))


def _variables(statement: ast.stmt) -> Iterator[ast.Name | ast.Attribute]:
    nodes = (node for node in ast.walk(statement) if isinstance(node, ast.Name | ast.Attribute))
    return (node for node in nodes if node.lineno in _own_lines(statement))
