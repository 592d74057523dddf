"""Applies the table of operations to tensors."""

from collections.abc import Sequence

from fplint.lint.source import SourceNode
from fplint.lint.stubs import table
from fplint.lint.stubs.table import DTypeRule
from fplint.lint.symbolic import dtypes, events
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.dtypes import BOOL, BOOLEAN, FLOAT32, FLOAT64, FLOATS, INT, INTEGER, DTypeInfo, Seed
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import (
    Const,
    DType,
    Number,
    Obj,
    Seq,
    Slots,
    Tensor,
    Value,
    is_none,
    named_dtype,
    storage,
)

DEFAULT_DTYPE = "<default dtype>"  # a slot of `Machine.process`
_ELEMENTWISE = (DTypeRule.KEEP, DTypeRule.FLOATING, DTypeRule.SUM, DTypeRule.PROMOTE, DTypeRule.DIVIDE)
_TAKE_CONSTANTS = frozenset({"masked_fill", "setitem", "fill", "clamp"})
_ADDITIONS = frozenset({"add", "sub", "lerp", "addcmul", "addcdiv"})


def default_float(m: Machine, library: str = "torch") -> DTypeInfo:
    if library == "numpy":
        return dtypes.DOUBLE
    chosen = m.load(m.process, DEFAULT_DTYPE)
    return dtypes.DEFAULT_FLOAT if chosen is None else named_dtype(chosen) or dtypes.SOME_FLOAT


def make(m: Machine, call: Call, precision: DTypeInfo | None, library: str = "torch") -> Tensor:
    tensor = m.record(Tensor(), call.op, call.args, call.site, call.kwargs)
    tensor.precision, tensor.library = precision, library
    return tensor


def knows(name: str) -> bool:
    name = name.removesuffix("_")
    return name in table.RESULTS or name in table.ALIASES or name in ("clamp_min", "clamp_max")


def apply(m: Machine, call: Call, library: str = "") -> Value:
    """Returns the result of an operation, in whichever of its spellings."""
    in_place = call.op.endswith("_") or call.op == "setitem"
    op, args, kwargs = call.op.removesuffix("_"), call.args, call.kwargs
    if not args and "input" in kwargs:
        args = (kwargs["input"],)
    if op in ("clamp_min", "clamp_max"):
        op, args, kwargs = "clamp", args[:1], {op[-3:]: bound for bound in (*args[1:], *kwargs.values())}
    op = table.ALIASES.get(op, op)
    if op in ("max", "min") and len(args) == 2 and args[1].library:
        op += "imum"
    if op == "where" and len(args) == 1 and not kwargs:
        op = "nonzero"
    if not args:
        return m.unknown()
    if op in _TAKE_CONSTANTS and args[0].half:
        args, kwargs = tuple(map(m.operand, args)), {name: m.operand(each) for name, each in kwargs.items()}
    tensor = m.record(Tensor(), op, args, call.site, kwargs)
    library = "numpy" if op == "numpy" else library
    result, first = table.RESULTS.get(op), args[0]
    operands = _operands(m, tensor, result)
    for operand in operands:
        library = library or operand.library
        tensor.mixed = tensor.mixed or operand.mixed
    tensor.library = library or ("torch" if in_place or "dim" in kwargs else "")
    if in_place:
        tensor.precision, tensor.in_place, tensor.base = first.precision, True, storage(first)
        if tensor.half and op in _ADDITIONS:
            record_store(m, first, tensor, call.site, outlives_call=True)
        return tensor
    if "dtype" in kwargs and not is_none(kwargs["dtype"]):
        tensor.precision = (given := named_dtype(kwargs["dtype"])) and given.at(call.site, "computed in")
    else:
        tensor.precision = _precision(m, tensor, result, operands)
        if m.context.autocast.enabled is not False and tensor.library != "numpy":
            _autocast(m, tensor)
    if op in table.VIEWS:
        tensor.base = storage(first)
    if op in table.REDUCTIONS or op in table.LOSSES:
        tensor.zero_dim = reduces_all(tensor)
    elif result in _ELEMENTWISE and (op == "detach" or op not in table.VIEWS):
        tensor.zero_dim = all(each.is_scalar or (isinstance(each, Tensor) and each.zero_dim) for each in operands)
    return _shaped(m, tensor, result)


def reduces_all(value: Value) -> bool:
    if value.op in table.LOSSES:
        return "reduction" not in value.kwargs
    return is_none(value.argument(2 if "norm" in value.op else 1, "dim", "axis"))


def _operands(m: Machine, tensor: Tensor, result: DTypeRule | None) -> Sequence[Value]:
    args = tensor.args
    if result is DTypeRule.JOIN:
        return [m.resolve(item) for item in args[0].items[:16]] if isinstance(args[0], Seq) else args[:1]
    if tensor.op == "where":
        return args[1:]
    if tensor.op == "lerp" or tensor.op in table.LOSSES or result is DTypeRule.DIVIDE:
        return args[:2]
    if result is DTypeRule.MATCH:
        return [arg for arg in args if not isinstance(arg, Const | Number | Seq)]
    return args if result in (DTypeRule.PROMOTE, DTypeRule.BOOL) else args[:1]


def _precision(m: Machine, tensor: Tensor, result: DTypeRule | None, operands: Sequence[Value]) -> DTypeInfo | None:
    if result is DTypeRule.BOOL:
        return BOOLEAN
    if result is DTypeRule.INDEX:
        return INTEGER
    if result is None or not operands:
        return None
    if result is DTypeRule.MATCH:
        floats = [each.precision for each in operands if each.precision and each.dtype in FLOATS]
        whole = operands[-1].precision if all(each.dtype in (INT, BOOL) for each in operands) else None
        if any(each.seed for each in floats):  # a scenario is wrong where the code says float32
            floats = [each for each in floats if dtypes.is_wide(each) and not each.assumed] or floats
        return min(floats, key=lambda each: (each.assumed, each.dtype == dtypes.FLOAT), default=whole)
    precision = _promote(m, operands, tensor.library)
    if result is DTypeRule.SUM and precision and precision.dtype == BOOL:
        return INTEGER
    if result in (DTypeRule.FLOATING, DTypeRule.DIVIDE) and "rounding_mode" not in tensor.kwargs:
        if precision is None:
            return dtypes.SOME_FLOAT
        return precision if precision.dtype in FLOATS else default_float(m, tensor.library)
    return precision


def _promote(m: Machine, operands: Sequence[Value], library: str) -> DTypeInfo | None:
    """Returns the promoted dtype. As in torch, Python numbers count least, then tensors without dimensions."""
    if len(operands) == 1:
        return operands[0].precision
    tensors = [each for each in operands if not each.is_scalar]
    sized = [each for each in tensors if not (isinstance(each, Tensor) and each.zero_dim)]
    deciding = sized if sized and all(each.dtype in FLOATS for each in sized) else tensors
    precision = deciding[0].precision if deciding else INTEGER
    for other in deciding[1:]:
        precision = dtypes.promote(precision, other.precision)
    scalars = [each for each in operands if each.is_scalar]
    if not scalars or (precision and precision.dtype in FLOATS):
        return precision
    if any(isinstance(each.number, float) for each in scalars):
        return default_float(m, library) if precision else dtypes.SOME_FLOAT
    whole = all(each.number is not None or (isinstance(each, Number) and each.integral) for each in scalars)
    return INTEGER if precision and whole else None


def _autocast(m: Machine, tensor: Tensor) -> None:
    op, state = tensor.op, m.context.autocast
    narrows = op in table.AUTOCAST_NARROWS
    widens = op in table.AUTOCAST_WIDENS or (op == "div" and tensor.args[0].is_scalar)  # a reciprocal
    if tensor.dtype in (FLOAT64, INT, BOOL) or not (narrows or widens or op in table.AUTOCAST_VARIES):
        return
    if state.enabled and narrows:
        tensor.precision, tensor.mixed = state.precision or dtypes.SOME_FLOAT, state.precision
    elif state.enabled and widens:
        tensor.precision = tensor.precision and DTypeInfo(FLOAT32, assumed=not tensor.half)
    else:
        tensor.precision = tensor.precision and dtypes.SOME_FLOAT


def _shaped(m: Machine, tensor: Tensor, result: DTypeRule | None) -> Value:
    if result is DTypeRule.SPLIT:
        tensor.op = "split"
        return Seq([tensor], exact=False, repeats=True)
    if result is not DTypeRule.PAIR or tensor.library == "numpy" or "axis" in tensor.kwargs:
        return tensor
    if tensor.op in ("max", "min", "median") and reduces_all(tensor):
        return tensor
    if tensor.op in ("max", "min") and len(tensor.args) > 1 and not tensor.args[1].is_scalar:
        tensor.precision = None  # with another tensor, or along a dimension
        return tensor
    return Seq([tensor, make(m, Call("argmax", tensor.args, {}, tensor.site), INTEGER)], op="pair")


def record_store(m: Machine, old: Value, new: Value, site: SourceNode | None, *, outlives_call: bool) -> None:
    m.emit(events.HalfStore(old, new, outlives_call, old.half or new.half), site)


def slots_of(tensor: Tensor) -> Slots:
    tensor.slots = Slots(tensor.order) if tensor.slots is None else tensor.slots
    return tensor.slots


def guess(m: Machine) -> DTypeInfo | None:
    """Returns the dtype of a model that is not in sight, if the scenario has cast that one too."""
    return DTypeInfo(m.scenario.dtype, seed=Seed("guess")) if m.scenario and not m.scenario.under_autocast else None


def attribute(m: Machine, value: Tensor | Obj, name: str, site: SourceNode | None) -> Value | None:
    """Returns the attributes of a tensor, or of an unknown object that has one of their names."""
    if name == "shape":
        return Seq([], exact=False, op="shape")
    if name == "dtype":
        dtype = DType(value.precision)
        dtype.args = (value,)
        return dtype
    if name in ("ndim", "requires_grad"):
        return Number(name, (value,), integral=True)
    if name in ("T", "mT"):
        return apply(m, Call("t", (value,), {}, site))
    guessed = None if value.precision or not m.context.root.is_probe else guess(m)
    if name == "grad":
        return make(m, Call("grad", (value,), {}, site), value.precision or guessed)
    if name == "device":
        return m.unknown(kind="device")
    if name == "logits" and guessed:  # of a model from Transformers
        return make(m, Call("forward", (value,), {}, site), guessed)
    if isinstance(value, Obj):
        return None
    if name in ("data", "values"):
        return value
    if name in ("logits", "last_hidden_state", "sample") and value.op == "forward":
        return apply(m, Call("index", (value,), {}, site))
    return None
