"""Ops that take functions, written out as plain calls, since a dispatch mode cannot see inside them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fplint.ops import private
from fplint.ops.flags import autocast_off
from fplint.ops.patches import Patches, nothing


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
    with autocast_off():
        return private.unfused_flex_attention(query, key, value, *rest)


def _cond(condition: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any]) -> Any:
    return (if_true if condition else if_false)(*operands)


def _while_loop(goes_on: Callable[..., Any], body: Callable[..., Any], carried: Any, others: Sequence[Any]) -> Any:
    while goes_on(*carried, *others):
        carried = body(*carried, *others)
    return carried


_PLAIN: dict[str, Callable[..., Any]] = {"flex_attention": _flex_attention, "cond": _cond, "while_loop": _while_loop}


@contextmanager
def written_out() -> Iterator[None]:
    """Run these ops as the plain ops that they stand for, and TorchScript's under the usual autocast."""
    usual = getattr(*private.DISPATCH_HIGHER_ORDER)

    def dispatch(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
        if op.name() in _PLAIN and not torch.compiler.is_compiling():
            return _PLAIN[op.name()](*args, **kwargs)
        return usual(op, key, *args, **kwargs)

    with Patches() as patches:
        patches.set(*private.DISPATCH_HIGHER_ORDER, dispatch)
        for module, name, value in private.flex_attention_switches(nothing):
            patches.set(module, name, value)
        # TorchScript's own autocast keeps the dtype of the first call for good.
        patches.callback(private.set_script_autocast, private.set_script_autocast(False))
        yield
