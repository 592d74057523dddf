"""Check compiled code against the source that it was compiled from, which the FP64 runs have compared."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fplint.compare.distance import ratio
from fplint.compare.implementations.inexact import RoundingCheck
from fplint.compare.implementations.proof import gap_between
from fplint.compare.implementations.runs import RunResult, Setup, SideRun
from fplint.domain.formats import FP32, Format
from fplint.ops.containers import map_tensors, tensors_in
from fplint.ops.private import compiled_entry, compiler_of, uncompiled


@dataclass(frozen=True)
class WrongLayer:
    layer: str
    why: str


def wrong_results(
    compiled: Mapping[str, Tensor], eager: Mapping[str, Tensor], exact: Mapping[str, Tensor], fmt: Format
) -> Iterator[tuple[str, str]]:
    """Yield each result that compiling took much further from FP64, with the reason."""
    largest = max(gap_between(truth, truth)[1] for truth in exact.values())
    for name, truth in exact.items():
        (error, size), (usual, _) = gap_between(truth, compiled[name]), gap_between(truth, eager[name])
        if not truth.is_floating_point() or error <= 2 * usual or max(size, error) < fmt.roundoff * largest:
            continue
        # Another order of summation shows more in FP32, where nothing else is rounded.
        limit = 16 * max(usual, 4 * fmt.roundoff * size) if fmt.bytes > 2 else 4 * max(usual, fmt.roundoff * size)
        why = RoundingCheck(fmt).objection(compiled[name], truth)
        if why or (error > limit and truth.numel() >= 16):
            why = why or f"it errs by {ratio(error, size):.1e}"
            yield name, f"{why}. Uncompiled, it errs by {ratio(usual, size):.1e}"


def wrong_layer(setup: Setup, fmt: Format) -> WrongLayer | None:
    """Return the first compiled layer whose output is wrong, when every layer gets the uncompiled run's inputs."""
    if not any(map(compiled_entry, [*setup.side.model.modules()][1:])):
        return None
    return _first_fault(setup, fmt, compiled_entry)


def wrong_part(setup: Setup, fmt: Format) -> WrongLayer | None:
    """Compile the parts of a compiled model one by one, from the smallest, and return the first that is wrong."""
    if not (compiler := compiler_of(setup.side.model)):
        return None
    heights: dict[nn.Module, int] = {}
    for module in reversed([*uncompiled(setup.side.model).modules()]):
        heights[module] = 1 + max((heights.get(child, 0) for child in module.children()), default=0)
    for height in range(1, max(heights.values(), default=0)):
        parts = {module for module, own in heights.items() if own == height}
        if fault := _first_fault(setup, fmt, lambda module: "forward" if module in parts else None, compiler):  # noqa: B023
            return fault
    return None


def _first_fault(
    setup: Setup, fmt: Format, entry: Callable[[nn.Module], str | None], compiler: Any = None
) -> WrongLayer | None:
    eager = _UncompiledRun(setup, entry)
    eager.run()
    forced = _CompiledRun(setup, entry, eager.outputs, RoundingCheck(fmt), compiler)
    forced.run()
    return forced.fault


class _UncompiledRun(SideRun):
    """Runs a side uncompiled, and keeps the outputs of some layers."""

    stance = "force_eager"

    def __init__(self, setup: Setup, entry: Callable[[nn.Module], str | None]) -> None:
        super().__init__(setup)
        self.outputs: dict[str, list[list[Tensor]]] = defaultdict(list)
        self._entry, self._depth = entry, 0

    def enter(self, function: Callable[[], RunResult]) -> RunResult:
        self.wrap(self._outermost, lambda module: None if module is self.side.model else self._entry(module))
        return function()

    def _outermost(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._depth:
            return forward(*args, **kwargs)
        self._depth += 1
        try:
            return self._layer(name, forward, args, kwargs)
        finally:
            self._depth -= 1

    def _layer(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        self.outputs[name].append([x.detach().clone() for x in tensors_in(result)])
        return result


class _CompiledRun(_UncompiledRun):
    """Runs those layers compiled, judges their outputs, and passes on the uncompiled ones."""

    stance = "default"

    def __init__(
        self, setup: Setup, entry: Any, outputs: dict[str, list[list[Tensor]]], check: RoundingCheck, compiler: Any
    ) -> None:
        super().__init__(setup, entry)
        self.outputs, self._check, self._compiler = outputs, check, compiler
        self.fault: WrongLayer | None = None

    def enter(self, function: Callable[[], RunResult]) -> RunResult:
        if self._compiler:
            vars(self.side.model)["forward"] = uncompiled(self.side.model)
        return super().enter(function)

    def _layer(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.fault or not self.outputs[name]:
            return forward(*args, **kwargs)
        result = (self._compiler(forward) if self._compiler else forward)(*args, **kwargs)
        expected = iter(self.outputs[name].pop(0))

        def judged(tensor: Tensor) -> Tensor:
            eager = next(expected)
            why = self._check.objection(tensor.detach(), eager)
            # When parts are compiled, the whole is known to be wrong, so less evidence is needed.
            if not why and self._compiler:
                gap = ratio(*gap_between(eager, tensor))
                if gap > 64 * FP32.roundoff + 2 * self._check.format.roundoff:
                    why = f"it differs by {gap:.1e} from the uncompiled layer, on the same input"
            if why and not self.fault:
                self.fault = WrongLayer(name, why)
            return eager.requires_grad_(tensor.requires_grad)

        return map_tensors(judged, result)
