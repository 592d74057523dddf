"""A captured run: an ATen-level FX graph of immutable values, and what is known about each node."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import torch
from torch import Tensor, fx

from fplint.domain.results import Uncovered
from fplint.ops.events import OpId
from fplint.ops.sites import Site
from fplint.ops.table import MatmulOp


@dataclass(frozen=True)
class Info:
    id: OpId
    shape: tuple[int, ...] | None  # None unless the result is one tensor
    dtype: torch.dtype | None
    matmul: MatmulOp | None = None
    flops: int = 0  # of a matmul
    fused: bool = False  # inside an op that was decomposed
    computed: bool = False  # downstream of a matmul or, in a function that has none, of any float
    moves: bool = False  # a view, copy or cast

    @property
    def site(self) -> Site:
        return self.id.site

    @property
    def name(self) -> str:
        return self.id.name

    @property
    def floating(self) -> bool:
        return self.dtype is not None and (self.dtype.is_floating_point or self.dtype.is_complex)


def info(node: fx.Node) -> Info:
    found: Info = node.meta["info"]
    return found


def producer(node: fx.Node) -> fx.Node:
    """Return the node that computed these elements, before they were viewed, copied or cast."""
    while info(node).moves:
        node = node.all_input_nodes[-1] if info(node).name in ("copy", "overwrite") else node.all_input_nodes[0]
    return node


def consumers(node: fx.Node) -> Iterable[fx.Node]:
    """Yield the nodes that compute with these elements, however they are viewed, copied or cast first."""
    pending = [node]
    while pending:
        for user in pending.pop().users:
            if user.op != "output":
                pending.append(user) if info(user).moves else (yield user)


def ancestors(nodes: Iterable[fx.Node], through: Callable[[fx.Node], bool] = lambda _: True) -> list[fx.Node]:
    """Return the nodes and what they were computed from, going back only through those that are accepted."""
    found = list(nodes)
    seen = set(found)
    for node in found:
        sources = [each for each in node.all_input_nodes if each not in seen] if through(node) else []
        seen.update(sources)
        found += sources
    return found


@dataclass(frozen=True)
class Trace:
    graph: fx.Graph
    constants: Mapping[fx.Node, Tensor]  # the placeholders' values: inputs, weights and random draws
    output: Any  # as the model returned it
    outputs: Mapping[str, fx.Node]  # its tensors by name, caches aside
    weights: frozenset[fx.Node]
    uncovered: tuple[Uncovered, ...]
    overwritten: tuple[tuple[Tensor, Tensor], ...]
    decides: bool  # computed values may have steered Python, set a shape or passed through NumPy, unseen by the graph
    exits: tuple[Site, ...]  # the lines at which they may have
    draws: bool  # it holds random draws
    results: dict[fx.Node, Tensor]  # what the ops that may round gave, if it was asked for

    @cached_property
    def steps(self) -> tuple[fx.Node, ...]:
        return tuple(node for node in self.graph.nodes if node.op == "call_function")

    @cached_property
    def matmuls(self) -> tuple[fx.Node, ...]:
        return tuple(node for node in self.steps if info(node).matmul)

    @cached_property
    def work(self) -> float:
        """What a run costs, in FLOPs that would take as long."""
        weights = sum(self.constants[node].numel() for node in self.weights)
        made = sum(prod(info(node).shape or ()) for node in self.steps if not info(node).moves)
        return (
            sum(info(node).flops for node in self.matmuls) + 32 * weights + 100 * made + 4e6 * max(len(self.steps), 1)
        )

    @cached_property
    def layers(self) -> Mapping[str, tuple[fx.Node, ...]]:
        """Each layer's matmuls, in the order in which the layers first run."""
        found: dict[str, list[fx.Node]] = {}
        for node in self.matmuls:
            found.setdefault(info(node).site.layer, []).append(node)
        return {layer: tuple(nodes) for layer, nodes in found.items()}

    @cached_property
    def live(self) -> Mapping[tuple[Site, str], fx.Node]:
        """A node for each op of each line that can reach the output."""
        nodes = self.steps if self.decides else ancestors(self.outputs.values())
        return {(info(node).site, info(node).name): node for node in nodes}

    def layer_before(self, node: fx.Node) -> str | None:
        """Return the layer of the last matmul that the node is computed from."""
        nearest = set(ancestors([node], lambda each: not info(each).matmul))
        return next((info(each).site.layer for each in reversed(self.matmuls) if each in nearest), None)

    def restore(self) -> None:
        """Undo what a run of the model writes into its weights or any other tensor that outlives it."""
        for storage, first in self.overwritten:
            storage.copy_(first)
