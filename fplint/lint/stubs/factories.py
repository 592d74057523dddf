"""Stubs the functions that make tensors and arrays."""

from functools import partial

from fplint.lint.stubs import casts
from fplint.lint.stubs.arithmetic import as_number
from fplint.lint.stubs.registry import function, method
from fplint.lint.stubs.tensors import DEFAULT_DTYPE, apply, default_float, make
from fplint.lint.symbolic import dtypes, events
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.dtypes import BOOLEAN, FLOATS, INTEGER, DTypeInfo
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Const, DType, Number, Seq, Tensor, Value, is_none, named_dtype

RANDOM = frozenset({"rand", "randn", "normal", "uniform"})
_SIZED = "zeros ones empty full eye rand randn normal uniform arange linspace logspace randint randperm"
_LIKE = "zeros_like ones_like empty_like full_like rand_like randn_like randint_like"
_NEW = "new_zeros new_ones new_empty new_full new_tensor"


def _create(m: Machine, call: Call, implied: DTypeInfo | None, library: str) -> Tensor:
    given = call.kwargs.get("dtype")
    precision = None if call.is_open else implied
    if not is_none(given):
        precision = casts.dtype_argument(given)
    if precision and (precision.site is None or not is_none(given)):
        precision = precision.at(call.site, "made in")
    casts.record_device(m, call.kwargs.get("device"), call)
    return make(m, call, precision, library)


def _dtype_of_data(m: Machine, data: Value | None, library: str, depth: int = 4) -> DTypeInfo | None:
    """Returns the dtype that is inferred from nested lists of numbers."""
    if isinstance(data, Seq) and data.items and depth:
        found = [_dtype_of_data(m, m.resolve(item), library, depth - 1) for item in data.items[:16]]
        floats = [each for each in found if each and each.dtype in FLOATS]
        if floats:
            return floats[0]
        return None if None in found else found[0]
    if isinstance(data, Const) and data.is_scalar:
        return {bool: BOOLEAN, int: INTEGER}.get(type(data.value)) or default_float(m, library)
    if isinstance(data, Number):
        if data.integral:
            return INTEGER
        return None if data.op == "number" else default_float(m, library)
    if data is not None and not data.library and data.dtype == dtypes.FLOAT:  # arithmetic on Python numbers
        return default_float(m, library)
    return data.precision if data is not None else None


def _sized(m: Machine, call: Call, library: str) -> Tensor:
    takes_sizes = call.op in ("arange", "linspace", "logspace", "eye", "randperm") or len(call.args) > 1
    if takes_sizes and library == "torch" and call.op not in ("normal", "full"):
        for size in call.args[:3]:
            as_number(size)
    implied: DTypeInfo | None = default_float(m, library)
    if call.op == "full":
        implied = _dtype_of_data(m, call.argument(1, "fill_value"), library)
    elif call.op in ("randint", "randperm") or (
        call.op == "arange" and not any(isinstance(arg.number, float) for arg in (*call.args, *call.kwargs.values()))
    ):
        implied = INTEGER
    elif call.op == "normal" and call.args and not call.args[0].is_scalar:
        implied = call.args[0].precision
    if library == "numpy" and len(call.args) > 1 and isinstance(call.args[-1], DType):
        implied = named_dtype(call.args[-1])
    tensor = _create(m, call, implied, library)
    tensor.zero_dim = bool(call.args) and isinstance(size := call.args[0], Seq) and size.exact and not size.items
    return tensor


def _from_data(m: Machine, call: Call, library: str) -> Value | None:
    data = call.argument(0, "data", "object")
    if data is None:
        return None
    given = call.argument(1 if library == "numpy" or call.op == "as_tensor" else None, "dtype")
    if data.library:
        precision = data.precision if is_none(given) else casts.dtype_argument(given)
        tensor = casts.convert(m, data, precision, call, copy_only=is_none(given))
        tensor.library = library
        return tensor
    kwargs = call.kwargs if given is None else {**call.kwargs, "dtype": given}
    tensor = _create(
        m, Call("tensor", (data,), kwargs, call.site, call.is_open), _dtype_of_data(m, data, library), library
    )
    tensor.zero_dim = data.is_scalar
    return tensor


for _library in ("torch", "numpy"):
    function(_library, _SIZED)(partial(_sized, library=_library))
    function(_library, "tensor as_tensor from_numpy scalar_tensor array asarray")(partial(_from_data, library=_library))


@function("torch", _LIKE)
def _like(m: Machine, call: Call) -> Value | None:
    if not call.args:
        return None
    plain = Call(call.op.removesuffix("_like"), (Seq([], exact=False), *call.args[1:]), call.kwargs, call.site)
    return _create(m, plain, call.args[0].precision, "torch")


@method("tensor ?", _NEW)
def _new(m: Machine, like: Value, call: Call) -> Value:
    return _create(m, Call(call.op.removeprefix("new_"), call.args, call.kwargs, call.site), like.precision, "torch")


@method("tensor", "normal_ uniform_")
def _refill(m: Machine, tensor: Tensor, call: Call) -> Value:
    return make(m, Call(call.op.removesuffix("_"), (), {}, call.site), tensor.precision)


@function("torch", " ".join(("Tensor", *dtypes.TENSOR_TYPES)))
def _legacy(m: Machine, call: Call) -> Value:
    precision = DTypeInfo(dtypes.TENSOR_TYPES[call.op]) if call.op != "Tensor" else default_float(m)
    data = call.argument(0)
    if data is not None and data.library:
        return casts.convert(m, data, precision, call)
    op = "tensor" if len(call.args) == 1 and data and not data.is_scalar else "empty"
    return make(m, Call(op, call.args, {"dtype": DType(precision)}, call.site), precision.at(call.site, "made in"))


@function("torch", "meshgrid")
def _meshgrid(m: Machine, call: Call) -> Value:
    axes = call.args[0].items if call.args and isinstance(call.args[0], Seq) else call.args
    return Seq(
        [apply(m, Call("expand", (m.resolve(axis),), {}, call.site), "torch") for axis in axes], not call.is_open
    )


@function("torch", "set_default_dtype set_default_tensor_type")
def _set_default(m: Machine, call: Call) -> Value:
    given = casts.dtype_argument(call.argument(0))
    dtype = DType(given and given.at(call.site, "default dtype set to"))
    m.emit(events.DefaultDtypeSet(given), call.site)
    m.store_for_root(m.process, DEFAULT_DTYPE, dtype, DType(default_float(m)))
    return m.unknown()


@function("torch", "get_default_dtype")
def _get_default(m: Machine, call: Call) -> Value:
    return DType(default_float(m))


@function("torch numpy", "finfo")
def _finfo(m: Machine, call: Call) -> Value:
    info, precision = m.unknown(kind="finfo"), named_dtype(call.argument(0)) if call.args else default_float(m)
    for name in ("max", "min", "eps", "tiny", "smallest_normal"):
        info.slots[name] = Number("finfo")
    if precision and not precision.assumed and precision.dtype in FLOATS - {dtypes.HALF, dtypes.FLOAT}:
        fmt = precision.format
        limits = {"max": fmt.max, "min": -fmt.max, "eps": fmt.epsilon, "tiny": fmt.min_normal}
        info.slots.update({name: Const(limit, call.site) for name, limit in limits.items()})
    return info
