"""Recording a real run as an FX graph.

A dispatch mode sees every ATen op, whatever Python does around it. Unlike `make_fx` this one decomposes fused ops,
removes mutation, and fixes random draws while it records, so that a replay can start anywhere and be differentiated.
"""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fplint.domain.results import Uncovered
from fplint.ops.decompositions import SPLIT_DRAWS, Decomposition, decomposition_of, hides_matmul, unfused
from fplint.ops.events import OpId, OpStream
from fplint.ops.private import OpOverload, tree_leaves, tree_map_only, written_arguments
from fplint.ops.sites import Locator
from fplint.ops.table import Args, is_draw, matmul_of, name_of, only_moves, value_of, written_tensors
from fplint.profiler.capture.graph import Info, Trace, info
from fplint.profiler.capture.memory import Memory
from fplint.profiler.capture.outputs import named_tensors

aten = torch.ops.aten

_TAKES_MASK = frozenset({"index", "index_put", "_index_put_impl", "masked_scatter", "masked_select"})


def capture(model: nn.Module, run: Callable[[], Any]) -> Trace:
    """Record `run`, which calls the isolated model."""
    locator = Locator(model)
    recorder = _Recorder(locator, {weight.untyped_storage() for weight in model.parameters()})
    try:
        with unfused(), recorder:
            output = locator.run(run)
        outputs = {name: recorder.memory.read(tensor) for name, tensor in named_tensors(output)}
    finally:
        for storage, first in recorder.memory.overwritten:
            storage.copy_(first)
    recorder.graph.output(outputs)
    return Trace(
        graph=recorder.graph,
        constants=recorder.constants,
        output=output,
        outputs=outputs,
        weights=frozenset(recorder.weights),
        uncovered=tuple(recorder.uncovered),
        overwritten=tuple(recorder.memory.overwritten),
        decides=recorder.decides or recorder.reenters,
        draws=recorder.draws,
    )


def fixed(*_: Any, result: Tensor) -> Tensor:
    """Stand for an op whose result is the same in every replay."""
    return result


def _through_copy(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run an `out=` call as its plain form and a copy, since `out=` cannot be differentiated."""
    targets = {name: kwargs[name] for _, name, _ in written_arguments(op)}
    results = op.overloadpacket(*args, **{name: value for name, value in kwargs.items() if name not in targets})
    for target, result in zip(targets.values(), tree_leaves(results), strict=True):
        target.resize_(result.shape).copy_(result)
    return next(iter(targets.values())) if len(targets) == 1 else tuple(targets.values())


class _Recorder(OpStream):
    def __init__(self, locator: Locator, weight_storages: set[torch.UntypedStorage]) -> None:
        super().__init__(locator=locator, views=True)
        self.graph = fx.Graph()
        self.memory = Memory(self._constant, self._helper)
        self.constants: dict[fx.Node, Tensor] = {}
        self.weights: set[fx.Node] = set()
        self.uncovered: dict[Uncovered, None] = {}
        self.decides = self.draws = self.reenters = self._multiplied = False
        self._weight_storages = weight_storages

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if any(is_out for _, _, is_out in written_arguments(op)) and not decomposition_of(op, args):
            with self:  # not as a decomposition: the plain form takes this call's place in the numbering
                return _through_copy(op, args, kwargs)
        return super().__torch_dispatch__(op, types, args, kwargs)

    def decompose(self, op: OpOverload, args: Args) -> Decomposition | None:
        return SPLIT_DRAWS.get(op) or decomposition_of(op, args)

    def execute(self, op: OpOverload, op_id: OpId, args: Args, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.inplace_view in op.tags or op is aten.as_strided.default:
            return op(*args, **kwargs)  # memory finds the new view by its layout
        if hides_matmul(op, args):
            self.uncovered[Uncovered(op.name(), self.site.layer, self.site.file, self.site.line)] = None
        inputs = tree_map_only(Tensor, lambda tensor: self._read(op, tensor), (args, kwargs))
        written = written_tensors(op, args, kwargs)
        for tensor in written:
            self.memory.before_write(tensor)
        result = op(*args, **kwargs)
        made = [value for value in tree_leaves(result) if isinstance(value, Tensor)]

        computed = any(isinstance(arg, fx.Node) and info(arg).computed for arg in tree_leaves(inputs))
        random = is_draw(op)
        sets_shapes = torch.Tag.dynamic_output_shape in op.tags and not any(t.is_floating_point() for t in made)
        if op is aten.lift_fresh.default and self._multiplied and result.is_floating_point() and result.numel() > 16:
            self.reenters = True
        if random or sets_shapes or not (made or written):
            self.draws |= random
            self.decides |= computed and not written and not name_of(op).endswith("_like")
            for tensor in made:
                node = self._constant(tensor.clone())
                if computed and not tensor.is_floating_point():  # keep the link to the scores behind a sample
                    node = self._node(fixed, op_id, (inputs[0], {"result": node}), tensor)
                self.memory.write(tensor, node)
        elif not (op.is_view and isinstance(result, Tensor) and self.memory.knows(result)):
            self._emit(op, op_id, args, inputs, result, written)
        return result

    def _read(self, op: OpOverload, tensor: Tensor) -> fx.Node:
        node = self.memory.read(tensor)
        if tensor.dtype == torch.bool and name_of(op) in _TAKES_MASK:
            # Later ops have the size of the selection built in, so a replay must select the same.
            self.decides |= info(node).computed
            return self._constant(tensor.clone())
        return node

    def _emit(self, op: OpOverload, op_id: OpId, args: Any, inputs: Any, result: Any, written: list[Tensor]) -> None:
        matmul = matmul_of(op, args)
        if matmul:  # a replay gives its one tensor alone
            node = self._node(op, op_id, inputs, value_of(result))
            node.meta["info"] = replace(info(node), matmul=matmul, flops=matmul.flops(args, result), computed=True)
            self.memory.bind(value_of(result), node)
            self._multiplied = True
        elif len(written) == 1 and result is written[0]:
            self.memory.write(result, self._node(op, op_id, inputs, result))
        elif isinstance(result, Tensor) and not written:
            self.memory.bind(result, self._node(op, op_id, inputs, result))
        else:  # a replay gives the results, then what was written, as one flat list
            node, results = self._node(op, op_id, inputs, None), tree_leaves(result)
            for place, value in enumerate([*results, *written]):
                if isinstance(value, Tensor) and (place >= len(results) or all(value is not w for w in written)):
                    note = self.memory.write if place >= len(results) else self.memory.bind
                    note(value, self._helper(operator.getitem, value, node, place))

    def _node(self, target: Any, op_id: OpId, inputs: Any, result: Tensor | None) -> fx.Node:
        args, kwargs = inputs
        node = self.graph.create_node(
            "call_function", target, tuple(args), kwargs, name=f"{op_id.name}_{len(self.graph.nodes)}"
        )
        node.meta["info"] = Info(
            op_id,
            shape=None if result is None else tuple(result.shape),
            dtype=None if result is None else result.dtype,
            fused=self.is_decomposing,
            computed=any(info(source).computed for source in node.all_input_nodes),
            moves=only_moves(target),
        )
        return node

    def _helper(self, function: Callable[..., Any], result: Tensor, *args: Any) -> fx.Node:
        return self._node(function, OpId(self.site, name_of(function), 0), (args, {}), result)

    def _constant(self, tensor: Tensor) -> fx.Node:
        node = self.graph.placeholder(f"constant_{len(self.constants)}")
        node.meta["info"] = Info(OpId(self.site, "constant", 0), tuple(tensor.shape), tensor.dtype)
        self.constants[node] = tensor.detach()
        if tensor.layout == torch.strided and tensor.untyped_storage() in self._weight_storages:
            self.weights.add(node)
        return node
