"""Runs statements. A loop's body runs once; both sides of an undecided branch run and are merged."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import libcst as cst

from fplint.lint.interpreter import assignments, definitions, loops
from fplint.lint.stubs.scopes import enter
from fplint.lint.symbolic import events
from fplint.lint.symbolic.conditions import assume, condition_of, negation, run_assuming
from fplint.lint.symbolic.context import Condition
from fplint.lint.symbolic.machine import Exit, Machine
from fplint.lint.symbolic.memory import Writes
from fplint.lint.symbolic.values import NONE, Const, Number, Obj, Ref, Tensor, is_none

_MAX_GUARDS = 50  # early exits of one block that the rest of it is made conditional on


def execute(m: Machine, statements: Sequence[cst.CSTNode], guards: int = 0) -> Exit | None:
    """Runs a block, and returns how it ends if it never reaches the statement after it."""
    for index, statement in enumerate(statements):
        handler = _HANDLERS.get(type(statement))
        outcome = handler(m, statement) if handler else None
        if isinstance(outcome, Exit):
            return outcome
        if outcome is not None and guards < _MAX_GUARDS:
            return _rest(m, outcome, statements[index + 1 :], guards + 1)
    return None


def _rest(m: Machine, test: Condition, statements: Sequence[cst.CSTNode], guards: int) -> Exit | None:
    """Runs the statements after an early exit, which are reached only if `test` holds."""
    outcome, writes = run_assuming(m, test, lambda: execute(m, statements, guards))
    if outcome is Exit.RAISE:
        return Exit.JUMP
    m.join(test, writes, {})
    return outcome


def _if(m: Machine, node: cst.If) -> Exit | Condition | None:
    """Returns the test under which the next statement is reached, if one side leaves early."""
    condition = m.evaluate(node.test)
    orelse: Sequence[cst.CSTNode] = []
    if node.orelse:
        orelse = [node.orelse] if isinstance(node.orelse, cst.If) else node.orelse.body.body
    if any(arg.text == "__main__" for arg in condition.args) and condition.op == "eq":
        if not m.context.root.live:  # the file is only imported
            return None
        m.emit(events.MainGuard(), m.site(node.test))
        m.context = m.context._replace(in_main=True)
        m.execute(node.body.body)
        m.context = m.context._replace(in_main=False)
        return None
    test = condition_of(m, condition)
    if test.certain:
        return m.execute(node.body.body if test.outcome else orelse)
    if test.outcome is False:
        return _branch(m, negation(test), orelse, node.body.body)
    return _branch(m, test, node.body.body, orelse)


def _branch(
    m: Machine, test: Condition, first: Sequence[cst.CSTNode], second: Sequence[cst.CSTNode]
) -> Exit | Condition | None:
    first_exit, first_writes = run_assuming(m, test, lambda: m.execute(first)) if first else (None, {})

    def run_second() -> Exit | None:
        m.commit(_initialised(test, first_writes))
        return m.execute(second)

    second_exit, second_writes = run_assuming(m, negation(test), run_second) if second else (None, {})
    if first_exit is Exit.RAISE or second_exit is Exit.RAISE:
        m.commit(second_writes if first_exit is Exit.RAISE else first_writes)
        if first_exit is Exit.RAISE and test.outcome:
            assume(m, negation(test))
        return second_exit if first_exit is Exit.RAISE else first_exit
    m.tested.add(test.key)  # a test that only raises has changed nothing
    m.join(test, first_writes, second_writes)
    if first_exit:
        return Exit.JUMP if second_exit else negation(test)
    return test if second_exit else None


def _initialised(test: Condition, writes: Writes) -> Writes:
    """Returns the write of `if x is None: x = ...`, which the `else` sees on a later pass."""
    if test.subject.op != "is" or not test.positive or not is_none(subject := test.subject.args[0]):
        return {}
    found = {}
    for place, (slots, value) in writes.items():
        if slots.get(place[1]) is subject:
            if isinstance(value, Tensor):
                earlier = Tensor()
                earlier.op, earlier.precision, earlier.library = "carried", value.precision, value.library
                value = earlier
            found[place] = (slots, value)
    return found


def _try(m: Machine, node: cst.Try | cst.TryStar) -> Exit | None:
    outcome = m.execute(node.body.body)
    if outcome is None and node.orelse:
        outcome = m.execute(node.orelse.body.body)
    for handler in node.handlers:
        failed = condition_of(m, Const(False, default=True))
        if handler.name:
            m.assign(handler.name.name, m.unknown())
        handled, writes = run_assuming(m, failed, partial(m.execute, handler.body.body))
        if handled is None:
            m.join(failed, writes, {})
            outcome = None
    return (m.execute(node.finalbody.body.body) if node.finalbody else None) or outcome


def _with(m: Machine, node: cst.With) -> Exit | None:
    outer = m.context
    for item in node.items:
        manager = m.value(item.item)
        m.context = enter(m, manager, m.site(item.item))
        if item.asname:
            m.assign(item.asname.name, m.unknown())
    outcome = m.execute(node.body.body)
    swallowed = m.context.expects_error and outcome is Exit.RAISE
    m.context = outer
    return None if swallowed else outcome


def _match(m: Machine, node: cst.Match) -> Exit | Condition | None:
    """Runs as the chain of `if`s that it amounts to."""
    m.store(m.frame.scope.slots, "_subject_", m.evaluate(node.subject))
    chain: cst.If | cst.Else | None = None
    for case in reversed(node.cases):
        test = _pattern_test(case.pattern)
        if case.guard:
            test = cst.BooleanOperation(test, cst.And(), case.guard)
        chain = cst.If(test, case.body, chain)
    return _if(m, chain) if isinstance(chain, cst.If) else None


def _pattern_test(pattern: cst.MatchPattern) -> cst.BaseExpression:
    if isinstance(pattern, cst.MatchValue | cst.MatchSingleton):
        return cst.Comparison(cst.Name("_subject_"), [cst.ComparisonTarget(cst.Equal(), pattern.value)])
    if isinstance(pattern, cst.MatchAs) and pattern.pattern is None:
        return cst.Name("True")
    return cst.Call(cst.Name("_matches_"))


def _return(m: Machine, node: cst.Return) -> Exit:
    value = m.evaluate(node.value) if node.value else NONE
    m.frame.returns.append((m.frame.tests, value))
    return Exit.JUMP


def _expression(m: Machine, node: cst.Expr) -> None:
    if m.frame.scope is m.globals and isinstance(node.value, cst.Call) and _does_work(m, node.value):
        m.emit(events.ScriptWork(), m.site(node))
    value = m.evaluate(node.value)
    if isinstance(value, Obj) and value.node is node.value:
        value.is_discarded = True
    if isinstance(value, Tensor) and value.maybe_module and value.op == "cast":
        value.maybe_module.role = value.maybe_module.role or "module"  # only a module is cast in place


def _does_work(m: Machine, call: cst.BaseExpression) -> bool:
    """Returns whether a call in the module's body prints or runs the file's own code, and is not a library's."""
    while isinstance(call, cst.Call | cst.Attribute):
        call = call.func if isinstance(call, cst.Call) else call.value
    first = m.value(call) if isinstance(call, cst.Name) else None
    return not isinstance(first, Ref) or first.name == "builtins.print"


def _assert(m: Machine, node: cst.Assert) -> None:
    m.emit(events.Assertion(m.value(node.test)), m.site(node))


def _declare(m: Machine, node: cst.Global | cst.Nonlocal) -> None:
    scope = m.frame.scope
    for item in node.names:
        outer = scope.parent if isinstance(node, cst.Nonlocal) else None
        while outer and item.name.value not in outer.slots:
            outer = outer.parent
        scope.outer_names[item.name.value] = outer or scope.outermost


def _loop(m: Machine, node: cst.For | cst.While) -> None:
    loops.run_loop(m, node)
    if node.orelse:
        finished = condition_of(m, Number())
        m.join(finished, run_assuming(m, finished, partial(m.execute, node.orelse.body.body))[1], {})


_HANDLERS: dict[type, Callable[[Machine, Any], Exit | Condition | None]] = {
    cst.SimpleStatementLine: lambda m, node: execute(m, node.body),
    cst.Expr: _expression,
    cst.Assign: assignments.run_assign,
    cst.AnnAssign: assignments.run_annotated,
    cst.AugAssign: assignments.run_augmented,
    cst.Del: assignments.run_delete,
    cst.Return: _return,
    cst.Raise: lambda m, node: Exit.RAISE,
    cst.Break: lambda m, node: Exit.JUMP,
    cst.Continue: lambda m, node: Exit.JUMP,
    cst.Assert: _assert,
    cst.Global: _declare,
    cst.Nonlocal: _declare,
    cst.Import: definitions.run_import,
    cst.ImportFrom: definitions.run_import_from,
    cst.FunctionDef: definitions.define_function,
    cst.ClassDef: definitions.define_class,
    cst.If: _if,
    cst.For: _loop,
    cst.While: _loop,
    cst.Try: _try,
    cst.TryStar: _try,
    cst.With: _with,
    cst.Match: _match,
}
