"""Orders the backward passes, scaler calls and steps around an event.

A rule reports an event only if the events that make it a bug are sure to run with it. It stays silent if an event that
would make it right merely may run.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from fplint.lint.query.graph import ancestors, origin
from fplint.lint.query.program import Program
from fplint.lint.symbolic import events
from fplint.lint.symbolic.values import Value

E = TypeVar("E", bound=events.Event)

_ON_GRADIENTS = (*events.BACKWARDS, events.ScalerUnscale, events.FrameworkUnscale, events.Clip)
_STEPS = (events.OptimizerStep, events.ScalerStep, events.ScalerUpdate)


class Timeline(NamedTuple):
    """A timeline holds the events of training that one run may pass through around a given one."""

    before: list[Value]  # nearest first
    after: list[Value]
    elsewhere: list[Value]  # on the other side of a branch


def timeline(program: Program, event: Value) -> Timeline:
    found = Timeline([], [], [])
    for each in program.near(event, *_ON_GRADIENTS, *_STEPS, events.Escape, events.SkippedCall):
        if not each.context.may_accompany(event.context):
            found.elsewhere.append(each)
        elif each is not event:
            (found.before if each.order < event.order else found.after).append(each)
    found.before.reverse()
    return found


def first(sequence: Sequence[Value], *kinds: type[E]) -> E | None:
    return next((event for event in sequence if isinstance(event, kinds)), None)


def until(sequence: Sequence[Value], stop: Value | None) -> Sequence[Value]:
    """Returns the events before `stop`, or all of them if it is None."""
    return sequence[: sequence.index(stop)] if stop else sequence


def has_unseen_code(sequence: Sequence[Value]) -> bool:
    """Returns whether code that the interpreter did not see may have done anything with a scaler."""
    escapes = (event for event in sequence if isinstance(event, events.Escape))
    return first(sequence, events.SkippedCall) is not None or any(each.target.role == "scaler" for each in escapes)


def rescales_by_hand(program: Program, near: Value) -> bool:
    """Returns whether code near this event multiplies, divides or replaces gradients itself."""
    in_place = (each for each in program.near(near, "div", "mul") if each.in_place)
    assigned = (each for each in program.near(near, events.GradAssigned) if each.args[0].op != "add")
    return any(assigned) or any(origin(each.args[0]).op == "grad" for each in in_place)


def may_be_scaled(program: Program, loss: Value) -> bool:
    if any(user.op == "scale" and not program.users(user) for user in program.users(loss)):
        return True  # `loss = scaler.scale(loss) if amp else loss`
    if loss.op == "call" and len(loss.args) == 2 and loss.context.autocast.enabled is False:
        return True  # perhaps `scale_loss(loss)`
    products = [each for each in ancestors(loss, ("cast", "mul", "div")) if each.op == "mul"]
    return any((arg.number or 0) >= 64 or arg.op == "get_scale" for product in products for arg in product.args)


def is_optimizer(program: Program, value: Value) -> bool:
    if value.role == "optimizer":
        return True
    return first(program.users(value), events.ZeroGrad, events.ScalerStep, events.ScalerUnscale) is not None
