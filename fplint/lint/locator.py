"""Finds where nodes are. libcst's positions cost three times its parser, so only wanted statements get them."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple

import libcst as cst
from libcst.metadata import CodePosition, PositionProvider

from fplint.domain.findings import Position

_BLOCKS = (cst.IndentedBlock, cst.If, cst.Else)
_TRIVIA = (cst.BaseParenthesizableWhitespace, cst.TrailingWhitespace, cst.EmptyLine, cst.Comma)


class Span(NamedTuple):
    start: Position
    end: Position


@cache
def _child_fields(kind: type) -> list[str] | None:
    """Returns the fields that may hold a node's children, or None for what is whitespace or not a node."""
    if not issubclass(kind, cst.CSTNode) or issubclass(kind, _TRIVIA):
        return None
    return [field.name for field in fields(kind) if not field.name.startswith(("_", "white"))]


def _walk(root: cst.CSTNode) -> Iterator[cst.CSTNode]:
    pending: list[Any] = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, list | tuple):
            pending += node
        elif (names := _child_fields(node.__class__)) is not None:
            yield node
            pending += [getattr(node, name) for name in names]


class NodeLocator:
    """The locator has a span for every node of the statements that hold a wanted node."""

    def __init__(self, text: str, module: cst.Module, wanted: Iterable[cst.CSTNode]) -> None:
        self.module = module
        self.lines = text.split("\n")
        self.spans: dict[cst.CSTNode, Span] = {}
        self._statements: dict[int, Span] = {}  # by row
        remaining = set(wanted)
        row = len(module.header)
        for statement in module.body:
            if not remaining:
                break
            found = remaining.intersection(_walk(statement))
            pruned = self._pruned(statement, found) if found else statement
            code = module.code_for_node(pruned)
            if found:
                self._locate(pruned, code.split("\n"), row)
                remaining -= found
            row += code.count("\n")

    def _pruned(self, node: cst.CSTNode, wanted: set[cst.CSTNode]) -> cst.CSTNode:
        """Returns the node with empty lines in place of each inner statement that holds nothing wanted."""
        if not isinstance(node, cst.IndentedBlock):
            blocks = {name: getattr(node, name, None) for name in ("body", "orelse")}
            changes = {
                name: self._pruned(block, wanted) for name, block in blocks.items() if isinstance(block, _BLOCKS)
            }
            return node.with_changes(**changes) if changes else node
        body: list[cst.CSTNode] = []
        for statement in node.body:
            if wanted.isdisjoint(_walk(statement)):
                rows = self.module.code_for_node(statement).count("\n")
                body.append(cst.SimpleStatementLine([cst.Pass()], leading_lines=[cst.EmptyLine()] * (rows - 1)))
            else:
                body.append(self._pruned(statement, wanted))
        return node.with_changes(body=body)

    def _locate(self, statement: cst.CSTNode, printed: list[str], rows_above: int) -> None:
        def position(at: CodePosition) -> Position:
            # libcst drops a few kinds of whitespace, such as a form feed, when it prints a line.
            row = min(rows_above + at.line, len(self.lines))
            line, real = printed[at.line - 1], self.lines[row - 1]
            lost = len(real) - len(line) if real.endswith(line[at.column :]) else 0
            return Position(row, at.column + lost + 1)

        alone = self.module.with_changes(body=[statement], header=(), footer=())
        for node, span in cst.MetadataWrapper(alone, unsafe_skip_copy=True).resolve(PositionProvider).items():
            if not isinstance(node, _TRIVIA):
                self.spans[node] = Span(position(span.start), position(span.end))
            if isinstance(node, cst.SimpleStatementLine) and len(node.body) == 1:
                start, end = self.spans[node]
                self._statements.update(dict.fromkeys(range(start.row, end.row + 1), self.spans[node]))

    def text_of(self, node: cst.CSTNode) -> str:
        start, end = self.spans[node]
        lines = self.lines[start.row - 1 : end.row]
        lines[-1] = lines[-1][: end.column - 1]
        return "\n".join(lines)[start.column - 1 :]

    def line_of(self, node: cst.CSTNode) -> Span | None:
        """Returns the statement that holds the node, if it has its lines to itself."""
        return self._statements.get(self.spans[node].start.row)
