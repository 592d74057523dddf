"""Checks what a scenario has assumed against what the code does with it."""

from fplint.lint.query.graph import MOVES, ancestors, consumers, origin
from fplint.lint.query.program import Program
from fplint.lint.symbolic.dtypes import INT, DTypeInfo
from fplint.lint.symbolic.events import HalvesToldApart
from fplint.lint.symbolic.values import Value, items_of

_SOURCES = frozenset({"parameter", "buffer", "call", "forward", "attribute"})
_SIZED = frozenset({"arange", "zeros", "ones", "empty", "rand", "randn", "eye", "linspace"})
_ON_INTEGERS = frozenset({"embedding", "one_hot", "bincount", "bitwise_and", "bitwise_or", "bitwise_not", "mod"})
_INDEX_OPERAND = {"index": 1, "masked_fill": 1, "masked_select": 1, "gather": 2, "index_select": 2, "scatter": 2}


def is_plausible_seed(program: Program, precision: DTypeInfo | None) -> bool:
    """Returns whether the dtype comes from the scenario, and not from an input that turns out to hold integers."""
    seed = precision and precision.seed
    if seed is None or seed.origin != "input":
        return seed is not None
    inputs = (each for each in program.find("input", "clone") if each.precision and each.precision.seed is seed)
    if (seeded := next(inputs, None)) is None:
        return False  # it was left in an attribute by a run that a real call has superseded
    copies = {seeded, *(each for each in consumers(program, seeded) if each.op in MOVES and each.half)}
    return not any(_takes_integers(user, copy) for copy in copies for user in program.users(copy))


def _takes_integers(user: Value, value: Value) -> bool:
    if user.op in _INDEX_OPERAND:
        index = user.argument(_INDEX_OPERAND[user.op], "index", "mask")
        return value is index or value in items_of(index)
    return user.op in _SIZED or (user.op in _ON_INTEGERS and value is user.args[0])


def depends_on_format(program: Program) -> bool:
    """Returns whether the code tells float16 from bfloat16, or holds counts, of which bfloat16 has fewer."""
    counts = program.find("arange", "linspace", "randint")
    counts += (each for each in program.find("cast") if origin(each.args[0]).dtype == INT)
    return program.has(HalvesToldApart) or any(each.half for each in counts)


def is_seeded(value: Value) -> bool:
    """Returns whether its dtype is one that a scenario assumes."""
    return value.precision is not None and value.precision.seed is not None


def is_seeded_without_data(value: Value) -> bool:
    """Returns whether only a scenario makes it half, and it is computed from weights alone, which stay moderate."""
    steps = ancestors(value, lambda each: each.op not in ("parameter", "buffer"))
    sources = {each.op for each in steps if not each.is_scalar and (each.op in _SOURCES or not each.args)}
    return is_seeded(value) and "parameter" in sources and sources <= {"parameter", "buffer", "const", "slice"}
