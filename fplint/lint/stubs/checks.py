"""Assertions and comparisons from torch.testing, numpy.testing and unittest."""

from fplint.lint.stubs import scopes
from fplint.lint.stubs.registry import function, method
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Call, Const, Number, Obj, Value


def _recorded(m: Machine, op: str, call: Call) -> Value:
    return m.record(Number(), op, call.args, call.node, call.kwargs if not call.is_open else {"rtol": m.unknown()})


@function("torch", "assert_close gradcheck gradgradcheck")
def _torch_check(m: Machine, call: Call) -> Value:
    return _recorded(m, call.op.replace("gradgrad", "grad"), call)


@function("numpy", "assert_allclose")
def _numpy_check(m: Machine, call: Call) -> Value:
    return _recorded(m, call.op, call)


@function("numpy", "assert_array_equal assert_equal")
def _numpy_equal(m: Machine, call: Call) -> Value:
    return m.record(Number(), "eq", call.args, call.node, {"equal_nan": Const(True)})


@method("testcase", "assertEqual assertEquals")
def _assert_equal(m: Machine, case: Obj, call: Call) -> Value:
    # Other base classes, torch's own among them, give it a tolerance.
    is_plain = case.cls is not None and all(base == "unittest.TestCase" for base in case.cls.foreign_bases)
    return _recorded(m, "eq", call) if is_plain else m.unknown()


@method("testcase", "assertTrue assertFalse")
def _assert_truth(m: Machine, case: Obj, call: Call) -> Value:
    claim = call.args[:1] if call.op == "assertTrue" else (Number("not", call.args[:1]),)
    return m.record(Const(None), "assert", claim, call.node) if call.args else m.unknown()


@method("testcase", "assertRaises assertRaisesRegex assertWarns assertWarnsRegex")
def _assert_raises(m: Machine, case: Obj, call: Call) -> Value:
    return scopes.expecting_error(m, call)


@function("torch", "all_reduce reduce all_gather all_gather_into_tensor")
def _collective(m: Machine, call: Call) -> Value:
    return m.event("all_reduce", call.node)
