"""Reading and writing attributes."""

import math

import libcst as cst

from fplint.lint.stubs import flags, modules, parameters, tensors
from fplint.lint.stubs.containers import child_of
from fplint.lint.symbolic import dtypes
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import (
    UNSET,
    Call,
    Class,
    Const,
    DType,
    Function,
    Map,
    Obj,
    Partial,
    Ref,
    Seq,
    Super,
    Tensor,
    Value,
    is_none,
)

_CONSTANTS = {"inf": math.inf, "Inf": math.inf, "nan": math.nan, "NaN": math.nan, "pi": math.pi, "e": math.e}
_RENAMED = {"pytorch_lightning": "lightning", "lightning_fabric": "lightning"}


def stand_in(m: Machine, value: Value) -> Value:
    """A default of None that is being used has been given some other value."""
    if isinstance(value, Const) and value.value is None:
        if not value.default:
            return m.unknown()
        value.stand_in = value.stand_in or m.unknown()
        return value.stand_in
    return value


def get(m: Machine, value: Value, name: str, node: cst.CSTNode | None) -> Value:
    value = stand_in(m, value)
    if isinstance(value, Obj):
        return _of_object(m, value, name, node)
    if isinstance(value, Ref):
        return _of_import(m, value, name, node)
    if isinstance(value, Tensor):
        found = tensors.attribute(m, value, name, node)
        return found or (_of_object(m, value.holder, name, node) if value.holder else m.unknown())
    if isinstance(value, Class):
        member = value.find(name)
        if isinstance(member, Function) and member.binding == "classmethod":
            return Partial(member, (value,))
        return member or m.unknown()
    if isinstance(value, Super):
        instance = value.instance
        cls = instance.cls if isinstance(instance, Obj) else instance
        member = cls.find(name, after=value.cls) if isinstance(cls, Class) else None
        return _bind(m, member, instance, node) if member else m.unknown()
    if isinstance(value, Seq) and value.op == "pair" and name in ("values", "indices"):
        return value.items[name == "indices"]
    if isinstance(value, Map):
        return value.slots.get(name) or m.unknown()
    if name == "type" and value.text is not None:  # of a device
        return Const(value.text.partition(":")[0], value.node, default=True)
    return m.unknown()


def _bind(m: Machine, member: Value, instance: Value, node: cst.CSTNode | None) -> Value:
    if not isinstance(member, Function) or member.binding == "staticmethod":
        return member
    if member.binding == "property":
        return m.call(member, Call(member.name, (instance,), {}, node))
    if member.binding == "classmethod" and isinstance(instance, Obj) and instance.cls:
        return Partial(member, (instance.cls,))
    return Partial(member, (instance,))


def _of_object(m: Machine, thing: Obj, name: str, node: cst.CSTNode | None) -> Value:
    found = thing.slots.get(name)
    if found is not None:
        return found
    if thing.cls and (member := thing.cls.find(name)):
        return _bind(m, member, thing, node)
    if name == "__class__" and thing.cls:
        return thing.cls
    known = modules.attribute(m, thing, name, node)
    if known is None and not thing.role and thing.cls is None:
        known = tensors.attribute(m, thing, name, node)
    if known is None and name.endswith("dtype"):
        known = thing.slots[name] = DType(None)
    return known or child_of(m, thing, name)


def _of_import(m: Machine, module: Ref, name: str, node: cst.CSTNode | None) -> Value:
    if module.name in ("torch", "numpy", "math") and name in _CONSTANTS:
        return Const(_CONSTANTS[name], node)
    if module.name in ("torch", "numpy") and name in dtypes.NAMED:
        named = dtypes.FLOAT64 if (module.name, name) == ("numpy", "float") else dtypes.NAMED[name]
        dtype = DType(dtypes.Precision(named, node, doubt=m.context.doubt))
        dtype.node = node
        return dtype
    separator = "" if module.name.endswith(".") else "."
    full = f"{_RENAMED.get(module.name, module.name)}{separator}{name}"
    return flags.read(m, full, node) or Ref(full)


def put(m: Machine, target: Value, name: str, value: Value, node: cst.CSTNode | None) -> None:
    if isinstance(target, Ref):
        flags.write(m, target.name, name, m.resolve(value), node)
    elif name in ("data", "requires_grad", "grad") and not (isinstance(target, Obj) and target.cls):
        parameters.set_attribute(m, target, name, m.resolve(value), node)
    elif isinstance(target, Tensor) and target.holder:
        put(m, target.holder, name, value, node)
    elif isinstance(target, Obj | Class | Map):
        # Any method may change an attribute between two calls, so a constant in one is only its usual value.
        value = value.as_default() if isinstance(value, Const) and not value.default else value
        old = target.slots.get(name, UNSET)
        if isinstance(old, Const | DType) and not is_none(old) and isinstance(value, Const | DType):
            m.store_for_now(target.slots, name, value, old)
        else:
            m.store(target.slots, name, value)
