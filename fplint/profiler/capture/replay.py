"""Running a captured graph again, at a chosen width, with chosen matmuls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fplint.ops.decompositions import DECOMPOSITIONS, decomposition_of
from fplint.ops.flags import default_dtype
from fplint.ops.kernels import differentiably
from fplint.ops.private import (
    OpOverload,
    lacks_derivative,
    torchs_decomposition,
    tree_leaves,
    tree_map_only,
    written_arguments,
)
from fplint.ops.promotion import promoted_call, widened
from fplint.ops.table import value_of, written_tensors
from fplint.profiler.capture.graph import Trace, info

aten = torch.ops.aten

Values = dict[fx.Node, Any]
# Given a matmul's node and its arguments, not yet widened, gives its result, or None for the ordinary one.
Multiply = Callable[[fx.Node, Sequence[Any], dict[str, Any]], Tensor | None]
Observe = Callable[[fx.Node, Sequence[Any], Any], None]

# Kernels of another width may lay their results out otherwise, so nothing may depend on strides.
_ANY_STRIDES: dict[Any, Callable[..., Tensor]] = {
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten._reshape_alias.default: lambda tensor, shape, _: tensor.reshape(shape),
    aten.view_as_complex.default: lambda tensor: torch.view_as_complex(tensor.contiguous()),
}
# These leave a weight as it is stored, so that it is widened only where it is used, and freed at once.
_SELECTS = frozenset({"embedding", "index_select", "getitem"})


class Replay:
    """Runs a trace with every op promoted, whatever casts the model has. In FP64 this is the reference."""

    def __init__(self, trace: Trace, wanted: Sequence[fx.Node], dtype: torch.dtype = torch.float64) -> None:
        self.trace = trace
        self.dtype = dtype
        self.unpromoted: set[str] = set()  # ops without a kernel at this width
        self._wanted = wanted
        last_use = {node: node for node in trace.steps}
        last_use.update({source: node for node in trace.steps for source in node.all_input_nodes})
        self._dead_after: dict[fx.Node, list[fx.Node]] = {}
        for source in last_use.keys() - set(wanted):
            self._dead_after.setdefault(last_use[source], []).append(source)

    def run(self, multiply: Multiply | None = None, observe: Observe | None = None) -> list[Tensor]:
        return self.finish(dict(self.trace.constants), 0, multiply, observe)

    def finish(
        self, values: Values, start: int, multiply: Multiply | None = None, observe: Observe | None = None
    ) -> list[Tensor]:
        self.advance(values, self.trace.steps[start:], multiply, observe)
        return [self.widen(values[node]) for node in self._wanted]

    def advance(
        self, values: Values, steps: Sequence[fx.Node], multiply: Multiply | None = None, observe: Observe | None = None
    ) -> None:
        with default_dtype(self.dtype):
            for node in steps:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                result = multiply(node, args, kwargs) if multiply and info(node).matmul else None
                values[node] = self.evaluate(node, args, kwargs) if result is None else self.widen(result)
                if observe:
                    observe(node, args, values[node])
                self.free(values, node)

    def free(self, values: Values, node: fx.Node) -> None:
        """Drop the values that no op after this one needs."""
        for dead in self._dead_after.get(node, ()):
            del values[dead]

    def widen(self, value: Any) -> Any:
        return widened(value, self.dtype)

    def evaluate(self, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        op: Any = node.target
        if op is aten.view.dtype:  # the bits are those of the dtype that the model had
            return args[0].to(info(node.all_input_nodes[0]).dtype).contiguous().view(args[1])
        if op in _ANY_STRIDES:
            return _ANY_STRIDES[op](*args)
        if info(node).name in _SELECTS or (isinstance(op, OpOverload) and op.is_view):
            return _flat(node, op(*args, **kwargs), [])
        try:
            return _call(node, *promoted_call(op, args, kwargs, self.widen, torch.float32))
        except (RuntimeError, TypeError, AssertionError):
            narrow = iter(
                [info(source).dtype for source in tree_leaves((node.args, node.kwargs)) if isinstance(source, fx.Node)]
            )
            with default_dtype(torch.float32):
                result = _call(node, *tree_map_only(Tensor, lambda tensor: tensor.to(next(narrow)), (args, kwargs)))
            self.unpromoted.add(str(op))
            return result


def _call(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the node's op on copies of the tensors that it writes into."""
    op: Any = node.target
    args, kwargs, written = list(args), dict(kwargs), []
    if isinstance(op, OpOverload):
        for place, name, _ in written_arguments(op):
            if place < len(args):
                args[place] = tree_map_only(Tensor, Tensor.clone, args[place])
            elif name in kwargs:
                kwargs[name] = tree_map_only(Tensor, Tensor.clone, kwargs[name])
        written = written_tensors(op, args, kwargs)
    # Only the decompositions of fused ops run at every width, and can be differentiated.
    parts = decomposition_of(op, args) if op in DECOMPOSITIONS else None
    result = parts(*args, **kwargs) if parts else differentiably(op, *args, **kwargs)
    if lacks_derivative(result) and not written and (parts := torchs_decomposition(op)):  # as SiLU's backward does
        result = parts(*args, **kwargs)
    return value_of(result) if info(node).matmul else _flat(node, result, written)


def _flat(node: fx.Node, result: Any, written: list[Any]) -> Any:
    if info(node).shape is not None:
        return result
    return [*tree_leaves(result), *written]
