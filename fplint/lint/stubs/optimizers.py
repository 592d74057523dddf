"""Stubs optimizers, loss scalers and backward passes, and works out which weights an optimizer steps."""

from collections.abc import Iterator
from typing import NamedTuple

from fplint.lint.source import SourceNode
from fplint.lint.stubs import layers, modules, tensors
from fplint.lint.stubs.containers import contents
from fplint.lint.stubs.modules import DESCENDANT, ESCAPED, RAN_WITH_GRAD, TRAINABLE, WEIGHTS
from fplint.lint.stubs.registry import function, method
from fplint.lint.symbolic import dtypes, events
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.conditions import condition_of, truth
from fplint.lint.symbolic.dtypes import DTypeInfo
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Const, Map, Number, Obj, Seq, Tensor, Value, as_list, items_of, named_dtype

_ADAMS = {"Adam", "AdamW", "NAdam", "RAdam", "Adamax", "SparseAdam", "RMSprop", "Adagrad"}
# These divide by a second moment that they keep in the weights' dtype. bitsandbytes and torchao work it out in float32.
ADAPTIVE = frozenset({*(f"torch.{kind}" for kind in _ADAMS), "transformers.AdamW"})
_ROUND_TO_NEAREST = {
    "torch": _ADAMS | {"SGD", "ASGD", "Adadelta", "Adafactor", "Rprop", "Muon"},
    "transformers": {"AdamW", "Adafactor"},
    "lion_pytorch": {"Lion"},
    "bitsandbytes": {
        f"{paged}{kind}{bits}"
        for paged in ("", "Paged")
        for kind in ("Adam", "AdamW", "AdEMAMix", "Lion", "RMSprop", "Adagrad", "SGD", "LAMB", "LARS")
        for bits in ("", "8bit", "32bit")
    },
    "torchao": {f"{kind}{bits}" for kind in ("Adam", "AdamW") for bits in ("8bit", "4bit", "Fp8")},
}
SCALER = "<scaler>"  # the slot of an optimizer that a framework steps through a loss scaler


class _Weights(NamedTuple):
    precision: DTypeInfo | None
    trainable: bool | None


def rounds_to_nearest(m: Machine, package: str, call: Call) -> bool:
    """Returns whether the call builds an optimizer that is known to round each new weight to the nearest value."""
    if call.op not in _ROUND_TO_NEAREST.get(package, ()):
        return False
    is_stochastic = truth(m, call.kwargs.get("bf16_stochastic_round"), absent=package == "torchao" and call.is_open)
    return is_stochastic is False


def build(m: Machine, call: Call, package: str, into: Obj | None = None) -> Obj:
    optimizer = into or m.record(m.unknown("optimizer"), "optimizer", call.args, call.site, call.kwargs)
    if into is None:
        optimizer.kind, optimizer.name = call.op, f"{package}.{call.op}"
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
    for group in items_of(m.load(optimizer.slots, "param_groups")):
        params = m.load(group.slots, "params") if isinstance(group, Map) else None
        params = contents(m, params) if params else group
        yield from map(m.resolve, params.items) if isinstance(params, Seq) else (params,)


def _weights(m: Machine, parameter: Value) -> Iterator[_Weights]:
    if not isinstance(parameter, Tensor):
        yield _Weights(None, None)
    elif parameter.owner is None:
        slots = tensors.slots_of(parameter)
        precision = named_dtype(m.load(slots, WEIGHTS)) if WEIGHTS in slots else parameter.precision
        yield _Weights(precision, truth(m, slots.get(TRAINABLE), absent=True))
    else:
        found = [each for part in modules.parts(m, parameter.owner) for each in _own_weights(m, part)]
        yield from found or [_weights_of(m, parameter.owner)]


def _weights_of(m: Machine, module: Obj) -> _Weights:
    trainable = truth(m, modules.inherited(m, module, TRAINABLE), absent=True)
    is_idle = not truth(m, module.slots.get(RAN_WITH_GRAD), absent=True)  # a teacher, perhaps
    return _Weights(modules.weights_of(m, module), None if trainable and is_idle else trainable)


def _own_weights(m: Machine, module: Obj) -> Iterator[_Weights]:
    if layers.has_weights(module):
        weights = _weights_of(m, module)
        is_unsure = module.name == DESCENDANT and not (weights.precision and weights.precision.is_half)
        yield _Weights(None, None) if is_unsure and WEIGHTS in module.slots else weights
    for parameter in modules.own_parameters(m, module):
        if parameter.owner is None:
            yield from _weights(m, parameter)


def half_weights(m: Machine, optimizer: Obj) -> DTypeInfo | None:
    """Returns the dtype of half-precision weights that this optimizer is sure to update."""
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


def step(m: Machine, optimizer: Value, site: SourceNode | None, scaler: Value | None = None) -> None:
    """Records the weights as they are now, when they are updated."""
    if isinstance(optimizer, Obj) and optimizer.op == "optimizer":
        scaler = scaler or m.load(optimizer.slots, SCALER)
        m.emit(events.OptimizerWeights(optimizer, scaler, at_step=True, precision=half_weights(m, optimizer)), site)


def record_final_weights(m: Machine, start: int) -> None:
    """Records the weights of the optimizers that a root built, in case they are stepped in another file."""
    outer, result = m.context, m.context.root.result
    returned = [m.resolve(each) for each in as_list(result)] if result else []
    for optimizer in m.trace[start:]:
        if optimizer.op == "optimizer" and isinstance(optimizer, Obj):
            m.context = optimizer.context
            # A cast after it was built may be for export, unless the optimizer lives on.
            precision = half_weights(m, optimizer) if optimizer.precision or optimizer in returned else None
            scaler = m.load(optimizer.slots, SCALER)
            m.emit(events.OptimizerWeights(optimizer, scaler, at_step=False, precision=precision), optimizer.site)
    m.context = outer


@method("optimizer", "add_param_group")
def _add_group(m: Machine, optimizer: Obj, call: Call) -> Value:
    if isinstance(groups := optimizer.slots.get("param_groups"), Seq):
        groups.items += call.args[:1]
    return m.unknown()


@method("optimizer ?", "zero_grad")
def _zero_grad(m: Machine, optimizer: Obj, call: Call) -> Value:
    m.emit(events.ZeroGrad(optimizer), call.site)
    return m.unknown()


@method("optimizer ?", "step")
def _step(m: Machine, optimizer: Obj, call: Call) -> Value | None:
    closure = call.argument(0, "closure")
    if closure is not None and optimizer.role != "optimizer":
        return _scaler_step(m, optimizer, call) if closure.role == "optimizer" else None
    if closure is not None:
        m.call(closure, Call("", (), {}, call.site))
    m.emit(events.OptimizerStep(optimizer), call.site)
    step(m, optimizer, call.site)
    return m.unknown()


@function("torch", "GradScaler ShardedGradScaler")
def _scaler(m: Machine, call: Call) -> Value:
    return m.record(m.unknown("scaler", call.op), "scaler", call.args, call.site, call.kwargs)


def _is_off(m: Machine, scaler: Obj) -> bool:
    test = condition_of(m, scaler.kwargs.get("enabled", Const(True)))
    return test.certain and not test.outcome


@method("scaler ?", "scale")
def _scale(m: Machine, scaler: Obj, call: Call) -> Value | None:
    loss = call.argument(0, "outputs")
    if loss is None or len(call.args) > 1:
        return None
    if _is_off(m, scaler):
        return loss
    scaled = tensors.make(m, Call("scale", (loss, scaler), {}, call.site), None, library="")
    scaled.mixed = loss.mixed
    return scaled


@method("scaler", "step")
def _scaler_step(m: Machine, scaler: Obj, call: Call) -> Value | None:
    optimizer = call.argument(0, "optimizer")
    if optimizer is None:
        return None
    if _is_off(m, scaler):
        return m.call_method(optimizer, Call("step", (), {}, call.site))
    m.emit(events.ScalerStep(optimizer, scaler), call.site)
    step(m, optimizer, call.site, scaler if truth(m, scaler.kwargs.get("enabled"), absent=True) else None)
    return m.unknown()


@method("scaler ?", "unscale_")
def _unscale(m: Machine, scaler: Obj, call: Call) -> Value:
    if not _is_off(m, scaler):
        scaler.role = "scaler"
        m.emit(events.ScalerUnscale(call.argument(0, "optimizer") or m.unknown(), scaler), call.site)
    return m.unknown()


@method("scaler ?", "update")
def _update(m: Machine, scaler: Obj, call: Call) -> Value | None:
    if scaler.role != "scaler" and (call.args or call.kwargs):
        return None
    m.emit(events.ScalerUpdate(scaler), call.site)
    return m.unknown()


@method("scaler", "load_state_dict")
def _restore(m: Machine, scaler: Obj, call: Call) -> Value:
    return m.emit(events.ScalerRestored(scaler), call.site)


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
        m.emit(events.FrameworkBackward(None), call.site)
    elif isinstance(scaler := _scaler_of(loss), Obj):
        scaler.role = "scaler"
        m.emit(events.ScaledBackward(scaler, loss), call.site)
    else:
        m.emit(events.Backward(loss, call.argument(0, "gradient")), call.site)
    return m.unknown()


@function("torch", "backward")
def _autograd_backward(m: Machine, call: Call) -> Value | None:
    loss = call.argument(0, "tensors")
    loss = m.merge_all(loss.items) if isinstance(loss, Seq) else loss
    return loss and backward(m, loss, Call("backward", (), {}, call.site))


@function("torch", "grad")
def _autograd_grad(m: Machine, call: Call) -> Value:
    return Seq([tensors.make(m, Call("grad", call.args[:1], {}, call.site), None)], exact=False)


@function("torch", "clip_grad_norm_ clip_grad_norm clip_grad_value_")
def _clip(m: Machine, call: Call) -> Value:
    limit = call.argument(1, "max_norm", "clip_value") or m.unknown()
    m.emit(events.Clip(limit, owners_of(call.argument(0, "parameters"))), call.site)
    return m.unknown()


def owners_of(parameters: Value | None) -> list[Obj]:
    """Returns the modules that a list of parameters belongs to."""
    return [each.owner for each in items_of(parameters) if isinstance(each, Tensor) and each.owner]
