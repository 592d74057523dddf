"""The order of backward passes, scaler calls and steps.

A finding needs the events that cause it to be certain, given the one that it is reported at. An event that would
excuse it only has to be possible.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fplint.lint.query.graph import ancestors, comes_from, origin
from fplint.lint.query.program import Program, operands
from fplint.lint.stubs.modules import TRAINABLE
from fplint.lint.stubs.optimizers import owners_of
from fplint.lint.stubs.table import AUTOCAST_NARROWS
from fplint.lint.symbolic.dtypes import FLOAT16
from fplint.lint.symbolic.values import Obj, Tensor, Value

_EVENTS = [
    "backward",
    "scaled.backward",
    "managed.backward",
    "scaler.unscale",
    "managed.unscale",
    "scaler.step",
    "scaler.update",
    "optimizer.step",
    "clip",
    "escape",
    "skipped",
]
BACKWARDS = ("backward", "scaled.backward", "managed.backward")
_STEPS = ("optimizer.step", "scaler.step")


class Pair(NamedTuple):
    at: Value
    other: Value


class Around(NamedTuple):
    """An event, with those that one run may pass through before it (nearest first) and after it."""

    event: Value
    before: list[Value]
    after: list[Value]
    elsewhere: list[Value]  # on the other side of a branch


def _around(program: Program, op: str) -> Iterator[Around]:
    for event in program.find(op):
        around = Around(event, [], [], [])
        for each in program.near(event, *_EVENTS):
            if not each.context.may_accompany(event.context):
                around.elsewhere.append(each)
            elif each is not event:
                (around.before if each.order < event.order else around.after).append(each)
        around.before.reverse()
        yield around


def _first(events: Sequence[Value], *ops: str) -> Value | None:
    return next((event for event in events if event.op in ops), None)


def _until(events: Sequence[Value], stop: Value | None) -> Sequence[Value]:
    return events[: events.index(stop)] if stop else events


def _go_together(a: Value, b: Value) -> bool:
    """Whether the conditions of one are among the other's, so that nothing unknown keeps them apart."""
    return a.context.implies(b.context) or b.context.implies(a.context)


def _is_hidden(event: Value) -> bool:
    """Code that cannot be seen may have done anything with a scaler."""
    return event.op == "skipped" or (event.op == "escape" and getattr(event.args[0], "role", "") == "scaler")


def _rescales_by_hand(program: Program, near: Value) -> bool:
    writes = program.near(near, "div", "mul", "set_grad")
    return any(
        each.op == "set_grad" or (isinstance(each, Tensor) and each.in_place and origin(each.args[0]).op == "grad")
        for each in writes
    )


def unscaled_fp16_backwards(program: Program) -> Iterator[Value]:
    if program.has("masters"):
        return
    for event, before, after, elsewhere in _around(program, "backward"):
        loss = event.args[0]
        if loss.mixed is None or loss.mixed.dtype != FLOAT16 or len(event.args) > 1:
            continue
        if not _returns_through_autocast(loss):
            continue
        if _first(elsewhere, "scaled.backward", "managed.backward") or _first(after, "scaler.step"):
            continue
        if (
            not _may_be_scaled(program, loss)
            and not _rescales_by_hand(program, event)
            and not any(map(_is_hidden, before))
        ):
            yield event


def _returns_through_autocast(loss: Value) -> bool:
    """Not so for features that were detached, made under `no_grad`, or made by a frozen model for a float32 head."""
    steps = list(ancestors(loss, _carries_autocast_gradient))
    has_wide_head = any(
        each.mixed and _layer_of(each) and each.context.autocast.enabled is False for each in steps if each is not loss
    )
    return any(_starts_autocast_gradient(each) and not (has_wide_head and _is_frozen(each)) for each in steps)


def _layer_of(step: Value) -> Value | None:
    return step.args[0] if step.op == "forward" else step.kwargs.get("layer") if step.op in AUTOCAST_NARROWS else None


def _is_frozen(step: Value) -> bool:
    layer = _layer_of(step)
    return isinstance(layer, Obj) and TRAINABLE in layer.slots and layer.slots[TRAINABLE].number == 0


def _carries_autocast_gradient(value: Value) -> bool:
    return value.mixed is not None and value.context.grad and value.op != "detach"


def _starts_autocast_gradient(value: Value) -> bool:
    """Whether autocast narrowed this step itself, and recorded it for the backward pass."""
    is_narrowed = value.context.autocast.enabled and value.op in ("call", "forward", *AUTOCAST_NARROWS)
    return _carries_autocast_gradient(value) and bool(is_narrowed or not any(arg.mixed for arg in operands(value)))


def _may_be_scaled(program: Program, loss: Value) -> bool:
    if any(user.op == "scale" and not program.users(user) for user in program.users(loss)):
        return True  # `loss = scaler.scale(loss) if amp else loss`
    if loss.op == "call" and len(loss.args) == 2 and loss.context.autocast.enabled is False:
        return True  # perhaps `scale_loss(loss)`
    products = [each for each in ancestors(loss, lambda each: each.op in ("cast", "mul", "div")) if each.op == "mul"]
    return any((arg.number or 0) >= 64 or arg.op == "get_scale" for product in products for arg in product.args)


def clips_while_scaled(program: Program) -> Iterator[tuple[Value, Value, Value | None]]:
    """Each such clip, the backward pass before it, and the scaler's step after it."""
    for event, before, after, _ in _around(program, "clip"):
        backward = _first(before, "scaled.backward", "managed.backward")
        limit = event.args[0]
        if backward is None or limit.number == float("inf") or comes_from(limit, "get_scale"):
            continue
        between = _until(before, backward)
        if any(map(_is_hidden, between)) or _first(between, "managed.unscale") or _rescales_by_hand(program, event):
            continue
        if backward.op == "managed.backward":
            if backward.dtype == FLOAT16 and not _first(between, *_STEPS) and not program.has("masters"):
                yield event, backward, None
            continue
        done = [each.args[1] for each in between if each.op in ("scaler.unscale", "scaler.step")]
        steps = [each for each in after if each.op == "scaler.step" and not _is_for_others(each.args[1], event)]
        is_related = event.context.implies(backward.context) or (steps and steps[0].context.implies(backward.context))
        is_unscaled = _is_plain_nearer(between, event) or not all(_is_for_others(each, event) for each in done)
        if steps and is_related and not is_unscaled:
            yield event, backward, steps[0]


def _is_plain_nearer(between: Sequence[Value], event: Value) -> bool:
    return any(each.op == "backward" and event.context.implies(each.context) for each in between)


def _is_for_others(optimizer: Value, clip: Value) -> bool:
    owners, clipped = owners_of(optimizer), clip.args[1:]
    is_whole_model = all(isinstance(each, Obj) and each.parent is None for each in (*owners, *clipped))
    inside = {member for each in (*owners, *clipped) if isinstance(each, Obj) for member in each.slots.values()}
    return (
        bool(owners and clipped) and is_whole_model and not {*owners} & {*clipped} and not inside & {*owners, *clipped}
    )


def is_optimizer(program: Program, thing: Value) -> bool:
    if isinstance(thing, Obj) and thing.role == "optimizer":
        return True
    return any(user.op in ("zero_grad", "scaler.step", "scaler.unscale") for user in program.users(thing))


def bypassing_steps(program: Program) -> Iterator[Pair]:
    for event, before, _, elsewhere in _around(program, "optimizer.step"):
        optimizer, backward = event.args[0], _first(before, "scaled.backward")
        if backward is None or not _go_together(event, backward) or not is_optimizer(program, optimizer):
            continue
        before = [each for each in before if each.context.may_accompany(backward.context)]
        since_own_step = _until(
            before, next((e for e in before if e.op == "optimizer.step" and e.args[0] is optimizer), None)
        )
        if _first(since_own_step, "backward") or _first(elsewhere, "scaler.step") or _rescales_by_hand(program, event):
            continue
        between = _until(before, backward)
        unscale = _first(between, "scaler.unscale")
        checks_by_hand = unscale is not None and not unscale.context.implies(event.context)
        if not checks_by_hand and not any(map(_is_hidden, between)):
            yield Pair(event, backward)


def _is_own(program: Program, scaler: Value) -> bool:
    """Whether every use of the scaler is in sight."""
    result = scaler.context.root.result
    returned = (result, *getattr(result, "items", ()), *getattr(result, "slots", {}).values())
    return scaler.op == "scaler" and scaler not in returned and not any(map(_is_hidden, program.users(scaler)))


def steps_without_update(program: Program) -> Iterator[Value]:
    for event, before, after, _ in _around(program, "scaler.step"):
        scaler, backward = event.args[0], _first(before, "scaled.backward")
        if any(map(_is_hidden, (*before, *after))):
            continue
        shared = [loop for loop in event.context.loops if backward and loop in backward.context.loops and loop.repeats]
        shared = [loop for loop in shared if loop.order > event.args[1].order]  # not over the optimizers themselves
        if shared:
            is_missing = not any(
                each.op == "scaler.update" and shared[-1] in each.context.loops for each in (*before, *after)
            )
        else:
            is_missing = not program.has("scaler.update") and _is_own(program, scaler)
        if is_missing or _is_second_step(event, before):
            yield event


def _is_second_step(step: Value, before: Sequence[Value]) -> bool:
    earlier = (each for each in _until(before, _first(before, "scaler.update")) if each.op == "scaler.step")
    return any(each.args == step.args and each.node is not step.node and _go_together(each, step) for each in earlier)


def repeated_unscales(program: Program) -> Iterator[Pair]:
    """`unscale_` for an optimizer that has been unscaled, or stepped, since the last update."""
    for event, before, after, _ in _around(program, "scaler.unscale"):
        for earlier in _until(before, _first(before, "scaler.update", "skipped", "escape")):
            is_same = earlier.op in ("scaler.unscale", "scaler.step") and earlier.args[1] is event.args[1]
            is_certain = _go_together(event, earlier)
            if (
                is_same
                and is_certain
                and (earlier.node is not event.node or earlier.context.loops == event.context.loops)
            ) and (program.has("scaler.update") or earlier.op == "scaler.unscale"):
                yield Pair(event, earlier)
        updates = [each for each in after if each.op == "scaler.update"]
        if updates and event.context.loops and all(_runs_less_often(update, event) for update in updates):
            yield Pair(event, updates[0])


def _runs_less_often(update: Value, unscale: Value) -> bool:
    """Once for several micro-batches, under `if step % n == 0`."""
    loop = unscale.context.loops[-1]
    if loop not in update.context.loops:
        return False
    extra = [test for test in update.context.path if test not in unscale.context.path]
    return update.context.implies(unscale.context) and any(_counts_steps(test) for test in extra)


def _counts_steps(test: object) -> bool:
    if not isinstance(test, tuple) or not test:
        return False
    if test[0] == "mod":
        return bool(test[-1] != ("const", 1))
    return any(map(_counts_steps, test[1:]))


def unscaled_before_step(program: Program) -> Iterator[Pair]:
    """A plain backward pass whose gradients the scaler then divides by its scale."""
    for event, _, after, elsewhere in _around(program, "backward"):
        step = _first(after, *_STEPS)
        if step is None or step.op != "scaler.step" or len(event.args) > 1 or _may_be_scaled(program, event.args[0]):
            continue
        is_discarded = any(event.order < each.order < step.order for each in program.near(event, "zero_grad"))
        is_certain = _go_together(step, event)
        has_own_step = any(each.op == "optimizer.step" and is_optimizer(program, each.args[0]) for each in after)
        if is_certain and not is_discarded and not has_own_step and not _first(elsewhere, "scaled.backward"):
            yield Pair(event, step)


def recreated_scalers(program: Program) -> Iterator[Pair]:
    """Each scaler that is built more often than the optimizer that it steps, and that step."""
    restored = {event.args[0] for event in program.find("scaler.restore")}
    for step in program.find("scaler.step"):
        scaler, optimizer = step.args
        made = scaler.context
        is_restored = scaler in restored
        start = scaler.kwargs.get("init_scale")
        if scaler.op != "scaler" or is_restored or (start is not None and start.number is None):
            continue
        is_lazy = any(isinstance(test, tuple) and test[0] in ("is", "hasattr") for test in made.path)
        per_pass = any(loop.repeats and loop.order > optimizer.order for loop in made.loops)
        serves_one_step = (
            made.call is not None
            and made.root is step.context.root
            and not any(user.context.loops for user in program.users(scaler))
            and made.call.name != "__init__"
            and _is_older(optimizer, made.call.order)
            and made.call.site is None
        )
        if not is_lazy and (per_pass or serves_one_step):
            yield Pair(scaler, step)


def _is_older(optimizer: Value, order: int) -> bool:
    """Built before a call, or given to it."""
    return optimizer.order < order or (
        optimizer.op in ("", "attribute", "item of") and optimizer.context.call is not None
    )


def loops_inside_autocast(program: Program) -> Iterator[Pair]:
    """Each autocast region that stays open from a step to the next forward pass, and that step."""
    for step in program.find(*_STEPS) if program.has("autocast") and not program.has("autocast.clear") else ():
        region = step.context.autocast.outermost
        if region is None or not region.kwargs["cache"].number or not is_optimizer(program, step.args[-1]):
            continue
        loops = [loop for loop in step.context.loops if loop.repeats and loop.order > region.order]
        losses = [
            each
            for each in program.near(step, "backward", "scaled.backward")
            if loops and loops[0] in each.context.loops
        ]
        if any(each.args[-1 if each.op == "scaled.backward" else 0].mixed for each in losses):
            yield Pair(region, step)
