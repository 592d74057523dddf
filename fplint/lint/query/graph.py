"""Follows values back to where they came from, and forward to what uses them."""

from collections.abc import Callable, Container, Iterator

from fplint.lint.query.program import Program, operands
from fplint.lint.stubs.table import SELECTIONS, VIEWS
from fplint.lint.symbolic.dtypes import BOOL, FLOAT, FLOAT64, INT
from fplint.lint.symbolic.values import Const, Number, Obj, Ref, Seq, Tensor, Value

MOVES = SELECTIONS | {"cast", "buffer", "item"}  # each element of the result is one of the operand's
_RESHAPES = (VIEWS - {"index", "select", "narrow"}) | {"cast", "clone"}
_ALIKE = ("softmax", "sigmoid")  # if both sides of a branch compute one of these, the first stands for both
_OPPOSITES = {"gt": "le", "ge": "lt", "lt": "ge", "le": "gt", "eq": "ne", "ne": "eq"}
_MAX_VISITED = 200  # values that one search looks at


def origin(value: Value, through: Container[str] = MOVES) -> Value:
    """Returns the operation that computed these numbers, before they were moved, reshaped, indexed or cast."""
    for _ in range(_MAX_VISITED):
        is_moved = value.op in through and value.args and not (value.op == "cast" and value.dtype in (INT, BOOL))
        if not is_moved and not (value.op == "either" and value.args[0].op == value.args[1].op in _ALIKE):
            break
        value = value.args[0]
    return value


def unshaped(value: Value) -> Value:
    """Returns what `origin` does, but stops at an operation that selects only some elements."""
    return origin(value, _RESHAPES)


def ancestors(value: Value, through: Container[str] | Callable[[Value], bool] = lambda value: True) -> Iterator[Value]:
    """Yields the value and what it was computed from, nearest first, going only through the accepted operations."""
    is_open = through if callable(through) else lambda each: each.op in through
    seen, pending = {value}, [value]
    for current in pending:
        yield current
        if len(pending) < _MAX_VISITED and is_open(current):
            for operand in operands(current):
                if operand not in seen:
                    seen.add(operand)
                    pending.append(operand)


def comes_from(value: Value, *ops: str) -> bool:
    return any(each.op in ops for each in ancestors(value))


def consumers(program: Program, value: Value, through: Container[str] = MOVES) -> Iterator[Value]:
    """Yields what uses the value, directly or after any of the operations in `through`."""
    seen, pending = {value}, [value]
    for current in pending:
        for user in program.users(current)[:_MAX_VISITED]:
            if user not in seen:
                seen.add(user)
                yield user
                if user.op in through and len(pending) < _MAX_VISITED:
                    pending.append(user)


def same_value(a: Value, b: Value, depth: int = 5) -> bool:
    """Returns whether both are the same numbers: one value, or the same expression written twice."""
    a, b = unshaped(a), unshaped(b)
    if a is b:
        return True
    if isinstance(a, Const) and isinstance(b, Const):
        return bool(a.value == b.value)
    left, right = (a.items, b.items) if isinstance(a, Seq) and isinstance(b, Seq) else (a.args, b.args)
    if not depth or a.op != b.op or len(left) != len(right) or not left or isinstance(a, Obj) or _is_distinct(a):
        return False
    return all(same_value(x, y, depth - 1) for x, y in zip(left, right, strict=True))


def _is_distinct(value: Value) -> bool:
    """Returns whether writing the same expression again gives other numbers."""
    return "rand" in value.op or value.op in ("parameter", "empty")


def selecting_test(value: Value) -> tuple[str, float] | None:
    """Returns what is known of the elements of `x[x > 0]`, here `("gt", 0)`."""
    if value.op not in ("index", "masked_select") or len(value.args) != 2:
        return None
    mask = value.args[1]
    is_negated = mask.op in ("bitwise_not", "logical_not")
    test = mask.args[0] if is_negated else mask
    if (
        test.op not in _OPPOSITES
        or not same_value(test.args[0], value.args[0])
        or (limit := test.args[-1].number) is None
    ):
        return None
    return _OPPOSITES[test.op] if is_negated else test.op, limit


def other_operand(value: Value, op: str, number: float) -> int | None:
    """Returns the index of `x` in `x + 1` or `1 + x`, for `op` "add" and `number` 1."""
    if value.op != op or len(value.args) != 2 or "alpha" in value.kwargs:
        return None
    return next((1 - index for index, arg in enumerate(value.args) if constant_of(arg) == number), None)


def data_of(value: Value) -> Value | None:
    """Returns the `x` of `tensor(x)` or of `full(size, x)`."""
    if value.op == "tensor":
        return value.argument(0, "data")
    return value.argument(1, "fill_value") if value.op == "full" else None


def constant_of(value: Value) -> float | None:
    """Returns the number that this is, or that fills it."""
    value = origin(value)
    if "requires_grad" in value.kwargs:  # a variable, which only starts there
        return None
    value = data_of(value) or value
    if isinstance(value, Seq) and value.exact and len(value.items) == 1:
        value = value.items[0]
    return {"ones": 1, "zeros": 0}.get(value.op, value.number)


def squared(value: Value) -> Value | None:
    """Returns the `x` of `x ** 2`, `x * x` or `x.square()`."""
    if value.op == "square" or (value.op == "pow" and len(value.args) == 2 and value.args[1].number == 2):
        return value.args[0]
    return value.args[0] if value.op == "mul" and len(value.args) == 2 and same_value(*value.args) else None


def is_hyperparameter(value: Value) -> bool:
    """Returns whether it is a Python number, or an imported or unknown object that was not computed here."""
    return value.is_scalar or isinstance(value, Ref) or (isinstance(value, Obj) and value.op != "call")


def _is_torch(program: Program, value: Value) -> bool:
    if value.library or not isinstance(value, Tensor | Obj):
        return value.library == "torch"
    return not program.may_use_numpy or any(user.library == "torch" for user in program.users(value))


def may_be_double(program: Program, value: Value) -> bool:
    """Returns whether a value of unproven dtype may be float64: it may be NumPy's, or the file or an operand is."""
    if value.precision and value.dtype not in (FLOAT64, FLOAT) and not value.precision.assumed:
        return False
    is_numpy = not _is_torch(program, value)
    return is_numpy or program.defaults_to_double or any(each.dtype == FLOAT64 for each in ancestors(value))


_KEEP_WHOLE = MOVES | {"add", "sub", "mul", "neg", "abs", "sum", "cumsum", "max", "min", "amax", "amin", "clamp"}
_KEEP_WHOLE |= {"maximum", "minimum", "cat", "stack", "tensor", "either", "mod", "matmul", "tril", "triu", "carried"}
_MAKE_WHOLE = frozenset({"round", "floor", "ceil", "trunc", "sign", "zeros", "ones", "eye", "floor_divide", "randint"})


def is_whole(value: Value, depth: int = 8) -> bool:
    """Returns whether it holds whole numbers only, whatever its dtype."""
    if value.dtype in (INT, BOOL) or value.op in _MAKE_WHOLE or (isinstance(value, Number) and value.integral):
        return True
    if value.number is not None:
        return float(value.number).is_integer()
    if value.op == "arange":
        return all(arg.number is None or is_whole(arg) for arg in value.args)
    parts: list[Value] = []
    if isinstance(value, Seq):
        parts = value.items[:16]
    elif value.op in ("index_add", "scatter_add", "setitem", "masked_fill"):
        parts = [value.args[0], value.args[-1]]
    elif value.op in _KEEP_WHOLE:
        parts = list(value.args[: 2 if value.op in ("add", "sub", "mul", "either", "matmul") else 1])
    return bool(depth and parts) and all(is_whole(part, depth - 1) for part in parts)
