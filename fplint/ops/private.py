"""The one file that touches torch's private APIs, so that a new torch breaks things in one place."""

import os
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from types import CodeType
from typing import Any

import torch
from torch import _weights_only_unpickler
from torch._ops import OpOverload as OpOverload
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_unflatten as tree_unflatten

dispatch_modes_off = _disable_current_modes
weights_only_unpickler: Any = _weights_only_unpickler  # `ops/unpickler.py` extends its class

# torch's walkers take longer than most ops. These handle an op's arguments, and leave any other type to them.
_OPTIONS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_LEAVES = frozenset({torch.Tensor, torch.nn.Parameter, torch.fx.Node, int, float, bool, str, type(None), *_OPTIONS})
_SEQUENCES, _DICTS = frozenset({tuple, list, immutable_list}), frozenset({dict, immutable_dict})


def tree_leaves(tree: Any) -> list[Any]:
    kind = type(tree)
    if kind in _LEAVES:
        return [tree]
    if kind not in _SEQUENCES and kind not in _DICTS:
        return _pytree.tree_leaves(tree)
    found = []
    for item in tree.values() if kind in _DICTS else tree:
        if type(item) in _LEAVES:
            found.append(item)
        else:
            found += tree_leaves(item)
    return found


def tree_map(change: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind in _LEAVES:
        return change(tree)
    if kind in _SEQUENCES:
        return kind([tree_map(change, item) for item in tree])
    if kind in _DICTS:
        return {key: tree_map(change, item) for key, item in tree.items()}
    return _pytree.tree_map(change, tree)


def tree_map_only(kind: type, change: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(lambda leaf: change(leaf) if isinstance(leaf, kind) else leaf, tree)


def parent_precision(backend: str) -> Any:
    """Return the holder of the `fp32_precision` that a backend's ops inherit. torch can freeze the public ones."""
    return torch.backends._FP32Precision(backend, "all")


def never_compile(code: CodeType, *, callees: bool) -> None:
    """Have torch.compile run this code as it is, with no graph break. Unlike `disable`, this imports no compiler."""
    frames: Any = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    frames.set_code_exec_strategy(
        code, frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    )


def is_compiled_function(function: type) -> bool:
    """Whether this autograd function is the one in which torch.compile wraps a graph."""
    return function.__module__.startswith("torch._functorch")


def compile_is_used() -> bool:
    backends = getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {})
    return any(backends.values())


def function_modes() -> list[Any]:
    """Return the active function modes, but for the default device's, which keeps itself at the bottom."""
    modes = torch.overrides._get_current_function_mode_stack()
    return [mode for mode in modes if type(mode).__name__ != "DeviceContext"]


def push_function_mode(mode: Any) -> None:
    torch._C._push_on_torch_function_stack(mode)


def remove_function_mode(mode: Any) -> None:
    """Take the mode off the stack, even from under others."""
    popped = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for other in reversed(popped):
        if other is not mode:
            push_function_mode(other)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether it stands for another inside `vmap` or `grad`, and so has no storage."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def each_norm(tensors: list[torch.Tensor], dtype: torch.dtype | None) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors, 2, dtype))


def version_of(tensor: torch.Tensor) -> int:
    """Return how often the tensor has been written into, other than through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def aten_op(name: str) -> Any:
    """Return the ATen op with a name such as "mm" or "mm.out", or None if this torch has none."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


@cache
def base_name(op: OpOverload) -> str:
    """Return the name without namespace or overload: "mm" for aten.mm.out."""
    return op._schema.name.partition("::")[2]


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@cache
def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """Return the kernel that defines the op through other ops, unless it has one of its own."""
    if not has_kernel(op, "CompositeImplicitAutograd") or has_kernel(op, "CPU"):
        return None
    # Not op.decompose, which prefers the compiler's Python rewrites to what eager mode runs.
    return partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def torchs_decomposition(op: Any) -> Callable[..., Any] | None:
    """Return the function by which torch's compiler writes the op out in simpler ones, if it has one."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def lacks_derivative(result: Any) -> bool:
    """Whether autograd would raise on its way back through the op that gave this result."""
    nodes = (leaf.grad_fn for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
    return any(type(node).__name__ == "NotImplemented" for node in nodes)


def named_arguments(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """Return every argument of a call by name, in the schema's order, with the defaults filled in."""
    return {
        argument.name: args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        for place, argument in enumerate(op._schema.arguments)
    }


def result_count(op: OpOverload) -> int:
    return len(op._schema.returns)


@cache
def written_arguments(op: OpOverload) -> tuple[tuple[int, str, bool], ...]:
    """Return the position and name of each argument that the op writes into, and whether it is an `out=`."""
    return tuple(
        (place, argument.name, argument.is_out)
        for place, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def latest_autograd_number() -> int:
    """Return the newest autograd node's number. An op gets its node before a dispatch mode sees it."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_backward_number() -> int | None:
    """Return the number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def differentiated_op() -> str:
    """Return the name of the op whose backward is running, such as "log_softmax"."""
    return _op_of(type(torch._C._current_autograd_node()).__name__)


@cache
def _op_of(node_name: str) -> str:
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", node_name.partition("Backward")[0]).lower()


def uncompiled(compiled: Any) -> Any:
    """Return the module or function that torch.compile was given, or the argument if it is not compiled."""
    if isinstance(compiled, torch.nn.Module):
        return dict(compiled.named_children()).get("_orig_mod", compiled)
    inner = getattr(compiled, "_torchdynamo_orig_callable", compiled)
    return compiled if inner is compiled else uncompiled(inner)


def default_device_hook() -> tuple[Any, str]:
    """Return the method that `with torch.device(...)` and `set_default_device` both give their device to."""
    from torch.utils._device import DeviceContext

    return DeviceContext, "__init__"


def shapes_only_mode() -> Any:
    """Return a mode in which ops work out their results' shapes and compute nothing."""
    import logging

    from torch._subclasses import fake_tensor

    logging.getLogger(fake_tensor.__name__).setLevel(logging.CRITICAL)  # It logs every error that it raises.
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def has_no_values(tensor: object) -> bool:
    """Whether the tensor came from `shapes_only_mode`."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def aten_ops_with_kernel(key: str) -> list[OpOverload]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return [aten_op(name.removeprefix("aten::")) for name in names if name.startswith("aten::")]


def schema_text(op: OpOverload) -> str:
    return str(op._schema)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass ends. If the pass fails, the callback is dropped uncalled."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Attributes that emulation replaces, as (owner, name).
RUN_BACKWARD = (torch.autograd, "_engine_run_backward")
CAST_CUSTOM_INPUTS = (torch.amp.autocast_mode, "_cast")
DISPATCH_HIGHER_ORDER = (torch._ops.HigherOrderOperator, "dispatch")
# What `cudnn.flags()` and `cudnn.allow_tf32` call to read the old-style flag.
CUDNN_TF32_READERS = ((torch._C, "_get_cudnn_allow_tf32"), (vars(type(torch.backends.cudnn))["allow_tf32"], "getter"))
read_cudnn_tf32 = torch._C._get_cudnn_allow_tf32


def set_script_autocast(enabled: bool) -> bool:
    """Switch TorchScript's pass that inserts autocast's casts, and return how it was."""
    return bool(torch._C._jit_set_autocast_mode(enabled))


def unfused_flex_attention(*args: Any) -> Any:
    from torch._higher_order_ops.flex_attention import math_attention

    return math_attention(*args)


def flex_attention_switches(accept: Callable[..., None]) -> list[tuple[Any, str, Any]]:
    """Return the attributes that make `flex_attention` skip the compiler, and take gradients on a CPU."""
    module = sys.modules.get("torch.nn.attention.flex_attention")
    return (
        [(module, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True), (module, "_validate_device", accept)]
        if module
        else []
    )


def scaled_mm(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch._scaled_mm(*args, **kwargs)


def onednn_linear(source: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(source, weight, None, "none", [], "")
    return result


def backend_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run the op's CPU kernel directly, so that a mode which handles the op also sees the ops inside it."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def runs_compiled_graph(boundary: str) -> bool:
    """Whether a graph from torch.compile is running between here and the nearest call from the module of this name."""
    callee = sys._getframe(1)
    while (frame := callee.f_back) and frame.f_globals.get("__name__") != boundary:
        # Dynamo wraps each graph as torch.compiler.disable wraps a user's function.
        wraps = frame.f_code.co_name == "_fn" and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
        if wraps and callee.f_code.co_filename.startswith(("<eval_with_key>", torch.__path__[0] + os.sep)):
            return True
        callee = frame
    return False


def changes_arguments(op: OpOverload) -> bool:
    return op._schema.is_mutable


def uncompiled_path(path: str) -> str:
    """Return a module's path as it was before torch.compile wrapped any of its ancestors."""
    return path.replace("._orig_mod", "")


functions_off = torch._C.DisableTorchFunction
inside_transform = torch._C._are_functorch_transforms_active  # such as `vmap` or `grad`
any_autocast = torch._C._is_any_autocast_enabled
functions_on = torch._C._EnableTorchFunction
# It gives None unless a compiled function is running, as one is at a graph break. Call it from that very frame.
compile_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def compiled_entry(module: torch.nn.Module) -> str | None:
    """Return the attribute through which a call of the module enters compiled code, if it is compiled."""
    if getattr(module, "_compiled_call_impl", None) is not None:
        return "_compiled_call_impl"
    return "forward" if uncompiled(module) is not module or uncompiled(module.forward) != module.forward else None


def is_compile_wrapper(code: CodeType) -> bool:
    """Whether this is the code that torch.compile puts around a function. It runs even when compiling is off."""
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


def compiler_of(module: torch.nn.Module) -> Callable[[Any], Any] | None:
    """Return a function that compiles others with the backend and options that torch.compile gave this module."""
    return None if uncompiled(module) is module else vars(module).get("dynamo_ctx")


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensors that a wrapper subclass, such as a quantised weight, is made of, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in plain_parts(getattr(tensor, name))]
