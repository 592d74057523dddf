"""Optimizers, loss scalers and backward passes, and which weights an optimizer ends up stepping."""

from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst

from fplint.lint.stubs import layers, modules, tensors
from fplint.lint.stubs.containers import contents
from fplint.lint.stubs.modules import DESCENDANT, ESCAPED, LEARNS, TRAINABLE, WEIGHTS
from fplint.lint.stubs.registry import function, method
from fplint.lint.symbolic import dtypes
from fplint.lint.symbolic.conditions import test_of, truth
from fplint.lint.symbolic.dtypes import Precision
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Call, Const, Map, Number, Obj, Seq, Tensor, Value

# These divide by a second moment that they keep in the weights' dtype.
ADAPTIVE = frozenset({"Adam", "AdamW", "NAdam", "RAdam", "Adamax", "SparseAdam", "RMSprop", "Adagrad"})
_ROUND_TO_NEAREST = {
    "torch": ADAPTIVE | {"SGD", "ASGD", "Adadelta", "Adafactor", "Rprop", "Muon"},
    "transformers": {"AdamW"},
    "lion_pytorch": {"Lion"},
    "bitsandbytes": {"Adam8bit", "AdamW8bit", "PagedAdamW8bit", "PagedAdamW32bit", "Lion8bit"},
}
SCALER = "<scaler>"  # the slot of an optimizer that a framework steps through a loss scaler


class _Weights(NamedTuple):
    precision: Precision | None
    trainable: bool | None


def is_known(name: str) -> bool:
    return name.rpartition(".")[2] in _ROUND_TO_NEAREST.get(name.partition(".")[0], ())


def build(m: Machine, call: Call, into: Obj | None = None) -> Obj:
    optimizer = into or m.record(m.unknown("optimizer"), "optimizer", call.args, call.node, call.kwargs)
    optimizer.kind = "" if into else call.op
    given = contents(m, call.argument(0, "params") or m.unknown())
    items = [m.resolve(item) for item in given.items] if isinstance(given, Seq) else []
    groups = [item for item in items if isinstance(item, Map)]
    if not groups:
        groups = [Map(m.tick())]
        groups[0].slots["params"] = Seq(items, exact=False) if items else given
    defaults = call.argument(1, "defaults")
    for group in groups:
        for key, value in (defaults.slots if isinstance(defaults, Map) else call.kwargs).items():
            group.slots.setdefault(key, value)
    optimizer.slots["param_groups"] = Seq(groups, exact=False)
    owners = [p.owner for p in parameters_of(m, optimizer) if isinstance(p, Tensor) and p.owner]
    if any(truth(m, modules.inherited(m, owner, ESCAPED), absent=False) is not False for owner in owners):
        optimizer.slots[ESCAPED] = Const(True)
    optimizer.precision = half_weights(m, optimizer)
    return optimizer


def parameters_of(m: Machine, optimizer: Obj) -> Iterator[Value]:
    groups = m.load(optimizer.slots, "param_groups")
    for group in groups.items if isinstance(groups, Seq) else ():
        params = m.load(group.slots, "params") if isinstance(group, Map) else None
        params = contents(m, params) if params else group
        yield from map(m.resolve, params.items) if isinstance(params, Seq) else (params,)


def _weights(m: Machine, parameter: Value) -> Iterator[_Weights]:
    if not isinstance(parameter, Tensor):
        yield _Weights(None, None)
    elif parameter.owner is None:
        slots = tensors.slots_of(parameter)
        precision = tensors.named(m.load(slots, WEIGHTS)) if WEIGHTS in slots else parameter.precision
        yield _Weights(precision, truth(m, slots.get(TRAINABLE), absent=True))
    else:
        found = [each for part in modules.parts(m, parameter.owner) for each in _own_weights(m, part)]
        yield from found or [_weights_of(m, parameter.owner)]


def _weights_of(m: Machine, module: Obj) -> _Weights:
    trainable = truth(m, modules.inherited(m, module, TRAINABLE), absent=True)
    is_idle = not truth(m, module.slots.get(LEARNS), absent=True)  # a teacher, perhaps
    return _Weights(modules.weights_of(m, module), None if trainable and is_idle else trainable)


def _own_weights(m: Machine, module: Obj) -> Iterator[_Weights]:
    if layers.has_weights(module):
        weights = _weights_of(m, module)
        is_unsure = module.name == DESCENDANT and not (weights.precision and weights.precision.is_half)
        yield _Weights(None, None) if is_unsure and WEIGHTS in module.slots else weights
    for parameter in modules.own_parameters(m, module):
        if parameter.owner is None:
            yield from _weights(m, parameter)


def half_weights(m: Machine, optimizer: Obj) -> Precision | None:
    """The dtype of half-precision weights that this optimizer is sure to update."""
    if ESCAPED in optimizer.slots:
        return None
    for parameter in parameters_of(m, optimizer):
        weights = [each for each in _weights(m, parameter) if each.trainable is not False]
        halves = [each for each in weights if each.precision and each.precision.is_half]
        if halves and len(halves) == len(weights):
            return halves[0].precision
        all_known = all(each.precision and each.precision.dtype != dtypes.FLOAT for each in weights)
        if all_known and isinstance(parameter, Tensor) and not parameter.selected:
            for each in halves:
                if each.trainable:
                    return each.precision
    return None


def step(m: Machine, optimizer: Value, node: cst.CSTNode | None, scaler: Value | None = None) -> None:
    """Note the weights as they are now, when they are updated."""
    if isinstance(optimizer, Obj) and optimizer.op == "optimizer":
        scaler = scaler or m.load(optimizer.slots, SCALER)
        m.event("stepped", node, optimizer, *([scaler] if scaler else [])).precision = half_weights(m, optimizer)


def review(m: Machine, start: int) -> None:
    """At the end of a root, note the weights of the optimizers that it built, for any that are stepped elsewhere."""
    result = m.context.root.result
    returned = [m.resolve(each) for each in result.items] if isinstance(result, Seq) else [result]
    for optimizer in m.trace[start:]:
        if optimizer.op == "optimizer" and isinstance(optimizer, Obj):
            # A cast after it was built may be for export, unless the optimizer lives on.
            is_half = optimizer.precision or optimizer in returned
            now = m.within(optimizer.context, lambda o=optimizer: _left(m, o))  # type: ignore[misc]
            now.precision = now.precision if is_half else None


def _left(m: Machine, optimizer: Obj) -> Value:
    scaler = m.load(optimizer.slots, SCALER)
    event = m.event("left", optimizer.node, optimizer, *([scaler] if scaler else []))
    event.precision = half_weights(m, optimizer)
    return event


@method("optimizer", "add_param_group")
def _add_group(m: Machine, optimizer: Obj, call: Call) -> Value:
    if isinstance(groups := optimizer.slots.get("param_groups"), Seq):
        groups.items += call.args[:1]
    return m.unknown()


@method("optimizer ?", "zero_grad")
def _zero_grad(m: Machine, optimizer: Obj, call: Call) -> Value:
    m.event("zero_grad", call.node, optimizer)
    return m.unknown()


@method("optimizer ?", "step")
def _step(m: Machine, optimizer: Obj, call: Call) -> Value | None:
    closure = call.argument(0, "closure")
    if closure is not None and optimizer.role != "optimizer":
        return _scaler_step(m, optimizer, call) if isinstance(closure, Obj) and closure.role == "optimizer" else None
    if closure is not None:
        m.call(closure, Call("", (), {}, call.node))
    m.event("optimizer.step", call.node, optimizer)
    step(m, optimizer, call.node)
    return m.unknown()


@function("torch", "GradScaler ShardedGradScaler")
def _scaler(m: Machine, call: Call) -> Value:
    scaler = m.record(m.unknown("scaler"), "scaler", call.args, call.node, call.kwargs)
    scaler.kind = call.op
    return scaler


def _is_off(m: Machine, scaler: Obj) -> bool:
    test = test_of(m, scaler.kwargs.get("enabled", Const(True)))
    return test.certain and not test.outcome


@method("scaler ?", "scale")
def _scale(m: Machine, scaler: Obj, call: Call) -> Value | None:
    loss = call.argument(0, "outputs")
    if loss is None or len(call.args) > 1:
        return None
    if _is_off(m, scaler):
        return loss
    scaled = tensors.make(m, Call("scale", (loss, scaler), {}, call.node), None, library="")
    scaled.mixed = loss.mixed
    return scaled


@method("scaler", "step")
def _scaler_step(m: Machine, scaler: Obj, call: Call) -> Value | None:
    optimizer = call.argument(0, "optimizer")
    if optimizer is None:
        return None
    if _is_off(m, scaler):
        return m.call_method(optimizer, Call("step", (), {}, call.node))
    m.event("scaler.step", call.node, scaler, optimizer)
    step(m, optimizer, call.node, scaler if truth(m, scaler.kwargs.get("enabled"), absent=True) else None)
    return m.unknown()


@method("scaler ?", "unscale_")
def _unscale(m: Machine, scaler: Obj, call: Call) -> Value:
    if not _is_off(m, scaler):
        scaler.role = "scaler"
        m.event("scaler.unscale", call.node, scaler, call.argument(0, "optimizer") or m.unknown())
    return m.unknown()


@method("scaler ?", "update")
def _update(m: Machine, scaler: Obj, call: Call) -> Value | None:
    if scaler.role != "scaler" and (call.args or call.kwargs):
        return None
    m.event("scaler.update", call.node, scaler)
    return m.unknown()


@method("scaler", "load_state_dict")
def _restore(m: Machine, scaler: Obj, call: Call) -> Value:
    return m.event("scaler.restore", call.node, scaler)


@method("scaler ?", "get_scale")
def _get_scale(m: Machine, scaler: Obj, call: Call) -> Value:
    return Number("get_scale")


def _scaler_of(loss: Value, depth: int = 4) -> Value | None:
    if loss.op == "scale":
        return loss.args[1]
    if depth and loss.op in ("add", "mul", "div", "sum", "mean", "either", "neg"):
        return next(filter(None, (_scaler_of(arg, depth - 1) for arg in loss.args)), None)
    return None


@method("tensor ?", "backward")
def backward(m: Machine, loss: Value, call: Call) -> Value:
    if isinstance(loss, Obj) and call.args:  # `engine.backward(loss)`, of a framework that is not known
        m.event("managed.backward", call.node, loss)
    elif isinstance(scaler := _scaler_of(loss), Obj):
        scaler.role = "scaler"
        m.event("scaled.backward", call.node, scaler, loss)
    else:
        m.event("backward", call.node, loss, *call.args, *filter(None, [call.kwargs.get("gradient")]))
    return m.unknown()


@function("torch", "backward")
def _autograd_backward(m: Machine, call: Call) -> Value | None:
    loss = call.argument(0, "tensors")
    loss = m.merge_all(loss.items) if isinstance(loss, Seq) else loss
    return loss and backward(m, loss, Call("backward", (), {}, call.node))


@function("torch", "grad")
def _autograd_grad(m: Machine, call: Call) -> Value:
    return Seq([tensors.make(m, Call("grad", call.args[:1], {}, call.node), None)], exact=False)


@function("torch", "clip_grad_norm_ clip_grad_norm clip_grad_value_")
def _clip(m: Machine, call: Call) -> Value:
    limit = call.argument(1, "max_norm", "clip_value") or m.unknown()
    given = call.argument(0, "parameters")
    owners = [p.owner for p in given.items if isinstance(p, Tensor) and p.owner] if isinstance(given, Seq) else []
    m.event("clip", call.node, limit, *owners)
    return m.unknown()


def owners_of(optimizer: Value) -> list[Obj]:
    """The modules whose parameters an optimizer was built on."""
    given = optimizer.argument(0, "params") if optimizer.op == "optimizer" else None
    return [p.owner for p in given.items if isinstance(p, Tensor) and p.owner] if isinstance(given, Seq) else []
