"""Ranking the parts that a repair may make wide.

Computing a line wide gains nothing if the next line rounds the same value again. So a line's share passes along the
data flow, in full until an op would round the value anyway, and back to the line that made a buffer that it writes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from fplint.domain.formats import FP32
from fplint.ops.private import OpOverload, written_arguments
from fplint.ops.promotion import widened
from fplint.ops.sites import Site
from fplint.profiler.blame.attribution import Attribution
from fplint.profiler.blame.lines import by_line, is_input_cast, kind_of, site_of
from fplint.profiler.capture.graph import info, producer
from fplint.profiler.capture.recorder import is_matrix

# The part of a score that passes to an op that takes the value, and to the ops after one that rounds it.
_NEXT, _BEYOND = 0.95, 0.2
_LEAST = 1e-3
MOST_LINES = 12
_FEW_MATMULS = 4
_WORTH_A_MODULE = 0.15  # of the error


class Part(NamedTuple):
    line: Site
    tensors: frozenset[str] = frozenset()  # if any, the part is these weights or inputs, and not the line's ops


def width(found: Attribution) -> torch.dtype:
    """Return FP32, or FP64 where the error is FP32's own."""
    culprits = {found.fault.node: 1.0} if found.fault and not found.shares.own else found.shares.own
    in_fp32 = (share for node, share in culprits.items() if info(node).floating and found.format_of(node) is FP32)
    return torch.float64 if sum(in_fp32) > 0.3 else torch.float32


def ranked_parts(found: Attribution, dtype: torch.dtype, also: Iterable[Site] = ()) -> list[Part]:
    """Return the parts, those that matter most first. `also` has lines that are known to matter."""
    sweep = found.sweep
    sources: dict[fx.Node, float] = {}
    for shares in by_line(found.shares.own).values():
        total = sum(map(abs, shares.values()))
        largest = max(map(abs, shares.values()))
        if total > _LEAST:
            sources |= {node: abs(sum(shares.values())) * abs(share) / largest for node, share in shares.items()}
    if found.fault:
        sources |= dict.fromkeys(sweep.faults.overflows, _NEXT) | {found.fault.node: 1.0}
    lines: dict[Site, float] = defaultdict(float, {site.source_line: _NEXT for site in also})
    tensors: dict[Site, dict[str, float]] = defaultdict(dict)
    wanted: dict[fx.Node, float] = {}  # how much it matters that the node's result stays wide
    for node in sweep.trace.graph.nodes:
        if node.op == "output":
            continue
        taken = max((wanted.get(source, 0.0) for source in node.all_input_nodes), default=0.0)
        own, line = sources.get(node, 0.0), info(node).site.source_line
        if node in found.names:
            tensors[line][found.names[node]] = max(own, tensors[line].get(found.names[node], 0.0))
        elif own or not _is_view(node):
            lines[line] = max(lines[line], own, _NEXT * taken)
        if own:
            for source in map(producer, node.all_input_nodes):
                if source in sweep.trace.weights and is_matrix(source) and source in found.rounded:
                    tensors[line][found.names[source]] = _NEXT * own
        if (maker := _buffer_maker(node)) is not None:
            score = _NEXT * max(own, taken)
            if maker in found.names:
                tensors[info(maker).site.source_line][found.names[maker]] = score
            else:
                lines[info(maker).site.source_line] = max(lines[info(maker).site.source_line], score)
        rounds = node in sweep.roundings and node not in sweep.out_of_range and not is_input_cast(node)
        held_in = info(node).dtype
        if held_in is None or widened(held_in, dtype) != held_in:
            wanted[node] = max(own, taken * (_BEYOND if rounds else 1))
    scores = {Part(line): score for line, score in lines.items()}
    scores |= {Part(line, frozenset(names)): max(names.values()) for line, names in tensors.items()}
    return sorted((part for part, score in scores.items() if score > _LEAST), key=lambda part: -scores[part])


def _is_view(node: fx.Node) -> bool:
    if isinstance(node.target, OpOverload):
        return node.target.is_view
    return node.op != "placeholder" and info(node).moves


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and bool(written_arguments(node.target))


def _buffer_maker(node: fx.Node) -> fx.Node | None:
    """Return the node that made the memory which this op writes into."""
    if not _writes(node):
        return None
    written = node
    while (_writes(node) or _is_view(node)) and node.all_input_nodes and not (_writes(node) and "maker" in node.meta):
        node = node.all_input_nodes[0]
    maker: fx.Node = node.meta.get("maker", node)
    written.meta["maker"] = maker
    return maker


def needed_parts(found: Attribution, dtype: torch.dtype) -> tuple[Part, ...]:
    """Return the line of a subtraction that cancels narrow operands. A repair that stops short of it holds by luck."""
    node = found.cancellation
    held_in = info(node).dtype if node else None
    return (Part(info(node).site.source_line),) if node and widened(held_in, dtype) != held_in else ()


def within_limits(parts: Sequence[Part], found: Attribution) -> tuple[Part, ...]:
    """Return as many of the first parts as a repair may have: few lines, and at most half of the matmuls."""
    # Any number of matmuls may go wide to cure a NaN.
    sites = set() if found.fault else {info(node).site for node in found.sweep.trace.matmuls}
    matmuls = Counter(site.source_line for site in sites if not site.backward)
    left, lines = max(_FEW_MATMULS, matmuls.total() // 2), 0
    kept: list[Part] = []
    for part in parts:
        if matmuls[part.line] <= left or any(each.line == part.line for each in kept):
            lines += not part.tensors
            if lines > MOST_LINES or len(kept) == 2 * MOST_LINES:
                break
            left -= 0 if part.tensors else matmuls[part.line]
            kept.append(part)
    return tuple(kept)


def wide_modules(found: Attribution) -> list[str]:
    """Return the modules that lose much where a matmul's override does not reach: in other ops or tied weights."""

    def is_tied(node: fx.Node) -> bool:
        return node in found.rounded and len({info(user).site.layer for user in node.users}) > 1

    culprits = dict(found.shares.own) | ({found.fault.node: 1.0} if found.fault else {})
    kinds: dict[str, float] = defaultdict(float)
    for node, share in culprits.items():
        if not info(node).matmul or any(is_tied(producer(source)) for source in node.all_input_nodes):
            kinds[kind_of(site_of(node).layer)] += share
    layers = dict.fromkeys(info(node).site.layer for node in found.sweep.trace.steps)
    chosen = [layer for layer in layers if layer and kinds[kind_of(layer)] >= _WORTH_A_MODULE]
    return [layer for layer in chosen if not any(layer.startswith(f"{other}.") for other in chosen)]
