"""Casts that come too late, or that autocast undoes."""

from collections.abc import Iterator

from fplint.lint.query.comparisons import is_inexact, literals
from fplint.lint.query.graph import CARRIERS, ancestors, is_whole, origin, same
from fplint.lint.query.program import Program
from fplint.lint.stubs.table import MATMULS, VIEWS
from fplint.lint.symbolic.dtypes import BOOL, FLOAT32, FLOAT64, INT, Precision
from fplint.lint.symbolic.values import Const, Obj, Seq, Tensor, Value


def casts(program: Program) -> Iterator[Value]:
    """Those that are written, and those of the buffers that a module's cast takes along, if they are then used."""
    for at in program.find("cast", "buffer"):
        if at.op == "cast" or (at.args and at.args[0].op == "buffer" and program.users(at)):
            yield at


def rounded_before(program: Program, widening: Value) -> Value | None:
    """For a cast to float64: the step at which its operand's digits were already lost to float32."""
    value = widening.args[0]
    if value.dtype != FLOAT32 or (value.precision and value.precision.assumed and program.defaults_to_double):
        return None
    passes = CARRIERS | {"add", "sub", "mul", "div", "neg", "cat", "stack"}
    for step in ancestors(value, lambda each: each.op in passes and each.dtype == FLOAT32):
        if step.dtype != FLOAT32 or not isinstance(step, Tensor):
            continue
        if step.op == "cast" and step.args[0].dtype == FLOAT64 and not is_whole(step.args[0]):
            is_measured = any(
                same(arg, step.args[0]) and arg is not widening for user in program.users(widening) for arg in user.args
            )
            return None if is_measured else step
        if (_is_built_inexactly(step) and _is_constant(value)) or (_narrows_data(step) and _is_moved(value, step)):
            return step
    return None


def _narrows_data(step: Value) -> bool:
    """Python's and NumPy's numbers, which are float64, read in as float32 on request."""
    made = step.args[0] if step.op == "cast" else step
    is_requested = step.op == "cast" or "dtype" in step.kwargs
    return made.op == "tensor" and is_requested and isinstance(made.args[0], Obj) and (made is step or not made.dtype)


def _is_moved(value: Value, step: Value) -> bool:
    return step in ancestors(value, lambda each: each.op in CARRIERS)


def _is_constant(value: Value) -> bool:
    made = ("tensor", "full", "linspace", "logspace", "arange")
    steps = ancestors(value, lambda each: each.op not in made and each.op != "slice")
    return not any(each.op in ("input", "parameter", "forward", "rand", "randn", "call") for each in steps)


def _is_built_inexactly(step: Value) -> bool:
    if step.op in ("linspace", "logspace"):
        numbers = [arg.number for arg in step.args[:3]]
        if None in numbers or len(numbers) < 3:
            return True
        return is_inexact(((numbers[1] or 0) - (numbers[0] or 0)) / max((numbers[2] or 0) - 1, 1))
    if step.op == "arange":
        return any(is_inexact(arg.number) for arg in step.args)
    if step.op == "div" and is_whole(step.args[0]) and origin(step.args[0]).op == "arange":
        divisor = step.args[-1].number
        return divisor is None or (divisor != 0 and is_inexact(1 / divisor))
    return step.op in ("tensor", "full") and bool(step.args) and _has_fractions(step.args[-1])


def _has_fractions(data: Value, depth: int = 4) -> bool:
    if isinstance(data, Seq):
        return bool(depth) and any(_has_fractions(item, depth - 1) for item in data.items[:16])
    if isinstance(data, Const):
        return any(map(is_inexact, literals(data) or ()))
    return not data.library and data.op in ("div", "sqrt", "sin", "cos", "exp", "log")


def undone_upcasts(program: Program) -> Iterator[tuple[Value, Value]]:
    for matmul in program.find(*MATMULS):
        if casts := upcast_operands(matmul):
            yield matmul, casts[0]


def upcast_operands(matmul: Value) -> list[Value]:
    """The casts to float32 that a matmul under autocast undoes."""
    region = matmul.context.autocast
    if matmul.op not in MATMULS or not region.enabled or matmul.dtype == FLOAT64:
        return []
    tensors = [arg for arg in matmul.args[:3] if arg.text is None and not isinstance(arg, Const)]
    casts = [cast for arg in tensors if (cast := _upcast(arg))]
    # One cast before a layer is often only to match the layer's dtype, unless that was chosen too.
    has_default_weights = "layer" in matmul.kwargs and not (
        tensors[-1].precision and tensors[-1].precision.how != "made"
    )
    is_deliberate = len(casts) == len(tensors) > 1 or (
        any(cast.args[0].half for cast in casts) and not has_default_weights
    )
    return casts if is_deliberate else []


def _upcast(value: Value) -> Value | None:
    for step in ancestors(value, lambda each: each.op in VIEWS or each.op in ("clone", "mul", "div")):
        precision: Precision | None = step.precision
        if step.op == "cast" and precision and precision.dtype == FLOAT32 and not precision.assumed:
            source = step.args[0]
            is_mask = source.dtype in (INT, BOOL) and origin(source).op != "arange"
            is_data = source.dtype == FLOAT64 or source.library == "numpy"
            return step if step.context.autocast.enabled and not is_mask and not is_data else None
    return None
