"""Gives a scenario's dtype to the input of each model that is called without a known one."""

import libcst as cst

from fplint.lint.stubs import layers, modules, scopes, tensors
from fplint.lint.symbolic import dtypes
from fplint.lint.symbolic.callables import Call, UserFunction
from fplint.lint.symbolic.dtypes import DTypeInfo, Seed
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import NONE, Obj, Tensor, Value, is_opaque


def _is_annotated_as_tensor(parameter: cst.Param) -> bool:
    annotation = parameter.annotation.annotation if parameter.annotation else None
    name = annotation.attr if isinstance(annotation, cst.Attribute) else annotation
    return isinstance(name, cst.Name) and name.value in ("Tensor", "FloatTensor")


def main_input(function: UserFunction) -> cst.Param | None:
    """Returns the parameter that takes the activations: a first one with no annotation, or else the first tensor."""
    given = function.definition.params
    parameters = [*given.posonly_params, *given.params]
    if function.takes_receiver:
        del parameters[:1]
    unannotated = [each for each in parameters[:1] if each.annotation is None and each.default is None]
    return next(iter(unannotated or filter(_is_annotated_as_tensor, parameters)), None)


def is_processor(function: UserFunction) -> bool:
    """Returns whether this is `__call__(self, layer, x: Tensor)`, as in Diffusers' attention processors."""
    parameters = function.definition.params.params
    return function.name == "__call__" and len(parameters) > 2 and main_input(function) is parameters[2]


def seed_arguments(m: Machine, function: UserFunction, receiver: Value | None) -> None:
    """Seeds the main input of a function that is being entered, if it is a `forward` or a probe starts from it."""
    scenario, slots, call = m.scenario, m.frame.scope.slots, m.context.call
    is_start = call is not None and call.site is None and function.name != "__init__"
    is_forward = isinstance(receiver, Obj) and function.name in ("forward", "__call__")
    is_probed = is_start and m.context.root.is_probe
    if scenario is None or not (is_forward or is_probed):
        return
    if any(map(scopes.may_cast_inputs, function.decorators)):
        for name, value in list(slots.items()):
            if value.half:
                slots[name] = tensors.make(m, Call("cast", (value,), {}, None), dtypes.WIDE_FLOAT)
        return
    weights = modules.weights_of(m, receiver) if isinstance(receiver, Obj) else None
    precision = m.context.autocast.precision if scenario.under_autocast else weights
    if (parameter := main_input(function)) is None or not ((precision and precision.seed) or is_start):
        return
    if is_start and not scenario.under_autocast and is_processor(function):
        layer = m.resolve(slots[function.definition.params.params[1].name.value])
        if isinstance(layer, Obj):
            modules.seed(m, layer, scenario.dtype)
    given = m.resolve(slots[parameter.name.value])
    if isinstance(receiver, Obj) and not is_probed and not _takes_half(m, receiver, scenario.under_autocast):
        return
    if _is_unknown(given, scenario.under_autocast):
        op, args = ("clone", (given,)) if isinstance(given, Tensor) and given.op != "input" else ("input", ())
        seeded = DTypeInfo(scenario.dtype, seed=Seed("input", scenario.under_autocast))
        tensor = slots[parameter.name.value] = tensors.make(m, Call(op, args, {}, m.site(parameter)), seeded)
        tensor.maybe_module = m.unknown() if op == "input" and not _is_annotated_as_tensor(parameter) else None


def _takes_half(m: Machine, module: Obj, under_autocast: bool) -> bool:
    """Returns whether the scenario gives this module a half-precision input."""
    if under_autocast:  # a norm or a loss gets what a layer has made, but a module with layers may as well get data
        return not any(map(layers.is_narrowed_by_autocast, modules.parts(m, module)))
    weights = modules.weights_of(m, module)
    return weights is not None and weights.seed is not None


def _is_unknown(value: Value, under_autocast: bool) -> bool:
    if isinstance(value, Tensor):
        # Under autocast, what is mixed with a value of unknown dtype is as likely to be float32.
        return value.precision is None or (value.precision is dtypes.SOME_FLOAT and not under_autocast)
    return is_opaque(value) and not value.is_scalar


def earlier_result(m: Machine, function: UserFunction, call: Call) -> Value | None:
    """Returns a result for a module that another model of the file has already built or run on such an input.

    Many files put several heads on one body, and a scenario would find nothing new in it.
    """
    if function.name not in ("__init__", "forward") or call.site is None or not call.args:
        return None
    module, *given = map(m.resolve, call.args[:2])
    if not isinstance(module, Obj) or module.cls is not function.cls:
        return None
    dtype = given[0].dtype if given else None
    first = m.first_runs.setdefault((function.definition, dtype, m.context.autocast.enabled), m.context.root)
    if first is m.context.root or not first.live:
        return None
    return layers.run(m, module, Call("forward", given, {}, call.site)) if function.name == "forward" else NONE
