"""Half-precision values that are written over their own past: weights, averages and totals."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from fplint.lint.query.graph import CARRIERS, ancestors, comes_from, constant_of, consumers, origin
from fplint.lint.query.program import Program
from fplint.lint.query.scaling import BACKWARDS
from fplint.lint.stubs.table import MATMULS
from fplint.lint.symbolic.context import Loop
from fplint.lint.symbolic.dtypes import FLOAT32, Precision
from fplint.lint.symbolic.values import Const, Tensor, Value, storage

_COPIES = frozenset({"cast", "clone", "detach", "view", "index"})
_LINEAR = frozenset({"add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv"})
_MAKERS = frozenset({"zeros", "ones", "full", "tensor", "carried", "const"})


class Update(NamedTuple):
    at: Value
    kind: str  # "step", "average" or "total"
    precision: Precision
    start: Value  # what made the tensor
    decay: float = math.nan


def updates(program: Program) -> Iterator[Update]:
    events = program.find("update")
    runs = Counter(event.node for event in events)
    compensated = {_place(event) for event in events if _is_compensated(program, event)}
    first_stores = {event.args[1]: event for event in reversed(events)}
    for event in events:
        if _place(event) in compensated or first_stores[event.args[1]] is not event:  # or only copied on
            continue
        if not _copies_a_master(event) and not _is_a_loss(program, event):
            yield from filter(None, [_classify(event, is_rerun=runs[event.node] > 1)])


def _classify(event: Value, *, is_rerun: bool) -> Update | None:
    old, new = event.args
    while isinstance(old, Tensor) and old.in_place and old.op == "mul":  # `ema.mul_(d).add_(...)`
        old = old.args[0]
    kept = _coefficient(new, old, 6)
    if event.precision is None or not kept or _is_old(new, old):
        return None
    start, added = _start_of(old), _added(new, old)
    repeats = _repeats(event, start) or "repeats" in event.kwargs
    is_weight = "parameter" in (start.op, storage(old).op)
    learns = any(comes_from(term, "grad") for term in added)
    if kept != 1 and not learns:
        is_stored = is_weight or event.kwargs["outlives_call"].number
        is_slow = bool(is_stored) and _is_blend(new) if math.isnan(kept) else 0.9 < kept < 1
        return Update(event, "average", event.precision, start, kept) if repeats and is_slow else None
    if is_weight or (learns and _is_scaled(new, added) and start.op != "zeros"):
        perturbs = is_rerun and any(comes_from(term, "randn", "normal") for term in added)
        is_step = learns or perturbs or (repeats and _is_descent(new, added))
        return Update(event, "step", event.precision, start) if is_step else None
    is_total = kept == 1 and repeats and start.op in _MAKERS and not _is_short(event, start)
    return Update(event, "total", event.precision, start) if is_total else None


def _is_old(value: Value, old: Value) -> bool:
    value = origin(value, _COPIES)
    is_same_weight = isinstance(value, Tensor) and isinstance(old, Tensor) and value.owner and value.owner is old.owner
    return value is origin(old, _COPIES) or bool(is_same_weight and value.op == old.op)


def _coefficient(value: Value, old: Value, depth: int) -> float | None:
    """The `c` in `value = c * old + the rest`: NaN if it is not known, and None if `value` is not of that form."""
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
    """The operands of the last step, other than the old value."""
    return [arg for arg in origin(new, _COPIES).args if not _is_old(arg, old)]


def _is_blend(new: Value) -> bool:
    """With shares that add up to one, by a decay that is a setting. One that is computed may well be small."""
    steps = list(ancestors(new, lambda each: each.op in {"add", "mul", *_COPIES}))
    shares = [each.args[-1] for each in steps if each.op in ("lerp", "sub")]
    return bool(shares) and not any(
        step.op == "item" for share in shares for step in ancestors(share, lambda each: each.is_scalar)
    )


def _is_scaled(new: Value, added: list[Value]) -> bool:
    """By a learning rate, as against a plain sum of gradients."""
    return "alpha" in new.kwargs or new.op in ("addcdiv", "addcmul") or any(origin(t).op == "mul" for t in added)


def _is_descent(new: Value, added: list[Value]) -> bool:
    """A term that is scaled and subtracted, or scaled far down, as against a merge of weights."""
    new = origin(new, _COPIES)
    steps = [step for term in added for step in ancestors(term, lambda each: each.op in CARRIERS or each.op == "mul")]
    if not _is_scaled(new, added) or any(step.op in MATMULS for step in steps):
        return False
    factors = [*steps, *new.kwargs.values()]
    return new.op == "sub" or any(each.op == "neg" or (each.number or 1) <= 0.01 for each in factors)


def _start_of(old: Value) -> Value:
    for _ in range(50):
        old = origin(storage(old))
        if not (isinstance(old, Tensor) and old.op in ("add", "sub", "setitem", "zero", "either")):
            break
        old = old.args[0]
    return old


def _birth(value: Value) -> int:
    return value.owner.order if isinstance(value, Tensor) and value.owner else value.order


def _loops_over(event: Value, start: Value) -> list[Loop]:
    return [loop for loop in event.context.loops if loop.repeats and loop.order > _birth(start)]


def _repeats(event: Value, start: Value) -> bool:
    """Whether it runs again and again on the same tensor: in a loop, or in a method that keeps state."""
    if _loops_over(event, start):
        return True
    call = event.context.call
    is_method = call is not None and call.receiver is not None and call.name != "__init__"
    return (
        bool(event.kwargs["outlives_call"].number)
        and call is not None
        and _birth(start) < call.order
        and (is_method or _birth(start) < event.context.root.order)
    )


def _is_short(event: Value, start: Value) -> bool:
    loops = _loops_over(event, start)
    target = event.args[0]
    # With a window that moves, as in tiling, each element is added to only a few times.
    index = target.args[-1] if target.op == "index" else target
    slices = [part for part in getattr(index, "items", [index]) if part.op == "slice"]
    is_tiled = any(not isinstance(bound, Const) for part in slices for bound in part.args)
    return (len(loops) == 1 and loops[0].short) or is_tiled


def _copies_a_master(event: Value) -> bool:
    """Whether the new value comes from a wider copy that outlives this pass or call."""
    context = event.context
    since = max([context.call.order if context.call else 0, *(loop.order for loop in context.loops if loop.repeats)])
    steps = ancestors(event.args[1], lambda each: each.op in _LINEAR or each.op in _COPIES)
    old = event.args[0]
    wide = [each for each in steps if isinstance(each, Tensor) and each.dtype == FLOAT32]
    return any((each.is_kept or each.order < since) and _is_old(each, old) for each in wide)


def _is_a_loss(program: Program, event: Value) -> bool:
    """A sum of a few terms, whose gradient does not depend on its value."""
    return any(user.op in BACKWARDS for user in consumers(program, event.args[1], {"div", "scale", "either"}))


def _place(value: Value) -> Hashable:
    return value.context.call, value.context.loops[-1:]


def _is_compensated(program: Program, event: Value) -> bool:
    """Kahan's trick: the same code subtracts one version of a half-precision total from another."""
    old, new = event.args
    versions = {origin(old, _COPIES), origin(new, _COPIES), storage(old)}

    def is_version(value: Value) -> bool:
        value = origin(value, _COPIES)
        value = origin(value.args[1], _COPIES) if value.op == "copy_" else value
        return value in versions or storage(value) in versions or _is_old(value, old)

    users = (user for version in versions for user in consumers(program, version, _COPIES | {"copy_"}))
    return any(
        user.op == "sub" and len(user.args) == 2 and _place(user) == _place(event) and all(map(is_version, user.args))
        for user in users
    )


def scattered_totals(program: Program) -> Iterator[Value]:
    """`index_add_` and its kin into half precision, where one slot may take any number of terms."""
    for at in program.find("index_add", "scatter_add"):
        index = at.argument(2, "index")
        # The rows that one expert was chosen for are all different.
        if not at.half or index is None or origin(index).op in ("nonzero", "argwhere", "arange", "argmax"):
            continue
        if _start_of(at.args[0]).op in _MAKERS and all(loop.repeats for loop in at.context.loops):
            yield at


def cumulative_probabilities(program: Program) -> Iterator[Value]:
    for at in program.find("cumsum"):
        source = origin(at.args[0], CARRIERS | {"sort", "topk"})
        if at.half and (source.op == "softmax" or (source.op == "div" and origin(source.args[-1]).op == "sum")):
            yield at


class Noise(NamedTuple):
    """Random bits that are added to a float's own, to round it stochastically."""

    at: Value
    source: Value  # the float
    noise: Value
    seed: Value | None  # a constant one, set in the same call


def stochastic_roundings(program: Program) -> Iterator[Noise]:
    for at in program.find("add") if program.has("bits") else ():
        sides = {origin(arg).op: origin(arg) for arg in at.args}
        if "bits" in sides and "randint" in sides:
            call = at.context.call
            seeds = [seed for seed in program.find("seed") if call and seed.context.call is call and seed.args]
            fixed = next((seed for seed in seeds if seed.args[0].number is not None), None)
            yield Noise(at, sides["bits"].args[0], sides["randint"], fixed)
