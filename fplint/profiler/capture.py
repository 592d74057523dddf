"""Recording a real run as an FX graph.

A dispatch mode sees every ATen op, whatever Python does around it. Unlike `make_fx` this one opens fused ops,
removes mutation, and fixes random draws while it records, so that a replay can start anywhere and be differentiated.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from fplint.domain.results import Uncovered
from fplint.numerics.tensors import leaves
from fplint.profiler.graph import Call, Info, Trace, info, name_of, only_moves
from fplint.profiler.memory import Memory
from fplint.profiler.sites import Locator, Site
from fplint.runtime.fused import hides_product, opener, unfused
from fplint.runtime.private import OpOverload, TorchDispatchMode, tree_leaves, tree_map_only, written_arguments
from fplint.runtime.products import product_of, value_of

aten = torch.ops.aten

_TAKES_MASK = frozenset({"index", "index_put", "_index_put_impl", "masked_scatter", "masked_select"})


def capture(model: nn.Module, run: Callable[[], Any]) -> Trace:
    """Record `run`, which calls the borrowed model."""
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


def named_tensors(output: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in a model's output, caches aside."""
    for name, value in leaves(output, prefix):
        if "past_key_values" in name or "cache" in f"{name} {type(value).__name__}".lower():
            continue
        if isinstance(value, Tensor):
            yield name if name[:1].isalpha() else f"output{name}", value.to_dense()
        elif hasattr(value, "__dict__") and not callable(value) and name.count(".") < 4:  # a distribution, say
            yield from named_tensors({key: item for key, item in vars(value).items() if key[0] != "_"}, name)


def fixed(*_: Any, result: Tensor) -> Tensor:
    """An op whose result is the same in every replay."""
    return result


def _normal(mean: Any, std: Any = 1.0, **options: Any) -> Any:
    shaped = torch.broadcast_tensors(*(part for part in (mean, std) if isinstance(part, Tensor)))[0]
    return mean + std * shaped.new_empty(shaped.shape).normal_(**options)


def _dropout(source: Tensor, p: float, train: bool | None) -> Any:
    p = 0.0 if train is False else p
    kept = torch.empty_like(source).bernoulli_(1 - p)
    return source * kept * (1 / (1 - p) if p < 1 else 0.0), kept.bool()


# Random ops that also compute, split so that only the draw is fixed.
_SPLIT_DRAWS: Mapping[OpOverload, Callable[..., Any]] = {
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.native_dropout.default: _dropout,
}


def _through_copy(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """An `out=` call as its plain form and a copy, since `out=` cannot be differentiated."""
    targets = {name: kwargs[name] for _, name, _ in written_arguments(op)}
    results = op.overloadpacket(*args, **{name: value for name, value in kwargs.items() if name not in targets})
    for target, result in zip(targets.values(), tree_leaves(results), strict=True):
        target.resize_(result.shape).copy_(result)
    return next(iter(targets.values())) if len(targets) == 1 else tuple(targets.values())


class _Recorder(TorchDispatchMode):
    def __init__(self, locator: Locator, weight_storages: set[torch.UntypedStorage]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self.memory = Memory(self._constant, self._helper)
        self.constants: dict[fx.Node, Tensor] = {}
        self.weights: set[fx.Node] = set()
        self.uncovered: dict[Uncovered, None] = {}
        self.decides = self.draws = self.reenters = self._multiplied = False
        self._locator = locator
        self._weight_storages = weight_storages
        self._site = Site("")
        self._seen: Counter[tuple[Site, str]] = Counter()
        self._opened = 0

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._opened:
            self._site = self._locator.site()
        if any(is_out for _, _, is_out in written_arguments(op)) and not opener(op, args):
            with self:
                return _through_copy(op, args, kwargs)
        if parts := _SPLIT_DRAWS.get(op) or opener(op, args):
            self._opened += 1
            try:
                with self:
                    return parts(*args, **kwargs)
            finally:
                self._opened -= 1
        if torch.Tag.inplace_view in op.tags or op is aten.as_strided.default:
            return op(*args, **kwargs)  # memory finds the new view by its layout
        if hides_product(op, args):
            self.uncovered[Uncovered(op.name(), self._site.layer, self._site.file, self._site.line)] = None
        return self._record(op, args, kwargs)

    def _record(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        inputs = tree_map_only(Tensor, lambda tensor: self._read(op, tensor), (args, kwargs))
        written = tree_leaves(
            [kwargs.get(name) if at >= len(args) else args[at] for at, name, _ in written_arguments(op)]
        )
        written = [tensor for tensor in written if tensor is not None]
        for tensor in written:
            self.memory.before_write(tensor)
        result = op(*args, **kwargs)
        made = [value for value in tree_leaves(result) if isinstance(value, Tensor)]

        computed = any(isinstance(arg, fx.Node) and info(arg).computed for arg in tree_leaves(inputs))
        random = torch.Tag.nondeterministic_seeded in op.tags and not name_of(op).startswith("rrelu")
        sets_shapes = torch.Tag.dynamic_output_shape in op.tags and not any(t.is_floating_point() for t in made)
        if op is aten.lift_fresh.default and self._multiplied and result.is_floating_point() and result.numel() > 16:
            self.reenters = True
        if random or sets_shapes or not (made or written):
            self.draws |= random
            self.decides |= computed and not written and not name_of(op).endswith("_like")
            for tensor in made:
                node = self._constant(tensor.clone())
                if computed and not tensor.is_floating_point():  # keep the link to the scores behind a sample
                    node = self._node(fixed, (inputs[0], {"result": node}), tensor, name_of(op))
                self.memory.write(tensor, node)
        elif not (op.is_view and isinstance(result, Tensor) and self.memory.knows(result)):
            self._emit(op, args, inputs, result, written)
        return result

    def _read(self, op: OpOverload, tensor: Tensor) -> fx.Node:
        node = self.memory.read(tensor)
        if tensor.dtype == torch.bool and name_of(op) in _TAKES_MASK:
            # Later ops have the size of the selection built in, so a replay must select the same.
            self.decides |= info(node).computed
            return self._constant(tensor.clone())
        return node

    def _emit(self, op: OpOverload, args: Any, inputs: Any, result: Any, written: list[Tensor]) -> None:
        product = product_of(op, args)
        if product:  # a replay gives its one tensor alone
            node = self._node(op, inputs, value_of(result))
            node.meta["info"] = replace(info(node), product=product, flops=product.flops(args, result), computed=True)
            self.memory.bind(value_of(result), node)
            self._multiplied = True
        elif len(written) == 1 and result is written[0]:
            self.memory.write(result, self._node(op, inputs, result))
        elif isinstance(result, Tensor) and not written:
            self.memory.bind(result, self._node(op, inputs, result))
        else:  # a replay gives the results, then what was written, as one flat list
            node, results = self._node(op, inputs, None), tree_leaves(result)
            for place, value in enumerate([*results, *written]):
                if isinstance(value, Tensor) and (place >= len(results) or all(value is not w for w in written)):
                    note = self.memory.write if place >= len(results) else self.memory.bind
                    note(value, self._helper(operator.getitem, value, node, place))

    def _node(self, target: Any, inputs: Any, result: Tensor | None, name: str = "") -> fx.Node:
        args, kwargs = inputs
        name = name or name_of(target)
        node = self.graph.create_node(
            "call_function", target, tuple(args), kwargs, name=f"{name}_{len(self.graph.nodes)}"
        )
        occurrence = self._seen[self._site, name]
        self._seen[self._site, name] += not self._opened
        node.meta["info"] = Info(
            Call(self._site, name, occurrence),
            shape=None if result is None else tuple(result.shape),
            dtype=None if result is None else result.dtype,
            fused=bool(self._opened),
            computed=any(info(source).computed for source in node.all_input_nodes),
            moves=only_moves(target),
        )
        return node

    def _helper(self, function: Callable[..., Any], result: Tensor, *args: Any) -> fx.Node:
        return self._node(function, (args, {}), result)

    def _constant(self, tensor: Tensor) -> fx.Node:
        node = self.graph.placeholder(f"constant_{len(self.constants)}")
        node.meta["info"] = Info(Call(self._site, "constant", 0), tuple(tensor.shape), tensor.dtype)
        self.constants[node] = tensor.detach()
        if tensor.layout == torch.strided and tensor.untyped_storage() in self._weight_storages:
            self.weights.add(node)
        return node
