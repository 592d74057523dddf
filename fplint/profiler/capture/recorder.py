"""Recording a real run as an FX graph.

A dispatch mode sees every ATen op, whatever Python does around it. Unlike `make_fx` this one decomposes fused ops,
removes mutation, and fixes random draws while it records, so that a replay can start anywhere and be differentiated.
"""

import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fplint.domain.results import Uncovered
from fplint.ops.decompositions import SPLIT_DRAWS, Decomposition, decomposition_of, hides_matmul, unfused
from fplint.ops.events import OpId, OpStream
from fplint.ops.kernels import quickly
from fplint.ops.private import OpOverload, dispatch_modes_off, tree_leaves, tree_map_only, written_arguments
from fplint.ops.sites import Locator, Site
from fplint.ops.table import Args, is_dense, is_draw, matmul_of, name_of, only_moves, value_of, written_tensors
from fplint.profiler.capture.graph import Info, Trace, info, producer
from fplint.profiler.capture.memory import Memory
from fplint.profiler.capture.outputs import named_tensors

aten = torch.ops.aten

_TAKES_MASK = frozenset({"index", "index_put", "_index_put_impl", "masked_scatter", "masked_select"})


def capture(model: nn.Module, run: Callable[[], Any], *, every_float: bool = False) -> Trace:
    """Record `run`, which calls the isolated model. With `every_float`, all floats count as computed."""
    return recorded(Recorder(Locator(model), model.parameters(), every_float), run)


def capture_results(locator: Locator, weights: Iterable[Tensor], run: Callable[[], Any]) -> Trace:
    """Record `run` with each op's result. Fused ops stay whole, since their parts would round otherwise."""
    return recorded(_ResultRecorder(locator, weights, every_float=True), run)


def recorded(recorder: "Recorder", run: Callable[[], Any]) -> Trace:
    try:
        with unfused(), recorder:
            output = recorder.locator.run(run)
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
        decides=bool(recorder.exits) or recorder.reenters,
        exits=tuple(recorder.exits),
        draws=recorder.draws,
        results=recorder.results,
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


class Recorder(OpStream):
    def __init__(self, locator: Locator, weights: Iterable[Tensor], every_float: bool) -> None:
        super().__init__(locator=locator, views=True)
        self.locator, self._every_float = locator, every_float
        self.graph = fx.Graph()
        self.results: dict[fx.Node, Tensor] = {}
        self.memory = Memory(self._constant, self._helper)
        self.constants: dict[fx.Node, Tensor] = {}
        self.weights: set[fx.Node] = set()
        self.uncovered: dict[Uncovered, None] = {}
        self.exits: dict[Site, None] = {}
        self.draws = self.reenters = self._multiplied = False
        self._weight_storages = {weight.untyped_storage() for weight in weights if weight.layout == torch.strided}

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if any(is_out for _, _, is_out in written_arguments(op)) and not self.decompose(op, args):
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
        written = written_tensors(op, args, kwargs)
        inputs = tree_map_only(Tensor, lambda tensor: self._read(op, tensor, written), (args, kwargs))
        for tensor in written:
            self.memory.before_write(tensor)
        result = self._run(op, args, kwargs)
        made = [value for value in tree_leaves(result) if isinstance(value, Tensor)]

        computed = any(isinstance(arg, fx.Node) and info(arg).computed for arg in tree_leaves(inputs))
        random = is_draw(op)
        sets_shapes = torch.Tag.dynamic_output_shape in op.tags and not any(t.is_floating_point() for t in made)
        if op is aten.lift_fresh.default and self._multiplied and result.is_floating_point() and result.numel() > 16:
            self.reenters = True
        if random or sets_shapes or not (made or written):
            self.draws |= random
            if computed and not written and not name_of(op).endswith("_like"):
                self.exits[self.site.source_line] = None
            for tensor in made:
                node = self._constant(tensor.clone())
                if computed and not tensor.is_floating_point():  # keep the link to the scores behind a sample
                    node = self._node(fixed, op_id, (inputs[0], {"result": node}), tensor)
                self.memory.write(tensor, node)
        elif not (op.is_view and isinstance(result, Tensor) and self.memory.knows(result)):
            self._emit(op, op_id, args, inputs, result, written)
        return result

    def _run(self, op: OpOverload, args: Args, kwargs: dict[str, Any]) -> Any:
        return quickly(op, *args, **kwargs)

    def _read(self, op: OpOverload, tensor: Tensor, written: list[Tensor]) -> fx.Node:
        node = self.memory.read(tensor)
        if node.target is aten.empty.memory_format and not op.is_view and not any(tensor is each for each in written):
            return self._constant(tensor.clone())  # native code has filled it unseen, as `ctc_loss` does its lengths
        if tensor.dtype == torch.bool and name_of(op) in _TAKES_MASK:
            # Later ops have the size of the selection built in, so a replay must select the same.
            if info(node).computed:
                self.exits[self.site.source_line] = None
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
            computed=self._counts(result) or any(info(source).computed for source in node.all_input_nodes),
            moves=only_moves(target),
        )
        return node

    def _counts(self, tensor: Tensor | None) -> bool:
        return self._every_float and tensor is not None and (tensor.is_floating_point() or tensor.is_complex())

    def _helper(self, function: Callable[..., Any], result: Tensor, *args: Any) -> fx.Node:
        return self._node(function, OpId(self.site, name_of(function), 0), (args, {}), result)

    def _constant(self, tensor: Tensor) -> fx.Node:
        node = self.graph.placeholder(f"constant_{len(self.constants)}")
        op_id = OpId(self.site, "constant", 0)
        node.meta["info"] = Info(op_id, tuple(tensor.shape), tensor.dtype, computed=self._counts(tensor))
        self.constants[node] = tensor.detach()
        if tensor.layout == torch.strided and tensor.untyped_storage() in self._weight_storages:
            self.weights.add(node)
        return node


class _ResultRecorder(Recorder):
    def decompose(self, op: OpOverload, args: Args) -> Decomposition | None:
        return SPLIT_DRAWS.get(op)

    def _run(self, op: OpOverload, args: Args, kwargs: dict[str, Any]) -> Any:
        return op(*args, **kwargs)  # which the emulation has to see

    def _node(self, target: Any, op_id: OpId, inputs: Any, result: Tensor | None) -> fx.Node:
        node = super()._node(target, op_id, inputs, result)
        if result is not None and is_dense(result) and self._may_round(node):
            with dispatch_modes_off():
                self.results[node] = result.detach().clone()
        return node

    def _may_round(self, node: fx.Node) -> bool:
        if not info(node).moves:
            return "empty" not in info(node).name
        source = node.all_input_nodes[-1]
        if node.target is operator.getitem:
            return not info(source).moves
        if info(node).name not in ("_to_copy", "copy") or holds_all(info(node).dtype, info(source).dtype):
            return False
        origin = producer(node)
        return not (origin in self.weights and is_matrix(origin))


def holds_all(dtype: torch.dtype | None, other: torch.dtype | None) -> bool:
    """Whether a cast from the other dtype keeps every value."""
    if dtype is None or other is None or dtype == other or other == torch.bool:
        return True
    return dtype.is_floating_point and other.is_floating_point and dtype.itemsize > max(other.itemsize, 2)


def is_matrix(weight: fx.Node) -> bool:
    """Whether a weight is large, so that its rounding is taken as a part of the op that uses it, and never stored."""
    return len(info(weight).shape or ()) > 1
