"""Runs loops and comprehensions."""

from collections.abc import Callable, Iterator, Sequence

import libcst as cst

from fplint.lint.stubs.containers import contents, element_of
from fplint.lint.symbolic.conditions import condition_of, run_assuming
from fplint.lint.symbolic.context import Loop
from fplint.lint.symbolic.machine import Frame, Machine
from fplint.lint.symbolic.values import OTHERS, Const, Map, Number, Seq, Slots, Tensor, Value

_MAX_UNROLLED = 6


def run_loop(m: Machine, node: cst.For | cst.While) -> None:
    iterable = m.value(node.iter) if isinstance(node, cst.For) else None
    for name in set(_assigned_names(node.body.body)):
        _forget_constant(m, name)

    def body(item: Value) -> None:
        if isinstance(node, cst.For):
            m.assign(node.target, item)
        else:
            m.evaluate(node.test)
        m.execute(node.body.body)

    _iterate(m, iterable, body)


def _iterate(m: Machine, iterable: Value | None, body: Callable[[Value], None]) -> bool:
    """Runs `body` for each of a few items, or once for what all have in common. Returns whether it saw each item."""
    outer, iterable = m.context, iterable and contents(m, iterable)
    unrolled = (
        isinstance(iterable, Seq)
        and 0 < len(iterable.items) <= _MAX_UNROLLED
        and not all(item.is_scalar or isinstance(item, Const) for item in iterable.items)
        and sum(not loop.repeats for loop in outer.loops) < 3
    )
    items = iterable.items_in(outer) if unrolled and isinstance(iterable, Seq) else [element_of(m, iterable)]
    loop = Loop(
        m.tick(), iterable is None or iterable.repeats, short=iterable is not None and iterable.op == "short range"
    )
    for item in items:
        m.context = outer._replace(loops=(*outer.loops, loop))
        body(item)
    m.context = outer
    return unrolled and isinstance(iterable, Seq) and iterable.exact


def _forget_constant(m: Machine, name: str) -> None:
    """Makes a constant unknown if the loop assigns to its name, since it then holds for the first pass only."""
    slots = m.frame.scope.slots
    value = slots.get(name)
    if isinstance(value, Const):
        is_count = value.is_scalar and not isinstance(value.value, bool)
        m.store(slots, name, Number("carried", (value,)) if is_count else value.as_default())
        slots[name].order = m.tick()


def _assigned_names(statements: Sequence[cst.CSTNode]) -> Iterator[str]:
    pending: list[object] = list(statements)
    while pending:
        node = pending.pop()
        if isinstance(node, cst.Name):
            yield node.value
        elif isinstance(node, cst.Assign):
            pending += (target.target for target in node.targets)
        elif isinstance(node, cst.AugAssign | cst.AnnAssign):
            pending.append(node.target)
        elif isinstance(node, cst.Tuple):
            pending += (element.value for element in node.elements)
        elif isinstance(node, list | tuple):
            pending += node
        elif node is not None and not isinstance(node, cst.FunctionDef | cst.ClassDef):
            pending += (getattr(node, part, None) for part in ("body", "orelse", "handlers", "finalbody", "cases"))


def comprehension(m: Machine, node: cst.ListComp | cst.SetComp | cst.GeneratorExp | cst.DictComp) -> Value:
    result = Seq([])
    outer = m.frame
    m.frame = Frame(outer.scope.child(Slots(m.tick())), outer.function, outer.returns, outer.yields, outer.tests)

    def emit() -> None:
        result.items.append(m.value(node.value if isinstance(node, cst.DictComp) else node.elt))

    _generate(m, node.for_in, result, emit)
    m.frame = outer
    if not isinstance(node, cst.DictComp):
        return result
    mapping = Map(m.tick())
    mapping.slots[OTHERS] = m.merge_all(result.items)
    return mapping


def _generate(m: Machine, clause: cst.CompFor | None, result: Seq, emit: Callable[[], None]) -> None:
    if clause is None:
        emit()
        return

    def body(item: Value) -> None:
        m.assign(clause.target, item)
        tests = [condition_of(m, m.evaluate(condition.test)) for condition in clause.ifs]
        if any(test.certain and not test.outcome for test in tests):
            return
        open_tests = [test for test in tests if not test.certain]
        if not open_tests:
            _generate(m, clause.inner_for_in, result, emit)
            return
        start, result.exact = len(result.items), False
        _, writes = run_assuming(m, open_tests[0], lambda: _generate(m, clause.inner_for_in, result, emit))
        m.join(open_tests[0], writes, {})
        if any(test.subject.op != "requires_grad" for test in open_tests):
            for kept in result.items[start:]:
                if isinstance(kept, Tensor) and kept.owner:
                    kept.selected = True

    iterable = m.value(clause.iter)
    result.repeats = iterable.repeats
    result.exact &= _iterate(m, iterable, body)
