"""Find which stored tensors the two sides share, whatever their names, layouts, dtypes and fusions."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fplint.compare.implementations.checksums import checksum, chunks, contents, fusions, row_hashes
from fplint.compare.implementations.patterns import as_fp64, distance, pattern
from fplint.compare.implementations.runs import Stored
from fplint.compare.pair import held_in
from fplint.domain.comparisons import WeightDifference
from fplint.domain.formats import FP32, Format
from fplint.numerics.rounding import format_of

_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)  # from the finest
_SAMPLE = 256
_MOST_PARTS = 16
_NEAR = 0.05


@dataclass(frozen=True)
class SharedWeights:
    """Holds the keys of tensors that have the same values on both sides, once they are in `dtype`."""

    keys: tuple[list[str], list[str]]
    dtype: torch.dtype


class NearCopy(NamedTuple):
    """Holds a stored tensor of each side, or a part of a fused one, in the same layout."""

    keys: tuple[str, str]
    values: tuple[Tensor, Tensor]
    gap: float


@dataclass
class StoredValues:
    """Says how one side's stored tensors enter the FP64 run."""

    stored: Mapping[str, Stored]
    rounded: dict[str, torch.dtype] = field(default_factory=dict)  # as the other side stores them
    replaced: dict[str, Tensor] = field(default_factory=dict)  # by the other side's, which is a rounding away
    unshared: dict[str, None] = field(default_factory=dict)  # their own rounding may show in the results
    changed: set[str] = field(default_factory=set)  # the other side holds a near copy, so rounding is no excuse

    def values(self, key: str, tensor: Tensor) -> Tensor:
        if key in self.replaced:
            return self.replaced[key].to(tensor.device)
        return tensor.to(self.rounded.get(key, tensor.dtype))

    def unshared_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((key, self.stored[key].tensor) for key in list(self.unshared))


class Weights:
    """Matches the two sides' stored tensors: by name, then by their values, and last as near copies."""

    def __init__(self, a: Mapping[str, Stored], b: Mapping[str, Stored]) -> None:
        self.sides = StoredValues(a), StoredValues(b)
        self.groups: list[SharedWeights] = []
        self.pairs: list[NearCopy] = []  # counterparts that differ
        self._fused = list[str](), list[str]()  # of which only some rows may be shared
        self._upcast = [_upcast_from(a), _upcast_from(b)]
        if self._upcast[0] == self._upcast[1]:
            self._upcast = [None, None]
        for side in self.sides:
            side.unshared = {key: None for key, each in side.stored.items() if _is_matchable(each.tensor)}
        self._match_by_name()
        for dtype in _DTYPES:
            self._match_by_values(dtype)
        self._match_near_copies()

    def differences(self) -> list[WeightDifference]:
        """Return the stored tensors that the other side does not hold. Masks and the like are left out."""
        a, b = self.sides
        found: list[WeightDifference] = []
        for (ours, theirs), values, _ in self.pairs:
            x, y = (as_fp64(each).cpu() for each in values)
            described = pattern(x, y) if len(found) < 10 else f"they differ by {distance(x, y):.1e} of their size"
            found.append(WeightDifference(a.stored[ours].name, b.stored[theirs].name, described))
        for index, side in enumerate(self.sides):
            paired = {pair.keys[index] for pair in self.pairs}
            names = [side.stored[key].name for key, x in side.unshared_tensors() if key not in paired and is_weight(x)]
            found += [WeightDifference(None, name) if index else WeightDifference(name, None) for name in names]
        return found

    def _dtype(self, index: int, tensor: Tensor) -> torch.dtype:
        narrow = self._upcast[index]
        return narrow if narrow and tensor.dtype == torch.float32 and _fits(tensor, narrow) else tensor.dtype

    def _share(self, ours: list[str], theirs: list[str], dtype: torch.dtype) -> None:
        self.groups.append(SharedWeights((ours, theirs), dtype))
        for side, keys in zip(self.sides, (ours, theirs), strict=True):
            for key in keys:
                del side.unshared[key]
                tensor = side.stored[key].tensor
                if tensor.dtype != dtype and not _fits(tensor, dtype):
                    side.rounded[key] = dtype

    def _match_by_name(self) -> None:
        a, b = self.sides
        for key, x in a.unshared_tensors():
            y = b.stored[key].tensor if key in b.unshared else None
            if y is not None and x.shape == y.shape and x.dtype == y.dtype and x.equal(y.to(x.device)):
                self._share([key], [key], x.dtype)

    def _match_by_values(self, dtype: torch.dtype) -> None:
        """Match tensors that are equal in `dtype`, if one side stores them in it."""
        own = [
            {key: self._dtype(index, x) for key, x in side.unshared_tensors()} for index, side in enumerate(self.sides)
        ]
        fine = [[key for key, held in each.items() if held in _DTYPES[: _DTYPES.index(dtype) + 1]] for each in own]
        if not all(fine) or not any(dtype in each.values() for each in own):
            return
        sums = [
            {key: checksum(side.stored[key].tensor, dtype) for key in keys}
            for side, keys in zip(self.sides, fine, strict=True)
        ]

        def share(keys: list[list[str]]) -> None:
            is_free = all(key in side.unshared for side, each in zip(self.sides, keys, strict=True) for key in each)
            if all(keys) and is_free and any(own[index][key] == dtype for index in (0, 1) for key in keys[index]):
                self._share(keys[0], keys[1], dtype)

        equal: dict[Any, list[list[str]]] = defaultdict(lambda: [[], []])
        for index, side in enumerate(self.sides):
            for key, total in sums[index].items():
                equal[total, contents(side.stored[key].tensor, dtype) if total else None][index].append(key)
        for keys in equal.values():
            share(keys)
        for whole, split in ((0, 1), (1, 0)):
            parts = {key: total for key, total in sums[split].items() if total and key in self.sides[split].unshared}
            wanted = {key: total for key, total in sums[whole].items() if total and key in self.sides[whole].unshared}
            shapes = {key: self.sides[split].stored[key].tensor.shape for key in parts}
            for key, run in fusions(wanted, parts, shapes):
                share([[key], run] if whole == 0 else [run, [key]])
        left = [[key for key in keys if key in side.unshared] for side, keys in zip(self.sides, fine, strict=True)]
        if not all(left):
            return
        for keys in self._overlapping(left, dtype):
            share(keys)
            self._fused[0].extend(keys[0])
            self._fused[1].extend(keys[1])

    def _overlapping(self, left: list[list[str]], dtype: torch.dtype) -> list[list[list[str]]]:
        """Group each tensor with those of the other side that hold all its rows, as stacked or padded ones do."""
        lines = {(i, key): row_hashes(self.sides[i].stored[key].tensor, dtype) for i in (0, 1) for key in left[i]}
        owners = [{line: own for own, found in lines.items() if own[0] == i for line in chain(*found)} for i in (0, 1)]
        groups: list[set[tuple[int, str]]] = []
        for own, found in lines.items():
            theirs = owners[1 - own[0]]
            if held := next((each for each in found if each and each <= theirs.keys()), None):
                group = {own, *(theirs[line] for line in held)}
                groups = [
                    *(old for old in groups if not old & group),
                    group.union(*(old for old in groups if old & group)),
                ]
        return [[[key for key in left[i] if (i, key) in group] for i in (0, 1)] for group in groups]

    def _match_near_copies(self) -> None:
        for index in (0, 1):
            for copy in self._near_copies(index):
                wholes = [side.stored[key].tensor for side, key in zip(self.sides, copy.keys, strict=True)]
                if not any(map(is_weight, wholes)):
                    continue
                if not _within_rounding(*copy.values):
                    self.pairs.append(copy)
                elif wholes[0].numel() == wholes[1].numel():
                    self._replace(copy)
        paired = [{pair.keys[index] for pair in self.pairs} for index in (0, 1)]
        # A weight with no counterpart, such as an adapter's, may have been merged into the near copies.
        if all(key in paired[i] or not is_weight(x) for i in (0, 1) for key, x in self.sides[i].unshared_tensors()):
            for index, side in enumerate(self.sides):
                side.changed = {pair.keys[index] for pair in self.pairs if pair.gap < _NEAR}

    def _near_copies(self, index: int) -> Iterator[NearCopy]:
        """Yield for each tensor of a side the other's of the same name, or else the nearest in value."""
        ours, theirs = self.sides[index], self.sides[1 - index]
        paired = [{pair.keys[side] for pair in self.pairs} for side in (index, 1 - index)]
        keys = [key for key in (*theirs.unshared, *self._fused[1 - index]) if key not in paired[1]]
        by_shape: dict[Any, list[tuple[str, Tensor]]] = defaultdict(list)
        for key, x in ours.unshared_tensors():
            alike = by_shape[x.squeeze().shape, x.is_complex()]
            if key not in paired[0]:
                alike.append((key, x.detach().squeeze()))
        for (shape, is_complex), tensors in by_shape.items():
            others = ((key, theirs.stored[key].tensor.detach().squeeze()) for key in keys)
            views = [(key, view) for key, y in others if y.is_complex() == is_complex for view in _views(y, shape)]
            if not views or not tensors:
                continue
            samples, taken = torch.stack([_sample(view) for _, view in views]), set()
            for key, x in tensors:
                gaps = ((samples - _sample(x)).norm(dim=1) / _sample(x).norm()).nan_to_num(torch.inf).tolist()
                renamed, gap, place = min((views[place][0] != key, gap, place) for place, gap in enumerate(gaps))
                other, y = views[place]
                is_free = other in theirs.unshared or y.numel() < theirs.stored[other].tensor.numel()
                if place not in taken and is_free and not (renamed and gap > 0.5):
                    taken.add(place)
                    yield NearCopy((other, key), (y, x), gap) if index else NearCopy((key, other), (x, y), gap)

    def _replace(self, copy: NearCopy) -> None:
        """Give the side with the finer dtype the other's values."""
        index = int(held_in(copy.values[0]).roundoff >= held_in(copy.values[1]).roundoff)
        side, own, other = self.sides[index], copy.values[index], copy.values[1 - index]
        whole = side.stored[copy.keys[index]].tensor
        is_transposed = own.stride() != whole.squeeze().stride()
        side.replaced[copy.keys[index]] = (other.T if is_transposed else other).reshape(whole.shape)
        del self.sides[0].unshared[copy.keys[0]], self.sides[1].unshared[copy.keys[1]]
        self.groups.append(SharedWeights(([copy.keys[0]], [copy.keys[1]]), other.dtype))


def _views(tensor: Tensor, shape: torch.Size) -> Iterator[Tensor]:
    """Yield the tensor, its transpose, and the parts that may have been fused into it, if they have this shape."""
    for view in (tensor, tensor.T) if tensor.dim() == 2 else (tensor,):
        axes = [axis for axis in range(view.dim()) if view.dim() == len(shape) and view.size(axis) != shape[axis]]
        if view.shape == shape:
            yield view
        elif len(axes) == 1 and 1 < (size := shape[axes[0]]) < (total := view.size(axes[0])):
            starts = range(0, total - size + 1, math.gcd(size, total))
            yield from (view.narrow(axes[0], start, size) for start in starts if len(starts) <= _MOST_PARTS)


def stored_in(tensor: Tensor) -> Format:
    """Return the coarsest format that the values went through. A cast back to FP32 does not undo their rounding."""
    if tensor.dtype in _DTYPES[:2] and len(_sample(tensor).unique()) >= 8:
        dtypes = (dtype for dtype in _DTYPES[:0:-1] if _fits(tensor, dtype))
        return format_of(next(dtypes, tensor.dtype))
    return held_in(tensor)


def is_table(tensor: Tensor) -> bool:
    """Whether the tensor may hold sines and cosines."""
    return tensor.dim() > 1 and not tensor.requires_grad and 0.8 < float(as_fp64(tensor[:64]).abs().max()) < 1.5


def is_weight(tensor: Tensor) -> bool:
    """Whether the tensor looks learnt, and not like something that the other side could compute."""
    if isinstance(tensor, nn.Parameter):
        return True
    return tensor.dim() > 1 and tensor.numel() >= 64 and not is_table(tensor) and not is_integral(tensor)


def is_integral(tensor: Tensor) -> bool:
    """Whether the tensor holds only whole numbers and infinities, as a mask does, so that no dtype rounded it."""
    return all(x.round().equal(x) for x in map(as_fp64, chunks(tensor)))


def _is_matchable(tensor: Tensor) -> bool:
    return (tensor.dtype in _DTYPES or tensor.is_complex()) and tensor.numel() > 0


def _sample(tensor: Tensor) -> Tensor:
    places = torch.linspace(0, tensor.numel() - 1, min(_SAMPLE, tensor.numel()), dtype=torch.float64).long()
    return as_fp64(tensor.detach().take(places.to(tensor.device))).flatten().cpu()


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    return all(chunk.to(dtype).to(chunk.dtype).equal(chunk) for chunk in chunks(tensor))


def _upcast_from(stored: Mapping[str, Stored]) -> torch.dtype | None:
    """Return the 16-bit dtype that a side's FP32 matrices were loaded from, if most of them were."""
    matrices = [each.tensor for each in stored.values() if each.tensor.dtype == torch.float32]
    samples = [x for matrix in matrices if matrix.numel() >= 64 and len((x := _sample(matrix)).unique()) >= 16]
    fitting = (dtype for dtype in _DTYPES[:1:-1] if sum(_fits(x, dtype) for x in samples) > len(samples) / 2)
    return next(fitting, None)


def _within_rounding(x: Tensor, y: Tensor) -> bool:
    """Whether both could be roundings of one tensor. Two copies in the same 16-bit dtype would be equal."""
    formats = {held_in(x), held_in(y)}
    relative = 4 * FP32.roundoff + (sum(fmt.roundoff for fmt in formats) if len(formats) > 1 else 0)
    least = max(fmt.min_subnormal for fmt in formats)
    pairs = ((as_fp64(p), as_fp64(q.to(p.device))) for p, q in zip(chunks(x), chunks(y), strict=True))
    return all(bool(((p - q).abs() <= relative * p.abs() + least).all()) for p, q in pairs)
