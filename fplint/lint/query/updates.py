"""Classifies the half-precision values that are updated from their old value: weights, averages and totals."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple

from fplint.lint.query.graph import MOVES, ancestors, comes_from, constant_of, consumers, origin
from fplint.lint.query.program import Program
from fplint.lint.stubs.table import MATMULS
from fplint.lint.symbolic.context import Loop
from fplint.lint.symbolic.dtypes import FLOAT32, DTypeInfo
from fplint.lint.symbolic.events import BACKWARDS, HalfStore
from fplint.lint.symbolic.values import Const, Tensor, Value, as_list, items_of, storage

_COPIES = frozenset({"cast", "clone", "detach", "view", "index"})
_LINEAR = frozenset({"add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv"})
INITIALISERS = frozenset({"zeros", "ones", "full", "tensor", "carried", "const"})


class HalfUpdate(NamedTuple):
    at: Value
    kind: Literal["step", "average", "total"]
    precision: DTypeInfo
    start: Value  # what made the tensor
    decay: float = math.nan


def half_updates(program: Program) -> Iterator[HalfUpdate]:
    stores = program.events(HalfStore)
    runs = Counter(store.node for store in stores)
    compensated = {_place(store) for store in stores if _is_compensated(program, store)}
    first_stores = {store.new: store for store in reversed(stores)}
    for store in stores:
        is_stored_again = first_stores[store.new] is not store
        if _place(store) in compensated or is_stored_again:
            continue
        update = _decayed_first(program, store) or _classify(store, is_rerun=runs[store.node] > 1)
        if update and not _copies_a_master(store) and not _is_a_loss(program, store):
            yield update


def _decayed_first(program: Program, store: HalfStore) -> HalfUpdate | None:
    """Returns the average of `weight.mul_(decay)`, followed by `weight.add_(new, alpha=1 - decay)`."""
    products = (each for each in program.users(store.old) if each.op == "mul" and storage(each) is storage(store.old))
    decay = next((_number(each.args[-1]) for each in products if each.order < store.order), math.nan)
    if store.precision and 0.9 < decay < 1 and math.isclose(decay + _number(store.new.kwargs.get("alpha")), 1):
        return HalfUpdate(store, "average", store.precision, initial_value(store.old), decay)
    return None


def _classify(store: HalfStore, *, is_rerun: bool) -> HalfUpdate | None:
    old, new = store.old, store.new
    while old.in_place and old.op == "mul":  # `ema.mul_(d).add_(...)`
        old = old.args[0]
    kept = _coefficient(new, old, 6)
    if store.precision is None or not kept or _is_old(new, old):
        return None
    start, added = initial_value(old), _added(new, old)
    repeats = _repeats(store, start) or store.every_step
    is_weight = "parameter" in (start.op, storage(old).op)
    learns = any(comes_from(term, "grad") for term in added)
    if kept != 1 and not learns:
        is_stored = is_weight or store.outlives_call
        is_slow = is_stored and _is_blend(new) if math.isnan(kept) else 0.9 < kept < 1
        is_average = repeats and is_slow and not _is_a_slice(old)
        return HalfUpdate(store, "average", store.precision, start, kept) if is_average else None
    if is_weight or (learns and _is_scaled(new, added) and start.op != "zeros"):
        perturbs = is_rerun and store.outlives_call and any(comes_from(term, "randn", "normal") for term in added)
        is_step = learns or perturbs or (repeats and _is_descent(new, added))
        return HalfUpdate(store, "step", store.precision, start) if is_step else None
    is_total = kept == 1 and repeats and start.op in INITIALISERS and not _is_short(store, start)
    return HalfUpdate(store, "total", store.precision, start) if is_total else None


def _is_a_slice(old: Value) -> bool:
    """Returns whether the loop moves along the tensor, as to blend two tiles, so that no element is updated twice."""
    return old.op == "index" and any(
        each.op == "counter" for index in old.args[1:] for each in items_of(index) or [index]
    )


def _is_old(value: Value, old: Value) -> bool:
    value = origin(value, _COPIES)
    is_same_weight = isinstance(value, Tensor) and isinstance(old, Tensor) and value.owner and value.owner is old.owner
    return value is origin(old, _COPIES) or bool(is_same_weight and value.op == old.op)


def _coefficient(value: Value, old: Value, depth: int) -> float | None:
    """Returns the `c` in `value = c * old + the rest`: NaN if it is not known, None if there is no such `c`."""
    if _is_old(value, old):
        return 1
    value = origin(value, _COPIES)
    if not depth or value.op not in _LINEAR or len(value.args) < 2:
        return None if old in ancestors(value, lambda each: each.op not in ("grad", "dtype", "len")) else 0
    first, second = (_coefficient(arg, old, depth - 1) for arg in value.args[:2])
    if first is None or second is None:
        return None
    if value.op in ("addcmul", "addcdiv"):
        return first
    if value.op in ("mul", "div"):
        if first and second:
            return None
        factor = _number(value.args[1 if first else 0])
        return (first or second) and (first or second) * (1 / factor if value.op == "div" and factor else factor)
    if value.op == "lerp":
        share = _number(value.argument(2, "weight"))
        return (first and first * (1 - share)) + (second and second * share)
    alpha = _number(value.kwargs["alpha"]) if "alpha" in value.kwargs else 1
    return first + (second and second * (alpha if value.op == "add" else -alpha))


def _number(value: Value | None) -> float:
    number = constant_of(value) if value else None
    return math.nan if number is None else number


def _added(new: Value, old: Value) -> list[Value]:
    """Returns the operands of the last step, other than the old value."""
    return [arg for arg in origin(new, _COPIES).args if not _is_old(arg, old)]


def _is_blend(new: Value) -> bool:
    """Returns whether the shares add up to one and come from a setting. A computed decay may well be small."""
    steps = list(ancestors(new, {"add", "mul", *_COPIES}))
    shares = [each.args[-1] for each in steps if each.op in ("lerp", "sub")]
    numbers = (step for share in shares for step in ancestors(share, lambda each: each.is_scalar))
    return bool(shares) and not any(step.op == "item" for step in numbers)


def _is_scaled(new: Value, added: list[Value]) -> bool:
    """Returns whether the added term is scaled, as by a learning rate, and is not a plain sum of gradients."""
    return "alpha" in new.kwargs or new.op in ("addcdiv", "addcmul") or any(origin(t).op == "mul" for t in added)


def _is_descent(new: Value, added: list[Value]) -> bool:
    """Returns whether a term is scaled and subtracted, or scaled far down, and so is not a merge of weights."""
    new = origin(new, _COPIES)
    steps = [step for term in added for step in ancestors(term, MOVES | {"mul"})]
    if not _is_scaled(new, added) or any(step.op in MATMULS for step in steps):
        return False
    factors = [*steps, *new.kwargs.values()]
    return new.op == "sub" or any(each.op == "neg" or (each.number or 1) <= 0.01 for each in factors)


def initial_value(old: Value) -> Value:
    """Returns what made a tensor, before anything was added to it."""
    for _ in range(50):
        old = origin(storage(old))
        if not (isinstance(old, Tensor) and old.op in ("add", "sub", "setitem", "zero", "either")):
            break
        old = old.args[0]
    return old


def _created(value: Value) -> int:
    return value.owner.order if isinstance(value, Tensor) and value.owner else value.order


def _loops_over(store: HalfStore, start: Value) -> list[Loop]:
    return [loop for loop in store.context.loops if loop.repeats and loop.order > _created(start)]


def _repeats(store: HalfStore, start: Value) -> bool:
    """Returns whether it runs again and again on the same tensor: in a loop, or in a method that keeps state."""
    if _loops_over(store, start):
        return True
    call = store.context.call
    if not store.outlives_call or call is None or _created(start) >= call.order:
        return False
    return (call.receiver is not None and call.name != "__init__") or _created(start) < store.context.root.order


def _is_short(store: HalfStore, start: Value) -> bool:
    """Returns whether each element of a total takes only a few terms."""
    loops = _loops_over(store, start)
    target = store.old
    # With a window that moves, as in tiling, each element is added to only a few times.
    index = target.args[-1] if target.op == "index" else target
    slices = [part for part in as_list(index) if part.op == "slice"]
    is_tiled = any(not isinstance(bound, Const) for part in slices for bound in part.args)
    return (len(loops) == 1 and loops[0].short) or is_tiled


def _copies_a_master(store: HalfStore) -> bool:
    """Returns whether the new value comes from a wider copy that outlives this pass or call."""
    context = store.context
    since = max([context.call.order if context.call else 0, *(loop.order for loop in context.loops if loop.repeats)])
    steps = ancestors(store.new, _LINEAR | _COPIES)
    old = store.old
    wide = [each for each in steps if isinstance(each, Tensor) and each.dtype == FLOAT32]
    return any((each.is_stored or each.order < since) and _is_old(each, old) for each in wide)


def _is_a_loss(program: Program, store: HalfStore) -> bool:
    """Returns whether the total is a loss, a sum of a few terms whose gradient does not depend on its value."""
    return any(isinstance(user, BACKWARDS) for user in consumers(program, store.new, {"div", "scale", "either"}))


def _place(value: Value) -> Hashable:
    """Returns what the statements of one loop body, or of one call, have in common."""
    return value.context.call, value.context.loops[-1:]


def _is_compensated(program: Program, store: HalfStore) -> bool:
    """Returns whether this is Kahan summation, which subtracts one version of the total from another."""
    old, new = store.old, store.new
    versions = {origin(old, _COPIES), origin(new, _COPIES), storage(old)}

    def is_version(value: Value) -> bool:
        value = origin(value, _COPIES)
        value = origin(value.args[1], _COPIES) if value.op == "copy_" else value
        return value in versions or storage(value) in versions or _is_old(value, old)

    users = (user for version in versions for user in consumers(program, version, _COPIES | {"copy_"}))
    return any(
        user.op == "sub" and len(user.args) == 2 and _place(user) == _place(store) and all(map(is_version, user.args))
        for user in users
    )
