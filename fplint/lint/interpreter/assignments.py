"""Runs assignments, and records those that overwrite a half-precision value."""

import libcst as cst

from fplint.lint.interpreter.expressions import BINARY, index_of
from fplint.lint.source import SourceNode
from fplint.lint.stubs import arithmetic, tensors
from fplint.lint.stubs.containers import get_item, key_of, remove_entry, set_item, unpack
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Choice, Const, Map, Number, Seq, Tensor, Value

_ARITHMETIC = frozenset({"add", "sub", "lerp", "addcmul", "addcdiv", "cast", "detach"})


def run_assign(m: Machine, node: cst.Assign) -> None:
    value, site = m.evaluate(node.value), m.site(node)
    for target in node.targets:
        _record_store(m, target.target, value, site)
        assign(m, target.target, value, site)


def run_annotated(m: Machine, node: cst.AnnAssign) -> None:
    if node.value:
        assign(m, node.target, m.evaluate(node.value), m.site(node))


def run_augmented(m: Machine, node: cst.AugAssign) -> None:
    old, operand, site = m.value(node.target), m.value(node.value), m.site(node)
    op = BINARY.get(type(node.operator).__name__.removesuffix("Assign"), "")
    if isinstance(old, Tensor) and old.library and not isinstance(operand, Seq):
        new = tensors.apply(m, Call(f"{op}_", (old, operand), {}, site))
    else:
        new = arithmetic.binary(m, op, old, operand, site)
        _record_store(m, node.target, new, site)
    if isinstance(new, Const) and new.is_scalar and not isinstance(node.target, cst.Name):
        new = Number(op, (old, operand))  # a counter that outlives this call
    if not (isinstance(node.target, cst.Attribute) and node.target.attr.value == "data"):
        assign(m, node.target, new, site)


def run_delete(m: Machine, node: cst.Del) -> None:
    targets = [each.value for each in node.target.elements] if isinstance(node.target, cst.Tuple) else [node.target]
    for target in targets:
        if isinstance(target, cst.Subscript) and isinstance(mapping := m.value(target.value), Map):
            remove_entry(m, mapping, key_of(index_of(m, target)))


def _record_store(m: Machine, target: cst.BaseExpression, new: Value, site: SourceNode) -> None:
    if not (new.half and new.op in _ARITHMETIC):
        return
    if isinstance(target, cst.Name):
        old = m.load(m.frame.scope.slots, target.value)
    elif isinstance(target, cst.Subscript) or (isinstance(target, cst.Attribute) and target.attr.value != "data"):
        old = m.value(target)
    else:
        return
    if old is not None and (old.half or old.is_scalar):
        tensors.record_store(m, old, new, site, outlives_call=not isinstance(target, cst.Name))


def assign(m: Machine, target: cst.BaseExpression, value: Value, site: SourceNode | None = None) -> None:
    if isinstance(target, cst.Name):
        scope = m.frame.scope
        if target.value in scope.outer_names:
            scope = scope.outer_names[target.value]
            value = value.as_default()
        m.store(scope.slots, target.value, value)
        return
    if isinstance(value, Tensor) and not (isinstance(target, cst.Attribute) and target.attr.value == "data"):
        value.is_stored = True
    if isinstance(target, cst.Attribute):
        m.set_attribute(m.value(target.value), target.attr.value, value, site)
    elif isinstance(target, cst.Subscript):
        changed = set_item(m, m.value(target.value), index_of(m, target), value, site)
        if changed is not None:
            rebind(m, target.value, changed)
    elif isinstance(target, cst.Tuple | cst.List):
        _assign_each(m, target, value, site)


def rebind(m: Machine, target: cst.BaseExpression, changed: Value) -> None:
    """Lets the name of a tensor that was changed in place stand for the result."""
    if isinstance(changed, Tensor) and changed.base and changed.base.op in ("parameter", "grad"):
        return
    if isinstance(target, cst.Name):
        if target.value in m.frame.scope.slots:
            assign(m, target, changed)
    elif isinstance(target, cst.Attribute) and target.attr.value not in ("data", "grad"):
        assign(m, target, changed)


def _assign_each(m: Machine, target: cst.Tuple | cst.List, value: Value, site: SourceNode | None) -> None:
    count = len(target.elements)
    if any(isinstance(element, cst.StarredElement) for element in target.elements):
        whole = m.resolve(value)
        parts: list[Value] = [m.unknown() for _ in range(count)]
        if not isinstance(target.elements[0], cst.StarredElement):
            parts[0] = get_item(m, whole, Const(0), None)
    else:
        parts = _parts(m, value, count)
    for element, part in zip(target.elements, parts, strict=True):
        assign(m, element.value, part, site)


def _parts(m: Machine, value: Value, count: int) -> list[Value]:
    if not isinstance(value, Choice):
        return unpack(m, value, count)
    if (side := m.side(value)) is not None:
        return _parts(m, side, count)
    if isinstance(value.then, Seq) and isinstance(value.otherwise, Seq):
        sides = zip(unpack(m, value.then, count), unpack(m, value.otherwise, count), strict=True)
        return [m.choose(value.test, then, otherwise) for then, otherwise in sides]
    return unpack(m, m.resolve(value), count)
