"""Stubs parameters and buffers, and the methods of modules that list or change them."""

from fplint.lint.source import SourceNode
from fplint.lint.stubs import layers, modules, tensors
from fplint.lint.stubs.containers import CHILDREN, child_of
from fplint.lint.stubs.modules import DESCENDANT, TRAINABLE, WEIGHTS
from fplint.lint.stubs.registry import function, method
from fplint.lint.symbolic import dtypes, events
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import OTHERS, Const, DType, Map, Obj, Seq, Tensor, Value, is_none, storage


def _wrap(m: Machine, op: str, data: Value, site: SourceNode | None) -> Tensor:
    tensor = tensors.make(m, Call(op, (data,), {}, site), data.precision)
    tensor.zero_dim = isinstance(data, Tensor) and data.zero_dim
    return tensor


@function("torch", "Parameter Buffer")
def _parameter(m: Machine, call: Call) -> Value:
    tensor = _wrap(m, call.op.lower(), call.argument(0, "data") or m.unknown(), call.site)
    tensors.slots_of(tensor)[TRAINABLE] = call.argument(1, "requires_grad") or Const(True)
    return tensor


@method("module ?", "register_buffer register_parameter add_module register_module")
def _register(m: Machine, module: Obj, call: Call) -> Value:
    name, value = call.argument(0, "name"), call.argument(1, "tensor", "param", "module")
    if name is not None and value is not None:
        if call.op == "register_buffer" and not is_none(value):
            value = _wrap(m, "buffer", value, call.site)
        if isinstance(children := module.slots.get(CHILDREN), Seq) and call.op.endswith("module"):
            children.items.append(layers.optional(m, value, children))
        else:
            m.set_attribute(module, name.text or OTHERS, value, call.site)
    return m.unknown()


@method("module ?", "parameters named_parameters buffers named_buffers")
def _parameters(m: Machine, module: Obj, call: Call) -> Value:
    module.role = "module"
    tensor = modules.parameter_of(m, module, call.site, "buffer" if call.op.endswith("buffers") else "parameter")
    return Seq([Seq([m.unknown(), tensor]) if call.op.startswith("named") else tensor], exact=False)


@method("module ?", "state_dict")
def _state_dict(m: Machine, module: Obj, call: Call) -> Value:
    state = Map(module.order)
    state.slots[OTHERS] = modules.parameter_of(m, module, call.site)
    return state


def _any_part(m: Machine, module: Obj) -> Value:
    return module.slots.get(DESCENDANT) or child_of(m, module, DESCENDANT)


@method("module ?", "modules named_modules children named_children get_submodule")
def _descendants(m: Machine, module: Obj, call: Call) -> Value:
    module.role = "module"
    part = _any_part(m, module)
    if call.op == "get_submodule":
        return part
    return Seq([Seq([m.unknown(), part]) if call.op.startswith("named") else part], exact=False)


@method("module ?", "eval train")
def _mode(m: Machine, module: Obj, call: Call) -> Value | None:
    if module.role != "module" and WEIGHTS not in module.slots:
        return None if call.args or call.kwargs else module
    module.role = "module"
    return module


@method("module", "apply")
def _apply(m: Machine, module: Obj, call: Call) -> Value:
    if call.args:
        m.call(call.args[0], Call("", (_any_part(m, module),), {}, call.site))
    return module


@method("module ?", "add_adapter")
def _add_adapter(m: Machine, module: Obj, call: Call) -> Value:
    """Stubs the adapters of Diffusers and Transformers, which are trainable and take their base's dtype."""
    modules.set_trainable(m, module, m.unknown())
    return m.unknown()


@function("peft", "get_peft_model inject_adapter_in_model")
def _peft(m: Machine, call: Call) -> Value:
    """Stubs PEFT's adapters. `get_peft_model` keeps them in float32 unless it is told not to."""
    wrapped, widen = m.unknown("module"), call.kwargs.get("autocast_adapter_dtype")
    base = modules.as_module(call.argument(0 if call.op == "get_peft_model" else 1, "model") or wrapped)
    if base and (call.op != "get_peft_model" or (isinstance(widen, Const) and not widen.value)):
        wrapped.slots[WEIGHTS] = DType(modules.weights_of(m, base))
    wrapped.slots[TRAINABLE] = m.unknown()
    return wrapped


@method("tensor module ?", "requires_grad_")
def _requires_grad(m: Machine, target: Value, call: Call) -> Value:
    set_attribute(m, target, "requires_grad", call.argument(0, "requires_grad") or Const(True), call.site)
    return target


@method("tensor", "copy_")
def _copy(m: Machine, target: Tensor, call: Call) -> Value:
    source = call.argument(0, "src") or m.unknown()
    if target.half:
        tensors.record_store(m, target, source, call.site, outlives_call=True)
    copied = tensors.make(m, Call("copy_", (target, source), {}, call.site), target.precision)
    copied.in_place, copied.base = True, storage(target)
    return copied


@function("torch", " ".join(f"_foreach_{op}_" for op in ("add", "sub", "mul", "div", "lerp", "addcdiv", "addcmul")))
def _foreach(m: Machine, call: Call) -> Value:
    args = [m.merge_all(arg.items[:8]) if isinstance(arg, Seq) else arg for arg in call.args]
    changed = tensors.apply(m, Call(call.op.removeprefix("_foreach_"), args, call.kwargs, call.site))
    if call.op == "_foreach_mul_" and call.args and isinstance(targets := call.args[0], Seq):
        targets.items, targets.exact = [changed], False  # the first half of a moving average
    return m.unknown()


def set_attribute(m: Machine, target: Value, name: str, value: Value, site: SourceNode | None) -> None:
    """Runs `p.data = ...`, `p.grad = ...` or `p.requires_grad = ...`."""
    if name == "grad":
        m.emit(events.GradAssigned(value), site)
    elif name == "data":
        _set_data(m, target, value, site)
    elif isinstance(target, Tensor) and not target.owner and not target.maybe_module:
        m.store(tensors.slots_of(target), TRAINABLE, value)
    elif isinstance(target, Tensor) and target.owner:
        modules.set_trainable(m, target.owner, m.unknown() if target.selected else value)
    elif module := modules.as_module(target):
        modules.set_trainable(m, module, value)


def _set_data(m: Machine, target: Value, value: Value, site: SourceNode | None) -> None:
    if not isinstance(target, Tensor):
        if isinstance(target, Obj) and target.parent and value.op == "cast":
            modules.cast(m, target.parent, None, site, buffers=False)
        return
    if target.half and value.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        tensors.record_store(m, target, value, site, outlives_call=True)
    if value.op == "cast" and value.dtype != target.dtype:
        if target.owner:
            modules.cast(m, target.owner, value.precision, site, buffers=False)
        else:
            m.store(tensors.slots_of(target), WEIGHTS, DType(value.precision))
