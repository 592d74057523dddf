"""Sensitivity by replay: the graph is run with chosen products in a format, and its error is measured."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fplint.domain.formats import Format
from fplint.domain.gpus import Gpu
from fplint.profiler.graph import Trace, info
from fplint.profiler.hardware import Corrections, Group
from fplint.profiler.judge import Yardstick
from fplint.profiler.replay import Replay, Values
from fplint.runtime.products import PRODUCTS, multiply


class Replays:
    """Each replay starts at its first changed product, so ask for them in the order of the graph."""

    def __init__(
        self, trace: Trace, yardstick: Yardstick, gpu: Gpu, corrections: Corrections, dtype: torch.dtype = torch.float64
    ) -> None:
        self._replay = Replay(trace, [each.node for each in yardstick.judged], dtype)
        # An FP32 replay is compared with itself unchanged, so that its own rounding drops out.
        self._yardstick = yardstick if dtype == torch.float64 else yardstick.against(self._replay.run())
        self._gpu = gpu
        self._corrections = corrections
        self._places = {node: place for place, node in enumerate(trace.steps)}
        self._values: Values = dict(trace.constants)
        self._reached = 0

    def error(self, products: Collection[fx.Node], fmt: Format) -> float:
        trace, chosen = self._replay.trace, set(products)
        start = min(self._places[node] for node in chosen)
        if start < self._reached:
            self._values, self._reached = dict(trace.constants), 0
        self._replay.advance(self._values, trace.steps[self._reached : start])
        self._reached = start

        def rounded(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
            if node not in chosen:
                return None
            op: Any = node.target
            result = multiply(op, args, kwargs, fmt, self._gpu)
            correction = self._corrections.get((Group(info(node).site, PRODUCTS[op].terms(args)), fmt))
            return self._replay.widen(result) + correction.excess(result) if correction else result

        return self._yardstick.error(self._replay.finish(dict(self._values), start, rounded))
