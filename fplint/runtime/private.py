"""The one file that touches torch's private APIs, so that a new torch breaks things in one place."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten


def aten_op(name: str) -> Any:
    """The ATen op with a name such as "mm" or "mm.out", or None if this torch has none."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def base_name(op: OpOverload) -> str:
    """ "mm" for aten.mm.out."""
    return op._schema.name.partition("::")[2]


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


@cache
def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The kernel that defines the op through other ops, unless it has one of its own."""
    if not has_kernel(op, "CompositeImplicitAutograd") or has_kernel(op, "CPU"):
        return None
    # Not op.decompose, which prefers the compiler's Python rewrites to what eager mode runs.
    return partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def named_arguments(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """Every argument of a call by name, in the schema's order, with the defaults filled in."""
    return {
        argument.name: args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        for place, argument in enumerate(op._schema.arguments)
    }


def result_count(op: OpOverload) -> int:
    return len(op._schema.returns)
