"""Reads and writes attributes."""

import math

from fplint.lint.source import SourceNode
from fplint.lint.stubs import flags, modules, parameters, tensors
from fplint.lint.stubs.containers import child_of
from fplint.lint.symbolic import dtypes
from fplint.lint.symbolic.callables import Call, Partial, Super, UserClass, UserFunction
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import UNSET, Const, DType, Map, Obj, Ref, Seq, Tensor, Value, is_none

_CONSTANTS = {"inf": math.inf, "Inf": math.inf, "nan": math.nan, "NaN": math.nan, "pi": math.pi, "e": math.e}
_RENAMED = {"pytorch_lightning": "lightning", "lightning_fabric": "lightning"}


def placeholder(m: Machine, value: Value) -> Value:
    """Returns an unknown object in place of None: code that uses a default of None was given something else."""
    if isinstance(value, Const) and value.value is None:
        if not value.default:
            return m.unknown()
        value.placeholder = value.placeholder or m.unknown()
        return value.placeholder
    return value


def get_attribute(m: Machine, value: Value, name: str, site: SourceNode | None) -> Value:
    value = placeholder(m, value)
    if isinstance(value, Obj) and value.kind == "device" and name == "type":
        return value.slots.setdefault(name, Const("cuda", default=True))  # as for `is_available`
    if isinstance(value, Obj):
        return _of_object(m, value, name, site)
    if isinstance(value, Ref):
        return _of_import(m, value, name, site)
    if isinstance(value, Tensor):
        found = tensors.attribute(m, value, name, site)
        return found or (_of_object(m, value.maybe_module, name, site) if value.maybe_module else m.unknown())
    if isinstance(value, UserClass):
        member = value.find(name)
        if isinstance(member, UserFunction) and member.binding == "classmethod":
            return Partial(member, (value,))
        return member or m.unknown()
    if isinstance(value, Super):
        instance = value.instance
        cls = instance.cls if isinstance(instance, Obj) else instance
        member = cls.find(name, after=value.cls) if isinstance(cls, UserClass) else None
        return _bind(m, member, instance, site) if member else m.unknown()
    if isinstance(value, Seq) and value.op == "pair" and name in ("values", "indices"):
        return value.items[0 if name == "values" else 1]
    if isinstance(value, Map):
        return value.slots.get(name) or m.unknown()
    if name == "type" and value.text is not None:  # of a device
        return Const(value.text.partition(":")[0], value.site, default=True)
    return m.unknown()


def _bind(m: Machine, member: Value, instance: Value, site: SourceNode | None) -> Value:
    if not isinstance(member, UserFunction) or member.binding == "staticmethod":
        return member
    if member.binding == "property":
        return m.call(member, Call(member.name, (instance,), {}, site))
    if member.binding == "classmethod" and isinstance(instance, Obj) and instance.cls:
        return Partial(member, (instance.cls,))
    return Partial(member, (instance,))


def _of_object(m: Machine, obj: Obj, name: str, site: SourceNode | None) -> Value:
    found = obj.slots.get(name)
    if found is not None:
        return found
    if obj.cls and (member := obj.cls.find(name)):
        return _bind(m, member, obj, site)
    if name == "__class__" and obj.cls:
        return obj.cls
    known = modules.attribute(m, obj, name, site)
    if known is None and not obj.role and obj.cls is None:
        known = tensors.attribute(m, obj, name, site)
    if known is None and name.endswith("dtype"):
        known = obj.slots[name] = DType(None)
    if known is not None and not (isinstance(known, DType) and known.named is None and not obj.role):
        return known
    # Any tensor has a `dtype`, so that option's name includes its owner's.
    option = m.option(f"{obj.option}.{name}" if name == "dtype" else name, known or child_of(m, obj, name))
    if known is None:
        obj.slots[name] = option
    return option


def _of_import(m: Machine, module: Ref, name: str, site: SourceNode | None) -> Value:
    if module.name in ("torch", "numpy", "math") and name in _CONSTANTS:
        return Const(_CONSTANTS[name], site)
    if module.name in ("torch", "numpy") and name in dtypes.NAMED:
        named = dtypes.FLOAT64 if (module.name, name) == ("numpy", "float") else dtypes.NAMED[name]
        dtype = DType(dtypes.DTypeInfo(named, site, guard=m.context.guard))
        dtype.site = site
        return dtype
    separator = "" if module.name.endswith(".") else "."
    full = f"{_RENAMED.get(module.name, module.name)}{separator}{name}"
    if full.startswith("torch."):
        return flags.read(m, full, site) or Ref(full, module.importer)
    return m.option(name, Ref(full, module.importer))  # it may be a project's module of settings


def set_attribute(m: Machine, target: Value, name: str, value: Value, site: SourceNode | None) -> None:
    if isinstance(target, Ref):
        flags.write(m, target.name, name, m.resolve(value), site)
    elif name in ("data", "requires_grad", "grad") and not (isinstance(target, Obj) and target.cls):
        parameters.set_attribute(m, target, name, m.resolve(value), site)
    elif isinstance(target, Tensor) and target.maybe_module:
        set_attribute(m, target.maybe_module, name, value, site)
    elif isinstance(target, Obj | UserClass | Map):
        # Any method may change an attribute between two calls, so a constant in one is only its usual value.
        value = value.as_default() if isinstance(value, Const) and not value.default else value
        old = target.slots.get(name, UNSET)
        if isinstance(old, Const | DType) and not is_none(old) and isinstance(value, Const | DType):
            m.store_for_root(target.slots, name, value, old)
        else:
            m.store(target.slots, name, value)
