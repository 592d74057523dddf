"""Turns a rule's rewrite into edits of the text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import libcst as cst
from libcst.helpers import get_full_name_for_node

from fplint.domain.findings import Edit, Fix, Position
from fplint.lint.fixing.rewrites import Change, Rewrite
from fplint.lint.locator import NodeLocator, Span

_NEED_PARENTHESES = (cst.Tuple, cst.NamedExpr, cst.GeneratorExp, cst.Yield)


@dataclass(frozen=True)
class _Fragment:
    """A fragment is the source text that fills one hole of a template."""

    node: cst.CSTNode
    text: str

    def __format__(self, spec: str) -> str:
        keeps = getattr(self.node, "lpar", None) and (spec == "atom" or isinstance(self.node, _NEED_PARENTHESES))
        return f"({self.text})" if keeps else self.text


def _imports(module: cst.Module) -> Iterator[tuple[cst.SimpleStatementLine, str, str]]:
    """Yields each top-level import: its line, what it imports and the name that it binds."""
    for line in module.body:
        if not isinstance(line, cst.SimpleStatementLine):
            continue
        for statement in line.body:
            if not isinstance(statement, cst.Import | cst.ImportFrom) or isinstance(statement.names, cst.ImportStar):
                continue
            prefix = ""
            if isinstance(statement, cst.ImportFrom):
                source = statement.module and get_full_name_for_node(statement.module)
                prefix = "." * len(statement.relative) + f"{source}."
            for alias in statement.names:
                name = alias.evaluated_name
                bound = alias.evaluated_alias or name.partition(".")[0]
                yield line, prefix + (name if alias.asname else bound), bound


class Fixer:
    """The fixer renders one file's rewrites, with that file's names for torch and its own line ends."""

    def __init__(self, module: cst.Module, line_end: str) -> None:
        self.line_end = line_end
        imports = list(_imports(module))
        # New lines go after the first block of imports that brings in some of torch. Later imports come too late.
        lines = {line for line, _, _ in imports}
        first = next((line for line, imported, _ in imports if imported.partition(".")[0] == "torch"), None)
        block = list(takewhile(lines.__contains__, module.body[module.body.index(first) :])) if first else []
        self.anchor = block[-1] if block else None
        self.names = {imported: bound for line, imported, bound in reversed(imports) if line in block}
        self.is_shadowed = any(bound == "torch" != imported for _, imported, bound in imports)

    def nodes_of(self, fix: Rewrite) -> Iterator[cst.CSTNode]:
        for change in fix.changes:
            yield from filter(None, (change.node, self.anchor, *change.parts))

    def render(self, fix: Rewrite, locator: NodeLocator) -> Fix | None:
        if self.is_shadowed or not all(node in locator.spans for node in self.nodes_of(fix)):
            return None
        places = [locator.spans[change.node].start for change in fix.changes if change.node]
        if self.anchor and any(place < locator.spans[self.anchor].end for place in places):
            return None
        edits = [self._edit(change, locator) for change in fix.changes]
        if "torch" not in self.names and any(self._needs_torch(change, locator) for change in fix.changes):
            edits.insert(0, self._import_torch(locator))
        return Fix(fix.message, tuple(filter(None, edits)), fix.safe) if all(edits) else None

    def _needs_torch(self, change: Change, locator: NodeLocator) -> bool:
        if change.node and change.how == "replace" and locator.text_of(change.node).startswith("torch."):
            return False  # imported nearer by
        lacks_functional = "{functional}" in change.template and "torch.nn.functional" not in self.names
        return "{torch}" in change.template or lacks_functional

    def _import_torch(self, locator: NodeLocator) -> Edit | None:
        if self.anchor is None:
            return None
        start = Position(locator.spans[self.anchor].start.row, 1)
        return Edit(start, start, f"import torch{self.line_end}")

    def _edit(self, change: Change, locator: NodeLocator) -> Edit | None:
        torch = self.names.get("torch", "torch")
        functional = self.names.get("torch.nn.functional", f"{torch}.nn.functional")
        parts = [_Fragment(part, locator.text_of(part)) for part in change.parts]
        text = change.template.format(*parts, torch=torch, functional=functional)
        span: Span | None
        if change.how == "after imports" or change.node is None:
            span, text = locator.spans[self.anchor] if self.anchor else None, f"\n{text}"
        else:
            span = locator.spans[change.node] if change.how == "replace" else locator.line_of(change.node)
        if span is None:
            return None
        start, end = span
        indent = re.split(r"\S", locator.lines[start.row - 1], maxsplit=1)[0].rpartition("\f")[2]
        if change.how == "line before":
            start = end = Position(start.row, 1)
            text = f"{indent}{text}\n"
        elif change.how != "replace":
            start = end = Position(end.row, len(locator.lines[end.row - 1]) + 1)
            text = f"\n{indent}{text}"
        return Edit(start, end, text.replace("\n", self.line_end))
