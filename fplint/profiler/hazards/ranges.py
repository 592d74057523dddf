"""The range of every fp16 tensor in a real run: overflow, even if it is swallowed later, low headroom and underflow."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from fplint.domain.formats import FP16
from fplint.domain.hazards import REQUIRED_HEADROOM
from fplint.numerics.magnitudes import norm, peak
from fplint.ops.events import OpEvent
from fplint.ops.private import dispatch_modes_off, tree_leaves, tree_map
from fplint.ops.promotion import widened
from fplint.ops.sites import Site
from fplint.ops.table import MASK_VALUE, is_dense, is_draw

HIGH = FP16.max / REQUIRED_HEADROOM
_LOST_TO_UNDERFLOW = 0.01  # twenty times what fp16's rounding loses
STORED = "stored"  # in place of an op: a weight or buffer that the op takes
_POLES = frozenset({"log", "log2", "log10", "log1p", "div", "reciprocal", "rsqrt"})
_ENDS_MASK = ("softmax", "exp", "sigmoid", "attention")


@dataclass(frozen=True)
class Extreme:
    site: Site
    op: str
    value: float  # the largest magnitude that the result has, or should have; NaN if the op makes a NaN
    source: str | None = None  # the layer whose matmul last fed it
    lost: float = 0.0  # the relative error that underflow causes


@dataclass
class Ranges:
    peak: float = 0.0  # of all fp16 values up to the first overflow, masks aside
    overflow: Extreme | None = None  # the first, after which no value means anything
    first_nan: Extreme | None = None
    first_infinity: Extreme | None = None  # that is no overflow, such as log(0): the reference may have it too
    high: dict[Site, Extreme] = field(default_factory=dict)  # where values first come close to the limit
    highest: Extreme | None = None  # where they come closest
    underflows: dict[Site, Extreme] = field(default_factory=dict)

    @property
    def extremes(self) -> list[Extreme]:
        return [*([self.overflow] if self.overflow else []), *self.high.values()]


class RangeWatch:
    """Observes a real run."""

    def __init__(self, inputs: list[Tensor], stored: Iterable[tuple[Tensor, Tensor]]) -> None:
        """`stored` has each weight and buffer as it is in this run, and as it was before any cast."""
        self.found = Ranges()
        # A mask, and scores with one added, may overflow to -inf on their way to a softmax.
        self._masks = WeakSet(tensor.untyped_storage() for tensor in inputs if _is_mask(tensor))
        self._sources: WeakKeyDictionary[torch.UntypedStorage, tuple[int, str]] = WeakKeyDictionary()
        self._matmuls = 0
        halves = ((now, before) for now, before in stored if now.dtype == torch.float16 and is_dense(now))
        casts = ((now, before) for now, before in halves if not peak(now) <= HIGH)
        self._high_casts = {
            now.untyped_storage(): peak(before)
            for now, before in casts
            if not _is_mask(before) and peak(before) < math.inf
        }

    def __call__(self, event: OpEvent) -> None:
        if self.found.overflow or "empty" in event.name:
            return
        masked, source = self._follow(event)
        for tensor in event.operands:
            if size := self._high_casts.pop(tensor.untyped_storage(), None):
                self._note_high(Extreme(event.site, STORED, size, event.site.layer))
        # In any dtype, since autocast runs these in FP32 on operands that may have been rounded to 0.
        if event.name in _POLES and not self.found.first_infinity and not masked and event.result.isinf().any():
            self.found.first_infinity = Extreme(event.site, event.name, math.inf, source)
        # The statistics that a norm saves are fp16 only on a CPU.
        for place, result in enumerate(event.results[: 1 if "_norm" in event.name else None]):
            if result.dtype == torch.float16 and result.numel():
                self._inspect(event, place, masked, source)

    def _note_high(self, extreme: Extreme) -> None:
        if extreme.value > FP16.max:
            self.found.overflow = self.found.overflow or extreme
        else:
            self.found.high[extreme.site] = extreme
            self.found.peak = max(self.found.peak, extreme.value)

    def _follow(self, event: OpEvent) -> tuple[bool, str | None]:
        storages = [tensor.untyped_storage() for tensor in event.operands]
        masked = not any(word in event.name for word in _ENDS_MASK) and (
            any(storage in self._masks for storage in storages) or _makes_mask(event)
        )
        self._matmuls += event.scheme is not None
        fed = [self._sources[storage] for storage in storages if storage in self._sources]
        source = (self._matmuls, event.site.layer) if event.scheme else max(fed, default=None)
        for result in event.results:
            if masked and result.is_floating_point():
                self._masks.add(result.untyped_storage())
            if source:
                self._sources[result.untyped_storage()] = source
        return masked, source[1] if source else None

    def _inspect(self, event: OpEvent, place: int, masked: bool, source: str | None) -> None:
        site, name, found, result = event.site, event.name, self.found, event.results[place]
        if not math.isfinite(size := _size(result, masked)):
            # A NaN or an infinity may be meant, and be replaced later. The other elements still count.
            true = _in_fp32(event, place)
            size = _size(_finite(true), masked)
            if size > FP16.max:
                self._note_high(Extreme(site, name, size, source))
            elif not found.first_nan and result.isnan().any() and not _is_given_nan(event):
                found.first_nan = Extreme(site, name, math.nan, source)
        if found.overflow or site.backward or (not source and _makes_constant(event)):
            return  # the loss scaler sees to the range of the backward pass
        if size > max(found.peak, HIGH):
            found.highest = Extreme(site, name, size, source)
        found.peak = max(found.peak, size)
        if size > HIGH and size > (found.high[site].value if site in found.high else _arriving(event, masked)):
            self._note_high(Extreme(site, name, size, source))
        elif size < 16 * FP16.min_normal and not masked and site not in found.underflows:
            true = _in_fp32(event, place)
            lost = norm(result.float() - true) / (norm(true) or math.inf)
            if lost > _LOST_TO_UNDERFLOW:
                found.underflows[site] = Extreme(site, name, peak(true), source, lost)


def _arriving(event: OpEvent, masked: bool) -> float:
    """Return infinity if the op only passes on values that were high already, so that their first op is blamed."""
    halves = [arg for arg in tree_leaves(event.args) if isinstance(arg, Tensor) and arg.dtype == torch.float16]
    return math.inf if any(_size(_finite(tensor), masked) > HIGH for tensor in halves) else 0.0


def _size(tensor: Tensor, masked: bool) -> float:
    with dispatch_modes_off():  # the emulation has nothing to add, and would take longer than the ops
        return peak(tensor.clamp(min=0) if masked else tensor)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)


def _makes_mask(event: OpEvent) -> bool:
    """Whether a hugely negative constant is written or added, and not used as a bound or a scale."""
    scalars = [tensor.item() for tensor in event.operands if tensor.dim() == 0 and tensor.is_floating_point()]
    if not any(map(_is_mask_value, (*event.args, *event.kwargs.values(), *scalars))) or "clamp" in event.name:
        return False
    return event.name not in ("mul", "div") or _is_mask(event.result)


def _is_mask_value(value: Any) -> bool:
    return isinstance(value, int | float) and value <= MASK_VALUE


def _is_mask(tensor: Tensor) -> bool:
    """Whether it holds nothing but zeros and one hugely negative number."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided or not tensor.numel():
        return False
    least = tensor.min()
    return _is_mask_value(least.item()) and bool(((tensor == least) | (tensor == 0)).all())


def _makes_constant(event: OpEvent) -> bool:
    """Whether the op makes a constant such as `finfo(dtype).max`, which no input changes and needs no headroom."""
    return all(result.dim() == 0 for result in event.results) or not event.operands or "full" in event.name


def _is_given_nan(event: OpEvent) -> bool:
    return any(isinstance(arg, Tensor) and bool(arg.isnan().any()) for arg in tree_leaves(event.args))


def _in_fp32(event: OpEvent, place: int) -> Tensor:
    """Return what the op would have given without fp16's limits, from the same operands."""
    if is_draw(event.op):
        return event.results[place].float()

    def copied(value: Any) -> Any:  # the op may write into it
        return widened(value.clone() if isinstance(value, Tensor) else value, torch.float32)

    args, kwargs = tree_map(copied, (event.args, event.kwargs))
    results: list[Tensor] = [leaf for leaf in tree_leaves(event.op(*args, **kwargs)) if isinstance(leaf, Tensor)]
    return results[place].float()
