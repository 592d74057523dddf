"""Find a 16-bit output whose spacing is nearly as large as its distance from the target."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fplint.domain import hazards as kinds
from fplint.numerics.rounding import format_of, spacing
from fplint.ops.calls import is_in_place
from fplint.ops.sites import Site
from fplint.runtime.emulate.halves import HALVES
from fplint.watcher.models import is_plain
from fplint.watcher.observers.base import Observation, TorchCall, elements, format_name

_DISTANCES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_DIFFERENCES = frozenset({"sub", "__sub__", "subtract"})
_SIZES = frozenset({"pow", "__pow__", "square", "abs", "norm", "linalg_norm", "linalg_vector_norm"})
_KEEPS_VALUES = frozenset({"float", "double", "to", "type", "type_as", "contiguous", "clone", "reshape", "flatten"})
_MUCH = 0.035  # of the squared error, from the last rounding alone: the spacing is then 2/3 of the distance
_FEWEST = 8


class Floors:
    def __init__(self) -> None:
        self._rounded: WeakKeyDictionary[torch.UntypedStorage, tuple[Site, torch.dtype]] = WeakKeyDictionary()
        self._differences: WeakKeyDictionary[torch.UntypedStorage, Observation] = WeakKeyDictionary()
        self._found: list[Observation] = []

    def after(self, call: TorchCall) -> None:
        result = call.result
        if not is_plain(result) or not result.requires_grad:
            return
        given = [each.untyped_storage() for each in call.operands]
        if call.name in _DISTANCES or call.name in _DIFFERENCES:
            if (floor := self._floor(call.operands[:2])) and call.name in _DISTANCES:
                self._found.append(floor)
            elif floor:
                self._differences[result.untyped_storage()] = floor
        elif given and given[0] in self._differences and (call.name in _SIZES or given[1:] == given[:1]):
            self._found.append(self._differences[given[0]])
        if call.name in _KEEPS_VALUES and given and given[0] in self._rounded:
            self._rounded[result.untyped_storage()] = self._rounded[given[0]]
        elif result.dtype in HALVES and (result.untyped_storage() not in given or is_in_place(call.name)):
            self.made(result, call.site)

    def made(self, tensor: Tensor, site: Site) -> None:
        self._rounded[tensor.untyped_storage()] = site, tensor.dtype

    def end_inspection(self) -> Iterator[Observation]:
        found, self._found = self._found, []
        self._rounded.clear()
        return iter(found)

    def _floor(self, pair: list[Tensor]) -> Observation | None:
        if len(pair) < 2 or pair[0].shape != pair[1].shape or pair[0].requires_grad == pair[1].requires_grad:
            return None
        output, target = pair if pair[0].requires_grad else pair[::-1]
        if output.untyped_storage() not in self._rounded or output.numel() < _FEWEST:
            return None
        site, dtype = self._rounded[output.untyped_storage()]
        values, targets = elements(output), elements(target)
        gaps = spacing(values, format_of(dtype))
        noise, error = float(gaps.square().mean()) / 12, float((values - targets).square().mean())
        if not noise >= _MUCH * error > 0:
            return None
        share = min(noise / error, 1)
        message = (
            f"this {format_name(dtype)} output has a spacing of {float(gaps.median()):.2g}, and is only "
            f"{error**0.5:.2g} from its target: its last rounding alone is {share:.0%} of the squared error"
        )
        return Observation(kinds.LOSS_FLOOR, site, noise / error, message)
