"""Builds the layers of torch.nn, and calls modules."""

import copy

from fplint.lint.stubs import modules, scopes, table, tensors
from fplint.lint.stubs.arithmetic import as_number
from fplint.lint.stubs.casts import record_device
from fplint.lint.stubs.containers import CHILDREN
from fplint.lint.stubs.modules import AUTOCAST, RAN_WITH_GRAD, WEIGHTS
from fplint.lint.stubs.registry import function, method
from fplint.lint.symbolic import dtypes, events
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import (
    Const,
    DType,
    Map,
    Obj,
    Seq,
    Slots,
    Tensor,
    Value,
    is_none,
    items_of,
    named_dtype,
)

_SIZES = ("1d", "2d", "3d")
RECURRENT = frozenset({"RNN", "LSTM", "GRU"})
# Each layer's function. Those in the first table have weights.
_WEIGHTED = {
    **dict.fromkeys(("Linear", "LazyLinear", "Bilinear"), "linear"),
    **{f"{lazy}Conv{size}": f"conv{size}" for size in _SIZES for lazy in ("", "Lazy")},
    **{f"ConvTranspose{size}": f"conv_transpose{size}" for size in _SIZES},
    **{f"BatchNorm{size}": "batch_norm" for size in _SIZES},
    **dict.fromkeys(("Embedding", "EmbeddingBag"), "embedding"),
    **dict.fromkeys(("RNNCell", "GRUCell", "LSTMCell", "MultiheadAttention", "PReLU", *RECURRENT), ""),
    **{f"Transformer{part}": "" for part in ("", "Encoder", "Decoder", "EncoderLayer", "DecoderLayer")},
    "LayerNorm": "layer_norm",
    "GroupNorm": "group_norm",
    "RMSNorm": "rms_norm",
}
_WEIGHTLESS = {
    **{name: name.lower() for name in ("Softmax", "Sigmoid", "Tanh", "ReLU", "ReLU6", "GELU", "SiLU", "ELU", "Mish")},
    **{name: name.lower() for name in ("Softplus", "LogSigmoid", "Flatten", "Unflatten", "Hardtanh", "Dropout")},
    **{f"{kind}Pool{size}": f"{kind.lower()}_pool{size}" for kind in ("Max", "Avg") for size in _SIZES},
    **{f"AdaptiveAvgPool{size}": f"adaptive_avg_pool{size}" for size in _SIZES[:2]},
    "Dropout2d": "dropout",
    "Softmax2d": "softmax",
    "LogSoftmax": "log_softmax",
    "LeakyReLU": "leaky_relu",
    "Upsample": "interpolate",
    "CosineSimilarity": "cosine_similarity",
    "PairwiseDistance": "pairwise_distance",
    "CrossEntropyLoss": "cross_entropy",
    "NLLLoss": "nll_loss",
    "BCELoss": "binary_cross_entropy",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "MSELoss": "mse_loss",
    "L1Loss": "l1_loss",
    "SmoothL1Loss": "smooth_l1_loss",
    "HuberLoss": "huber_loss",
    "KLDivLoss": "kl_div",
}
_CONTAINERS = frozenset({"Sequential", "ModuleList", "ModuleDict", "ParameterList", "ParameterDict"})


def has_weights(module: Obj) -> bool:
    """Returns whether it has parameters of its own that this file does not show."""
    if module.kind:
        return module.kind in _WEIGHTED
    return module.cls is None or not all(base.endswith("Module") for base in module.cls.external_bases)


def is_convolutional(layer: Value) -> bool:
    return isinstance(layer, Obj) and _WEIGHTED.get(layer.kind) in table.CONVOLUTIONS


def is_narrowed_by_autocast(layer: Obj) -> bool:
    return _WEIGHTED.get(layer.kind) in (*table.AUTOCAST_NARROWS, "embedding", "")


def build(m: Machine, call: Call, into: Obj | None = None) -> Obj:
    layer = into or m.record(m.unknown("module"), "layer", call.args, call.site, call.kwargs)
    layer.kind = call.op
    if call.op in _CONTAINERS:
        given = call.argument(0, "modules")
        whole = given if len(call.args) <= 1 and isinstance(given, Seq | Map) else None
        if whole is None:
            known = not call.is_open and (call.op == "Sequential" or given is None)
            items = [*call.args, m.unknown()] if call.is_open else call.args
            whole = Map(m.tick()) if call.op.endswith("Dict") else Seq(items, exact=known)
        layer.slots[CHILDREN] = Seq(whole.items, whole.exact) if isinstance(whole, Seq) else whole
        layer.slots[CHILDREN].context = m.context
    elif call.op in _WEIGHTED:
        if _WEIGHTED[call.op]:
            for size in call.args[:2]:
                as_number(size)
        dtype = call.kwargs.get("dtype")
        precision = tensors.default_float(m) if is_none(dtype) and not call.is_open else named_dtype(dtype)
        layer.slots[WEIGHTS] = DType(precision and (precision if dtype is None else precision.at(call.site, "made in")))
        record_device(m, call.kwargs.get("device"), call)
    return layer


def optional(m: Machine, layer: Value, container: Value) -> Value:
    """Returns a layer as it is added to a container: inside a branch, it is there only if the branch is taken."""
    if not modules.is_module(layer):
        return layer
    for test in m.frame.tests:
        if test.key not in container.context.path:
            layer = m.choose(test, layer, build(m, Call("Identity", (), {}, None)))
    return layer


def run_own(m: Machine, module: Obj, call: Call, name: str) -> Value:
    """Calls an instance of one of this file's classes."""
    inner = Call(name, call.args, call.kwargs, call.site, call.is_open)
    region = m.load(module.slots, AUTOCAST)
    if region is None:
        return m.call_method(module, inner)
    output = m.resolve(m.within(scopes.enter(m, region, call.site), lambda: m.call_method(module, inner)))
    # The frameworks widen what the model returns.
    return tensors.make(m, Call("cast", (output,), {}, None), None) if isinstance(output, Tensor) else output


@method("module", "forward __call__")
def run(m: Machine, module: Obj, call: Call) -> Value | None:
    """Calls a library's layer, or an unknown module."""
    if m.context.grad or RAN_WITH_GRAD not in module.slots:
        module.slots[RAN_WITH_GRAD] = Const(m.context.grad)
    if module.kind == "Sequential" and call.args:
        return _run_sequential(m, module, call)
    if module.kind == "Identity":
        return call.argument(0)
    op = _WEIGHTED.get(module.kind) or _WEIGHTLESS.get(module.kind)
    if op and (call.args or call.kwargs):
        args = call.args or tuple(call.kwargs.values())
        weight = (modules.parameter_of(m, module, None),) if module.kind in _WEIGHTED else ()
        settings = {key: module.kwargs[key] for key in ("eps", "reduction") if key in module.kwargs}
        return tensors.apply(m, Call(op, (*args, *weight), {"layer": module, **settings}, call.site), "torch")
    output = tensors.make(m, Call("forward", (module, *call.args, *call.kwargs.values()), {}, call.site), None)
    output.maybe_module, state = m.unknown(), m.context.autocast
    output.mixed = state.precision if state.enabled else next((arg.mixed for arg in call.args if arg.mixed), None)
    output.maybe_module.mixed = output.mixed
    if state.enabled is False and AUTOCAST not in module.slots:
        output.precision = named_dtype(m.load(module.slots, WEIGHTS))
    if module.kind in RECURRENT or module.kind == "MultiheadAttention":
        return Seq([output, m.unknown()])
    return output


def run_unknown(m: Machine, part: Obj, call: Call) -> Value | None:
    """Calls a part of a model that a scenario has cast. Whatever it is, it keeps its input's dtype."""
    given = call.args[0].precision if call.args else None
    weights = modules.weights_of(m, part)
    if not (given and given.seed) or m.context.autocast.enabled is not False or (part.parent and not weights):
        return None
    output = tensors.make(
        m, Call("forward", (part, *call.args), {}, call.site), dtypes.promote(given, weights or given)
    )
    output.maybe_module = m.unknown()
    return output


def _run_sequential(m: Machine, module: Obj, call: Call) -> Value:
    layers, value = items_of(m.load(module.slots, CHILDREN)), call.args[0]
    for layer in list(layers):
        value = m.resolve(m.call(layer, Call("", (value,), {}, call.site)))
    return value if layers else m.unknown()


@function("torch", "DataParallel DistributedDataParallel compile script weight_norm spectral_norm")
@function("torch", "convert_sync_batchnorm Variable")
def _wrapper(m: Machine, call: Call) -> Value | None:
    wrapped = call.argument(0, "module", "model")
    if call.op == "compile":
        module = modules.as_module(wrapped) if wrapped else None
        m.emit(events.Compile(modules.weights_of(m, module) if module else None), call.site)
    return wrapped


@function("torch", "checkpoint")
def _checkpoint(m: Machine, call: Call) -> Value | None:
    return m.call(call.args[0], Call("", call.args[1:], {}, call.site, call.is_open)) if call.args else None


@function("copy", "deepcopy")
def deep_copy(m: Machine, call: Call) -> Value | None:
    original = call.argument(0)
    module = modules.as_module(original) if original else None
    if module is None or (isinstance(original, Tensor) and WEIGHTS not in module.slots):
        is_tensor = isinstance(original, Tensor)
        return tensors.apply(m, Call("clone", call.args[:1], {}, call.site)) if is_tensor else original
    copies = {part: copy.copy(part) for part in modules.parts(m, module)}

    def copied(value: Value, depth: int = 1) -> Value:
        value = m.resolve(value)
        if isinstance(value, Seq) and depth:
            return Seq([copied(item, 0) for item in value.items], value.exact)
        if isinstance(value, Tensor) and value.op in ("parameter", "buffer"):
            clone = tensors.make(m, Call(value.op, (), {}, value.site), value.precision)
            tensors.slots_of(clone).update(value.slots or {})
            return clone
        part = modules.as_module(value)
        return copies.get(part, value) if part else value

    for part, clone in copies.items():
        clone.order, clone.context, clone.slots = m.tick(), m.context, Slots(m.clock)
        clone.parent = copies.get(part.parent, part.parent) if part.parent else None
        # An unknown part that nothing was known of is made anew when it is next asked for.
        for name, value in part.slots.items():
            if getattr(value, "parent", None) is not part or value in copies:
                clone.slots[name] = copied(value)
    return copies[module]
