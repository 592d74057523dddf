"""Tracks the parts of modules, and what a cast or a freeze does to them."""

import re
from collections.abc import Iterator, Sequence

from fplint.lint.source import SourceNode
from fplint.lint.stubs import tensors
from fplint.lint.stubs.containers import CHILDREN
from fplint.lint.symbolic import dtypes, events
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.dtypes import FLOATS, DTypeInfo, Seed
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import (
    UNSET,
    Const,
    DType,
    Obj,
    Tensor,
    Value,
    is_none,
    is_opaque,
    items_of,
    named_dtype,
)

# Slots that no attribute can be named.
WEIGHTS = "<weights>"
TRAINABLE = "<trainable>"
ESCAPED = "<escaped>"  # passed to unknown code since its last cast
AUTOCAST = "<autocast>"  # a framework runs its forward pass under this region
RAN_WITH_GRAD = "<ran with grad>"  # whether any of its forward passes so far recorded gradients
DESCENDANT = "<descendant>"  # whichever part a loop over `modules()` is at

_KEPT_IN_FLOAT32 = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
# Transformers 5 loads its models in the checkpoint's own dtype.
_TRANSFORMERS_MODEL = re.compile(r"transformers\.(.*\.)?(?!\w*(Config|Tokenizer|Processor|Extractor))\w+$")


def as_module(value: Value) -> Obj | None:
    obj = value.maybe_module if isinstance(value, Tensor) and value.op != "forward" else value
    return obj if isinstance(obj, Obj) else None


def is_module(value: Value) -> bool:
    obj = as_module(value)
    return obj is not None and obj.role == "module"


def inherited(m: Machine, module: Obj, slot: str) -> Value | None:
    """Returns a slot of the module or, for an unknown part, of what it is a part of."""
    for _ in range(8):
        if (found := m.load(module.slots, slot)) is not None or module.parent is None:
            return found
        module = module.parent
    return None


def weights_of(m: Machine, module: Obj) -> DTypeInfo | None:
    return named_dtype(inherited(m, module, WEIGHTS))


def members(m: Machine, module: Obj) -> Iterator[tuple[object, Value]]:
    for name, slot in list(module.slots.items()):
        value = m.resolve(slot)
        if name == CHILDREN:
            yield from ((name, m.resolve(item)) for item in items_of(value))
        elif name != AUTOCAST:
            yield name, value


def parts(m: Machine, module: Obj) -> list[Obj]:
    """Returns the module and all that are known to be in it."""
    found, pending = {module: None}, [module]
    while pending:
        parent = pending.pop()
        for _, member in members(m, parent):
            child = as_module(member)
            if child is None or child in found:
                continue
            if child.role == "module" or WEIGHTS in child.slots or TRAINABLE in child.slots:
                found[child] = None
                pending.append(child)
            elif is_opaque(child) and not child.role:
                if child.parent is parent:
                    pending.append(child)
                elif child.parent is None and child.op == "call":
                    child.parent = parent
    return list(found)


def cast(m: Machine, module: Obj, precision: DTypeInfo | None, site: SourceNode | None, buffers: bool = True) -> None:
    dtype = DType(precision)
    if module.role == "module" or module.name == DESCENDANT:
        m.emit(events.ModuleCast(precision), site)
    if module.name == DESCENDANT and module.parent:  # it may be any of the parts
        for part in parts(m, module.parent):
            if WEIGHTS in part.slots and part is not module:
                uncertain = DType(dtypes.either(weights_of(m, part), precision))
                m.store_for_root(part.slots, WEIGHTS, uncertain, part.slots[WEIGHTS])
    for part in parts(m, module):
        m.store_for_root(part.slots, WEIGHTS, dtype, part.slots.get(WEIGHTS, UNSET))
        if ESCAPED in part.slots:
            m.store(part.slots, ESCAPED, Const(False))
        for name, member in members(m, part):
            follows = member.op == "parameter" or (buffers and member.op == "buffer" and member.dtype in FLOATS)
            if isinstance(member, Tensor) and follows and name != CHILDREN:
                is_intercepted = member.op == "buffer" and part.cls is not None and part.cls.find("_apply")
                new_precision = None if is_intercepted else precision
                recast = tensors.make(m, Call(member.op, (member,), {}, member.site), new_precision)
                recast.slots, recast.zero_dim = member.slots, member.zero_dim
                m.store_for_root(part.slots, name, recast, part.slots[name])


def seed(m: Machine, module: Obj, dtype: str) -> None:
    """Casts a module as a scenario does. The parts that its class asks loaders to keep in float32 stay so."""
    cast(m, module, DTypeInfo(dtype, seed=Seed("weights")), None)
    buffers = DTypeInfo(dtype, seed=Seed("buffers"))
    everything = parts(m, module)
    lists = (part.cls.find(name) for part in everything if part.cls for name in _KEPT_IN_FLOAT32)
    kept = [each.text.rpartition(".")[2] for names in lists for each in items_of(names) if each.text]
    for part in everything:
        for name, member in members(m, part):
            is_kept = any(each in str(name) for each in kept)
            if is_kept and (child := as_module(member)):
                cast(m, child, DTypeInfo(dtypes.FLOAT32), None)
            elif member.op in ("parameter", "buffer") and member.half:
                own = buffers if member.op == "buffer" else member.precision
                member.precision = DTypeInfo(dtypes.FLOAT32) if is_kept else own


def set_trainable(m: Machine, module: Obj, trainable: Value) -> None:
    for part in parts(m, module):
        for slots in (part.slots, *(tensors.slots_of(p) for p in own_parameters(m, part))):
            # So that a freeze on one side of a branch merges with something.
            slots.setdefault(TRAINABLE, inherited(m, part, TRAINABLE) or Const(True))
            m.store(slots, TRAINABLE, trainable)


def own_parameters(m: Machine, module: Obj) -> list[Tensor]:
    return [each for _, each in members(m, module) if isinstance(each, Tensor) and each.op == "parameter"]


def parameter_of(m: Machine, module: Obj, site: SourceNode | None, op: str = "parameter") -> Tensor:
    """Returns one tensor that stands for the module's parameters."""
    precision = weights_of(m, module)
    if precision is None and module.cls:
        found = [weights_of(m, part) for part in parts(m, module) if WEIGHTS in part.slots]
        precision = found[0] if found else None
        for other in found[1:]:
            precision = dtypes.either(precision, other)
    tensor = tensors.make(m, Call(op, (), {}, site), precision)
    tensor.owner = module
    return tensor


def attribute(m: Machine, obj: Obj, name: str, site: SourceNode | None) -> Value | None:
    if name in ("weight", "bias") and (obj.role == "module" or weights_of(m, obj)) and not obj.cls:
        tensor = parameter_of(m, obj, site)
        tensor.selected = name == "bias"
        return tensor
    if obj.role != "module":
        return None
    if name == "dtype":
        return DType(weights_of(m, obj))
    return obj if name in ("module", "_orig_mod") else None  # of a wrapper, which is taken for what it wraps


def load_pretrained(m: Machine, call: Call, classes: Sequence[str]) -> Obj:
    """Stubs `from_pretrained` and the like, on a class that is or extends the imported ones with these names."""
    module = m.unknown()
    module.op, module.site = "call", call.site
    dtype = call.kwargs.get("dtype") or call.kwargs.get("torch_dtype")
    text = dtype.text if dtype else None
    precision = DTypeInfo(dtypes.NAMED[text]) if text in dtypes.NAMED else named_dtype(dtype)
    if not is_none(dtype) and not any("quantiz" in name or name.startswith("load_in") for name in call.kwargs):
        module.role = "module"
        module.slots[WEIGHTS] = DType(precision and precision.at(call.site, "loaded in"))
    may_differ = not is_none(dtype) or any(map(_TRANSFORMERS_MODEL.match, classes))
    if may_differ and (precision is None or precision.dtype != dtypes.FLOAT32):
        m.emit(events.ReducedLoad(module), call.site)
    if (device := call.kwargs.get("device_map")) and (device.text or "").startswith(("cuda", "auto")):
        m.emit(events.GpuUse(), call.site)
    return module
