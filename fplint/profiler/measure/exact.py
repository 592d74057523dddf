"""Sensitivity by replay: the graph is run with chosen matmuls in a format, and its error is measured."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fplint.domain.gpus import Gpu
from fplint.domain.schemes import (
    Scheme,
)
from fplint.ops.table import MATMULS
from fplint.profiler.capture.graph import Trace, info
from fplint.profiler.capture.replay import Replay, Values
from fplint.profiler.measure.corrections import Corrections, Group
from fplint.profiler.measure.error import ErrorNorm
from fplint.runtime.emulate.matmul import multiply


class Replays:
    """Measures errors by replay. Each starts at its first changed matmul, so ask in the order of the graph."""

    def __init__(
        self,
        trace: Trace,
        error_norm: ErrorNorm,
        gpu: Gpu,
        corrections: Corrections,
        in_fp32: Sequence[Tensor] | None = None,
    ) -> None:
        """Replay in FP64 or, given an unchanged FP32 replay's outputs, in FP32. Its own rounding then drops out."""
        dtype = torch.float64 if in_fp32 is None else torch.float32
        self._replay = Replay(trace, [each.node for each in error_norm.judged], dtype)
        self._error_norm = error_norm if in_fp32 is None else error_norm.against(in_fp32)
        self._gpu = gpu
        self._corrections = corrections
        self._places = {node: place for place, node in enumerate(trace.steps)}
        self._values: Values = dict(trace.constants)
        self._reached = 0

    def error(self, matmuls: Collection[fx.Node], scheme: Scheme) -> float:
        trace, chosen = self._replay.trace, set(matmuls)
        start = min(self._places[node] for node in chosen)
        if start < self._reached:
            self._values, self._reached = dict(trace.constants), 0
        self._replay.advance(self._values, trace.steps[self._reached : start])
        self._reached = start

        def rounded(node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
            if node not in chosen:
                return None
            op: Any = node.target
            result = multiply(op, args, kwargs, scheme, self._gpu)
            correction = self._corrections.get((Group(info(node).site, MATMULS[op].terms(args)), scheme))
            return self._replay.widen(result) + correction.excess(result) if correction else result

        return self._error_norm.error(self._replay.finish(dict(self._values), start, rounded))
