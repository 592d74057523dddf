"""Stubs casts and moves between devices, on tensors, modules and objects that may be either."""

from fplint.lint.stubs import modules
from fplint.lint.stubs.registry import function, method
from fplint.lint.stubs.tensors import make
from fplint.lint.symbolic import dtypes, events
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.dtypes import FLOATS, DTypeInfo
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Const, DType, Number, Obj, Ref, Tensor, Value, is_none, storage

_SHORTHANDS = {name: dtypes.NAMED[name] for name in ("half", "bfloat16", "float", "double", "long", "int", "bool")}
_SHORTHANDS["byte"] = dtypes.INT
_BUILTIN_TYPES = {"builtins.float": dtypes.FLOAT64, "builtins.int": dtypes.INT, "builtins.bool": dtypes.BOOL}


def dtype_argument(value: Value | None) -> DTypeInfo | None:
    """Returns a dtype, however it is spelled: `torch.half`, `"float16"` or `torch.HalfTensor`."""
    if isinstance(value, DType):
        return value.named
    name = value.name if isinstance(value, Ref) else (value and value.text) or ""
    last = name.rpartition(".")[2]
    found = _BUILTIN_TYPES.get(name) or dtypes.TENSOR_TYPES.get(last) or (last != "float" and dtypes.NAMED.get(last))
    return DTypeInfo(found) if found else None


def record_device(m: Machine, device: Value | None, call: Call) -> None:
    if device is not None and ((device.text or "").startswith("cuda") or isinstance(device.number, int)):
        m.emit(events.GpuUse(), call.site)


def convert(m: Machine, value: Value, precision: DTypeInfo | None, call: Call, copy_only: bool = False) -> Tensor:
    if not copy_only and precision:
        precision = precision.at(call.site, "cast to")
    tensor = make(m, Call("clone" if copy_only else "cast", (value,), {}, call.site), precision, value.library)
    tensor.library = tensor.library or ("numpy" if call.op == "astype" else "torch")
    tensor.mixed = value.mixed
    if isinstance(value, Tensor):
        tensor.zero_dim, tensor.maybe_module = value.zero_dim, value.maybe_module
        if copy_only and call.op in ("to", "cuda"):
            tensor.base = storage(value)
    elif isinstance(value, Obj):
        tensor.maybe_module = value
    return tensor


def _cast(m: Machine, receiver: Value, precision: DTypeInfo | None, call: Call) -> Value:
    obj = receiver.maybe_module if isinstance(receiver, Tensor) and receiver.op != "forward" else receiver
    if isinstance(obj, Obj) and (precision is None or precision.dtype in FLOATS):
        modules.cast(m, obj, precision and precision.at(call.site, "cast to"), call.site)
    if isinstance(obj, Obj) and (obj.role == "module" or obj.cls):
        return obj
    return convert(m, receiver, precision, call)


def _moved(m: Machine, receiver: Value, call: Call) -> Value:
    if isinstance(receiver, Tensor) and receiver.op not in ("parameter", "buffer"):
        return convert(m, receiver, receiver.precision, call, copy_only=True)
    return receiver


@method("tensor module ?", " ".join(_SHORTHANDS))
def _shorthand(m: Machine, receiver: Value, call: Call) -> Value | None:
    return None if call.args else _cast(m, receiver, DTypeInfo(_SHORTHANDS[call.op], guard=m.context.guard), call)


@method("tensor module ?", "to")
def _to(m: Machine, receiver: Value, call: Call) -> Value:
    record_device(m, call.argument(0, "device"), call)
    dtype = call.kwargs.get("dtype") or next((arg for arg in call.args if isinstance(arg, DType)), None)
    if dtype is None and len(call.args) > 1 and not isinstance(call.args[1], Const):
        dtype = call.args[1]
    if not is_none(dtype) or call.is_open:
        return _cast(m, receiver, dtype_argument(dtype), call)
    first = call.argument(0)
    if first is not None and first.library:
        return _cast(m, receiver, first.precision, call)
    moved = _moved(m, receiver, call)
    # One unknown argument is nearly always a device. In case it is not, claim no more than a half dtype does.
    is_device = (
        first is None or isinstance(first, Const | Number) or (isinstance(first, Obj) and first.kind == "device")
    )
    if not is_device and moved is not receiver and moved.dtype == dtypes.FLOAT32:
        moved.precision = dtypes.SOME_FLOAT
    return moved


@method("tensor module ?", "cuda")
def _cuda(m: Machine, receiver: Value, call: Call) -> Value:
    m.emit(events.GpuUse(), call.site)
    return _moved(m, receiver, call)


@method("tensor ?", "type_as")
def _type_as(m: Machine, receiver: Value, call: Call) -> Value | None:
    other = call.argument(0, "other", "tensor")
    return other and convert(m, receiver, other.precision, call)


@method("tensor module ?", "type astype")
def _type(m: Machine, receiver: Value, call: Call) -> Value | None:
    dtype = call.argument(0, "dtype", "dst_type")
    return dtype and _cast(m, receiver, dtype_argument(dtype), call)


@function("torch", "promote_types")
def _promote_types(m: Machine, call: Call) -> Value:
    return DType(dtypes.promote(dtype_argument(call.argument(0, "type1")), dtype_argument(call.argument(1, "type2"))))


@function("torch", "device")
def _device(m: Machine, call: Call) -> Value:
    name = call.argument(0, "type", "device")
    if name is not None and name.text is not None:
        return Const(name.text, call.site, default=True)
    return m.unknown(kind="device")


@function("torch.cuda torch.accelerator", "is_available")
def _is_available(m: Machine, call: Call) -> Value | None:
    """Assumes a GPU: people who write for one, with a CPU to fall back on, run on the GPU."""
    return m.process.setdefault("<has gpu>", Const(True, default=True))


@function("torch", "current_accelerator")
def _accelerator(m: Machine, call: Call) -> Value:
    return Const("cuda", call.site, default=True)


@function("torch", "set_device set_default_device")
def _set_device(m: Machine, call: Call) -> Value:
    record_device(m, Const("cuda") if call.op == "set_device" else call.argument(0, "device"), call)
    return m.unknown()
