"""Stubs the assertions and comparisons of torch.testing, numpy.testing and unittest."""

from fplint.lint.stubs import scopes
from fplint.lint.stubs.registry import function, method
from fplint.lint.symbolic import events
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import NONE, Const, Number, Obj, Value


def _record(m: Machine, op: str, call: Call) -> Value:
    return m.record(Number(), op, call.args, call.site, call.kwargs if not call.is_open else {"rtol": m.unknown()})


@function("torch", "assert_close gradcheck gradgradcheck")
@function("numpy", "assert_allclose")
def _check(m: Machine, call: Call) -> Value:
    return _record(m, call.op.replace("gradgrad", "grad"), call)


@function("numpy", "assert_array_equal assert_equal")
def _numpy_equal(m: Machine, call: Call) -> Value:
    return m.record(Number(), "eq", call.args, call.site, {"equal_nan": Const(True)})


@method("testcase", "assertEqual assertEquals")
def _assert_equal(m: Machine, case: Obj, call: Call) -> Value:
    # Other base classes, torch's own among them, give it a tolerance.
    is_plain = case.cls is not None and all(base == "unittest.TestCase" for base in case.cls.external_bases)
    return _record(m, "eq", call) if is_plain else m.unknown()


@method("testcase", "assertTrue assertFalse")
def _assert_truth(m: Machine, case: Obj, call: Call) -> Value:
    if call.args:
        m.emit(events.Assertion(call.args[0] if call.op == "assertTrue" else Number("not", call.args[:1])), call.site)
    return NONE


@method("testcase", "assertRaises assertRaisesRegex assertWarns assertWarnsRegex")
def _assert_raises(m: Machine, case: Obj, call: Call) -> Value:
    return scopes.expecting_error(m, call)
