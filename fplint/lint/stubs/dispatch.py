"""Finds the stub for a call."""

from fplint.lint.stubs import frameworks, layers, modules, optimizers, python, scopes, table, tensors
from fplint.lint.stubs.containers import contents
from fplint.lint.stubs.registry import FUNCTIONS, METHODS
from fplint.lint.symbolic import events
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Const, DType, Map, Obj, Role, Seq, Tensor, Value, is_opaque

_TENSOR_NAMESPACES = {
    **dict.fromkeys(("torch", "torch.nn.functional", "torch.special", "torch.linalg", "torch.Tensor"), "torch"),
    **dict.fromkeys(("numpy", "numpy.linalg"), "numpy"),
    "einops": "",
}
# Methods of strings, sets, loggers and so on too, which say nothing about an unknown receiver.
_AMBIGUOUS = frozenset({"split", "index", "copy", "add", "sub", "sort", "select", "pad", "normalize", "embedding"})
# NumPy's arrays have no such methods.
_TORCH_ONLY = table.GROUPS[table.DTypeRule.FLOATING] - {"mean", "var", "std"}
_TORCH_ONLY |= {"pow", "square", "abs", "unsqueeze", "masked_fill", "clamp", "detach", "clone", "cpu", "gather", "eq"}
_GAUSSIAN_PROCESSES = ("gpytorch", "botorch")
_ROLES_OF_BASES: dict[str, Role] = {
    "Module": "module",
    "Optimizer": "optimizer",
    "GradScaler": "scaler",
    "TestCase": "testcase",
}


def role_of_base(name: str) -> Role:
    """Returns the role of an instance of the library class with this dotted name."""
    last = name.rpartition(".")[2]
    if name.startswith("torch.nn.") and last not in ("Parameter", "Buffer"):
        return "module"
    if name.startswith("torch.optim.") and "lr_scheduler" not in name:
        return "optimizer"
    if name.startswith(("torch.", "unittest.")):
        return _ROLES_OF_BASES.get(last, "")
    if name.startswith(("transformers.", "trl.")) and last in frameworks.TRAINERS:
        return "trainer"
    return "module" if last in ("LightningModule", "PreTrainedModel", "ModelMixin") else ""


def call_function(m: Machine, name: str, call: Call) -> Value | None:
    namespace, package = name.rpartition(".")[0], name.partition(".")[0]
    if (package, call.op) == ("torch", "autocast"):
        return scopes.autocast(m, call, name)
    if (package == "torch" and call.op in table.FACTORISATIONS) or package in _GAUSSIAN_PROCESSES:
        m.emit(events.Factorisation(), call.site)
    if stub := FUNCTIONS.get((namespace, call.op)) or FUNCTIONS.get((package, call.op)):
        return stub(m, call)
    if namespace in _TENSOR_NAMESPACES and (tensors.knows(call.op) or namespace == "torch.nn.functional"):
        if package == "numpy" and len(call.args) == 1 and call.args[0].is_scalar:
            return python.call_math(m, call)
        return tensors.apply(m, call, _TENSOR_NAMESPACES[namespace])
    if namespace.endswith((".linalg", ".fft")) and package in ("torch", "numpy") and call.op != "matrix_rank":
        is_transform = call.op in ("fft", "fft2", "fftn", "rfft", "rfft2", "rfftn")
        return tensors.make(m, Call("fft" if is_transform else "linalg", call.args, {}, call.site), None, package)
    if (namespace, call.op) == ("torch", "polar"):
        return tensors.make(m, call, None)
    if optimizers.rounds_to_nearest(m, package, call):
        return optimizers.build(m, call, package)
    if name.startswith("torch.nn.") and call.op[:1].isupper():
        return layers.build(m, call)
    if call.op in ("from_pretrained", "from_config"):
        return modules.load_pretrained(m, call, [namespace])
    if name.startswith(("torchvision.models.", "timm.create_model", "timm.models.create_model")):
        module = m.record(m.unknown("module"), "zoo", (Const(name), *call.args), call.site)
        module.slots[modules.WEIGHTS] = DType(tensors.default_float(m))
        return module
    return None


def call_object(m: Machine, obj: Obj, call: Call) -> Value | None:
    if obj.role == "module" or (is_opaque(obj) and modules.WEIGHTS in obj.slots):
        obj.role = "module"
        return layers.run(m, obj, call)
    return layers.run_unknown(m, obj, call) if m.scenario and is_opaque(obj) else None


def call_inherited(m: Machine, instance: Obj, call: Call) -> Value | None:
    """Calls a method that an instance of this file's class inherits from a library's class."""
    if call.op != "__init__":
        return call_method(m, instance, call)
    if instance.cls is None:
        return None
    for base in instance.cls.external_bases:
        inner = Call(base.rpartition(".")[2], call.args, call.kwargs, call.site, call.is_open)
        if role_of_base(base) == "optimizer":
            optimizers.build(m, inner, "torch", into=instance)
        elif role_of_base(base) == "trainer":
            frameworks.initialise_trainer(m, instance, inner)
        elif base.startswith("torch.nn.") and inner.op != "Module":
            layers.build(m, inner, into=instance)
    return None


def call_method(m: Machine, receiver: Value, call: Call) -> Value | None:
    if isinstance(receiver, Tensor):
        return _call_on_tensor(m, receiver, call)
    if call.op in ("append", "extend", "insert", "items", "values", "update"):
        receiver = contents(m, receiver)
    role = _receiver_key(receiver)
    if stub := METHODS.get((role, call.op)):
        return stub(m, receiver, call)
    if role == "?" and (call.op == "where" or (call.op == "view" and isinstance(call.argument(0, "dtype"), DType))):
        return _call_on_tensor(m, tensors.make(m, Call("clone", (receiver,), {}, None), None, ""), call)
    if role == "?" and call.op not in _AMBIGUOUS and tensors.knows(call.op) and not (call.op == "log" and call.args):
        return _apply_method(m, receiver, call)
    return None


def _receiver_key(receiver: Value) -> str:
    """Returns the name under which `@method` registers the stubs for this receiver."""
    if isinstance(receiver, Obj):
        return receiver.role or ("?" if is_opaque(receiver) else "")
    if receiver.text is not None:
        return "str"
    return {Seq: "list", Map: "dict"}.get(type(receiver), "")


def _call_on_tensor(m: Machine, tensor: Tensor, call: Call) -> Value | None:
    if call.op in table.FACTORISATIONS:
        m.emit(events.Factorisation(), call.site)
    if stub := METHODS.get(("tensor", call.op)):
        return stub(m, tensor, call)
    if call.op == "view" and isinstance(dtype := call.argument(0, "dtype"), DType):
        return tensors.make(m, Call("bits", (tensor,), {}, call.site), dtype.named)
    if call.op == "where" and len(call.args) == 2:
        return tensors.apply(m, Call("where", (call.args[0], tensor, call.args[1]), {}, call.site))
    if tensors.knows(call.op):
        return _apply_method(m, tensor, call)
    if tensor.maybe_module and tensor.op != "forward":
        return m.call_method(tensor.maybe_module, call)
    return None


def _apply_method(m: Machine, receiver: Value, call: Call) -> Value:
    library = "torch" if call.op in _TORCH_ONLY else ""
    return tensors.apply(m, Call(call.op, (receiver, *call.args), call.kwargs, call.site), library)
