"""The one file that touches torch's private APIs, so that a new torch breaks things in one place."""

import os
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

dispatch_modes_off = _disable_current_modes


def aten_op(name: str) -> Any:
    """Return the ATen op with a name such as "mm" or "mm.out", or None if this torch has none."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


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


def has_no_values(tensor: torch.Tensor) -> bool:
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


def scaled_mm(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch._scaled_mm(*args, **kwargs)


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
