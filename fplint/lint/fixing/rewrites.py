"""Lets a rule describe a fix, as templates over the source's own text.

In a template, `{0}` is the text of the first part, and `{0:atom}` keeps its parentheses. `{torch}` and `{functional}`
are the file's names for torch and torch.nn.functional. Each builder returns None if the source is not written in a
way that it can change, and a rewrite with such a change is no fix.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import libcst as cst

from fplint.lint.symbolic.values import Value

Node = cst.CSTNode | None
Placement = Literal["replace", "line before", "line after", "after imports"]

_TAKE_DTYPE = frozenset({"zeros", "ones", "full", "tensor", "arange", "linspace", "logspace", "rand", "randn", "sum"})


@dataclass(frozen=True)
class Change:
    how: Placement
    node: cst.CSTNode | None
    template: str
    parts: tuple[cst.CSTNode, ...] = ()


@dataclass(frozen=True)
class Rewrite:
    message: str
    changes: tuple[Change, ...]
    safe: bool


def rewrite(message: str, *changes: Change | None, safe: bool = False) -> Rewrite | None:
    return Rewrite(message, tuple(filter(None, changes)), safe) if changes and all(changes) else None


def _change(how: Placement, node: Node, template: str, *parts: Node) -> Change | None:
    return Change(how, node, template, tuple(filter(None, parts))) if node and all(parts) else None


def replace(node: Node, template: str, *parts: Node) -> Change | None:
    return _change("replace", node, template, *parts)


def line_before(node: Node, template: str, *parts: Node) -> Change | None:
    return _change("line before", node, template, *parts)


def line_after(node: Node, template: str, *parts: Node) -> Change | None:
    return _change("line after", node, template, *parts)


def after_imports(before: Node, template: str) -> Change:
    """Returns a new top-level line, provided that it comes before this node."""
    return Change("after imports", before, template)


def receiver(value: Value) -> Node:
    """Returns the `x` of `x.method(...)`."""
    node = value.node
    return node.func.value if isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) else None


def argument(value: Value, index: int | None, *names: str) -> Node:
    """Returns an argument of a call as it is written, by position or by keyword."""
    args = value.node.args if isinstance(value.node, cst.Call) else ()
    if index is not None and index < len(args) and not any(arg.keyword or arg.star for arg in args[: index + 1]):
        return args[index].value
    return next((arg.value for arg in args if arg.keyword and arg.keyword.value in names), None)


def operand(value: Value, index: int) -> Node:
    """Returns the source of `value.args[index]`, whether the operation is an operator, a function or a method."""
    node = value.node
    if isinstance(node, cst.BinaryOperation):
        return (node.left, node.right)[index]
    if isinstance(node, cst.UnaryOperation):
        return node.expression
    if isinstance(node, cst.Comparison) and len(node.comparisons) == 1:
        return (node.left, node.comparisons[0].comparator)[index]
    if not isinstance(node, cst.Call) or "layer" in value.kwargs or any(arg.star for arg in node.args):
        return None
    if not _is_method(value, node):
        return argument(value, index)
    return argument(value, index - 1) if index else receiver(value)


def _is_method(value: Value, node: cst.Call) -> bool:
    return len(value.args) > sum(arg.keyword is None for arg in node.args)


def is_nested(*values: Value) -> bool:
    """Returns whether each is written out as an operand of the one before, so that nothing else uses it."""
    return all(
        not inner.kwargs.keys() & {"out", "layer", "alpha"}
        and not outer.kwargs.keys() & {"out", "layer", "alpha"}
        and not outer.in_place
        and not inner.in_place
        and any(arg is inner and operand(outer, index) is inner.node for index, arg in enumerate(outer.args[:2]))
        for outer, inner in pairwise(values)
    )


def replace_call(target: Value, call: Value, function: str, first: Node = None, extra: str = "") -> Change | None:
    """Replaces `target` by `call`'s arguments passed to another function, with `first` as the first of them."""
    node = call.node
    if not isinstance(node, cst.Call) or operand(call, 0) is None:
        return None
    rest = node.args if _is_method(call, node) else node.args[1:]
    holes = ", ".join(filter(None, (*(f"{{{index}}}" for index in range(len(rest) + 1)), extra)))
    return replace(target.node, f"{function}({holes})", first or operand(call, 0), *rest)


def with_dtype(value: Value, dtype: str) -> Change | None:
    """Makes a factory or a cast give this dtype."""
    node, spelled = value.node, f"{{torch}}.{dtype}"
    if not isinstance(node, cst.Call) or value.library != "torch" or any(arg.star for arg in node.args):
        return None
    if given := argument(value, None, "dtype"):
        return replace(given, spelled)
    name = node.func.attr.value if isinstance(node.func, cst.Attribute) else ""
    if value.op == "cast" and name in ("half", "bfloat16", "float", "to", "type", "type_as") and len(node.args) <= 1:
        return replace(node, f"{{0:atom}}.to({spelled})", receiver(value))
    if value.op == "sum" and not node.args:
        return replace(node, f"{{0:atom}}.sum(dtype={spelled})", receiver(value))
    if value.op not in _TAKE_DTYPE or not node.args or not name.islower() or name.endswith("_") or name == "from_numpy":
        return None
    last = node.args[-1]
    return None if isinstance(last.value, cst.GeneratorExp) else replace(last, f"{{0}}, dtype={spelled}", last)


def assigned(value: Value) -> tuple[Node, Node]:
    """Returns the two sides of the assignment that an event stands for."""
    node = value.node
    if isinstance(node, cst.Assign) and len(node.targets) == 1:
        return node.targets[0].target, node.value
    return None, None


def is_name(node: Node) -> bool:
    """Returns whether it can be written a second time without running anything twice."""
    return isinstance(node, cst.Name) or (isinstance(node, cst.Attribute) and is_name(node.value))


def is_operator(value: Value) -> bool:
    return isinstance(value.node, cst.Comparison | cst.BinaryOperation)


def has_no_arguments(value: Value) -> bool:
    return isinstance(value.node, cst.Call) and not value.node.args
