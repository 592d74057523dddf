"""Finds casts that come too late, or that autocast undoes."""

from collections.abc import Iterator

from fplint.lint.query.bounds import bounds
from fplint.lint.query.graph import ancestors, consumers, origin, squared
from fplint.lint.query.program import Program
from fplint.lint.query.seeds import is_seeded_without_data
from fplint.lint.stubs.table import MATMULS, VIEWS
from fplint.lint.stubs.tensors import reduces_all
from fplint.lint.symbolic.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT
from fplint.lint.symbolic.events import Backward
from fplint.lint.symbolic.values import Const, Value


def casts(program: Program) -> Iterator[Value]:
    """Yields the casts that are written, and those that a module's cast applies to buffers that are then used."""
    for at in program.find("cast", "buffer"):
        if at.op == "cast" or (at.args and at.args[0].op == "buffer" and program.users(at)):
            yield at


def upcast_operands(matmul: Value) -> list[Value]:
    """Returns the casts to float32 that a matmul under autocast undoes."""
    region = matmul.context.autocast
    if matmul.op not in MATMULS or not region.enabled or matmul.dtype == FLOAT64:
        return []
    tensors = [arg for arg in matmul.args[:3] if arg.text is None and not isinstance(arg, Const)]
    casts = [cast for arg in tensors if (cast := _upcast(arg))]
    # One cast before a layer is often only to match the layer's dtype, unless that was chosen too.
    weights = tensors[-1].precision if tensors else None
    has_default_weights = "layer" in matmul.kwargs and (weights is None or weights.how == "made")
    widens_half = any(cast.args[0].half for cast in casts) and not has_default_weights
    return casts if widens_half or len(casts) == len(tensors) > 1 else []


def _upcast(value: Value) -> Value | None:
    for step in ancestors(value, VIEWS | {"clone", "mul", "div"}):
        precision = step.precision
        if step.op == "cast" and precision and precision.dtype == FLOAT32 and not precision.assumed:
            source = step.args[0]
            is_mask = source.dtype in (INT, BOOL) and origin(source).op != "arange"
            is_data = source.dtype == FLOAT64 or source.library == "numpy"
            return step if step.context.autocast.enabled and not is_mask and not is_data else None
    return None


def widens_a_total(program: Program, cast: Value) -> bool:
    """Returns whether this is `x.sum().float()` on a float16 `x` whose total may be large."""
    if cast.op != "cast" or cast.dtype not in (FLOAT32, FLOAT64) or cast.args[0].dtype != FLOAT16:
        return False
    total = cast.args[0]
    is_large = total.op == "sum" and (is_unbounded_total(total) or bounds(total.args[0]).magnitude > 8)
    is_harmless = only_feeds_backward(program, cast) or is_seeded_without_data(total)
    return is_large and squared(origin(total.args[0])) is None and not is_harmless


def is_unbounded_total(total: Value) -> bool:
    return reduces_all(total) and origin(total.args[0]).op not in ("softmax", "normalize", "randn")


def only_feeds_backward(program: Program, value: Value) -> bool:
    """Returns whether a total is backpropagated, so that its overflow does no harm: the gradient ignores it."""
    users = consumers(program, value, {"sum", "mean", "add", "either"})
    return any(isinstance(user, Backward) or user.op == "grad" for user in users)
