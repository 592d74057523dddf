"""Making a context govern the backward pass of a call as well as the call."""

import re
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

import torch

from fplint.ops.containers import tensors_in
from fplint.ops.private import after_backward, latest_autograd_number, node_number

T = TypeVar("T")
Context = Callable[[], AbstractContextManager[Any]]

_MULTIPLIES = re.compile("[Mm]m|[Mm]v|[Dd]ot|Matmul|Linear|Conv|Rnn|Attention|Trilinear|Euclidean|Affine|CopySlices")


def in_both_passes(context: Context, call: Callable[[], T]) -> T:
    """Make the call inside a new `context()`, and later each matmul of its backward pass too.

    It hooks the autograd nodes that the call makes, so the graph and what it saves stay as they were.
    Where such calls nest, the innermost governs.
    """
    first = latest_autograd_number() + 1
    with context():
        result = call()
    made = range(first, latest_autograd_number() + 1)
    pending = [tensor.grad_fn for tensor in tensors_in(result, objects=True)] if made else []
    seen = set()
    while pending:
        node: Any = pending.pop()
        if node is None or node in seen or node_number(node) not in made:
            continue
        seen.add(node)
        pending += [source for source, _ in node.next_functions]
        if _may_multiply(node) and "fplint" not in node.metadata:
            node.metadata["fplint"] = hooks = _Hooks(context)
            node.register_prehook(hooks.enter)
            node.register_hook(hooks.leave)
    return result


def _may_multiply(node: object) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction) or bool(_MULTIPLIES.search(type(node).__name__))


class _Hooks:
    def __init__(self, context: Context) -> None:
        self._context = context

    def enter(self, _: object) -> None:
        self._open = ExitStack()
        self._open.enter_context(self._context())

        # If the node fails `leave` never runs, but the engine drops its callbacks.
        def token() -> None: ...

        weakref.finalize(token, self._open.close)
        after_backward(token)

    def leave(self, *_: object) -> None:
        self._open.close()
