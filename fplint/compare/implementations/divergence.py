"""Find where two FP64 runs part.

A value is matched if the other side has one with its fingerprint. An unmatched value is harmless if it feeds a
matched one, as a step of another formula does. The first that is neither starts the divergence.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fplint.compare.implementations.graph import Fingerprint, Line, Value, is_activation

MOST_LINES = 5
EXACT = 1e-12


@dataclass(frozen=True)
class Keys:
    """Holds one number for each distinct fingerprint, and one for each of its rows."""

    totals: Tensor
    rows: Tensor
    owners: Tensor  # each row's place in `totals`
    places: list[int | None]  # each value's

    @classmethod
    def of(cls, values: list[Value]) -> "Keys":
        empty = torch.zeros(1, dtype=torch.float64)
        prints = {id(value.fingerprint): value.fingerprint for value in values if value.fingerprint}
        prints = prints or {0: Fingerprint(empty, empty)}
        l2, l1 = (torch.cat([getattr(each, n).flatten().cpu() for each in prints.values()]) for n in ("l2", "l1"))
        owners = torch.repeat_interleave(torch.tensor([each.l2.numel() for each in prints.values()]))
        squares, sizes = (l1.new_zeros(len(prints)).index_add_(0, owners, x) for x in (l2 * l2, l1))
        places = {key: place for place, key in enumerate(prints)}
        return cls(
            squares.sqrt() + sizes / 64, l2 + l1 / 8, owners, [places.get(id(value.fingerprint)) for value in values]
        )


def _nearest(keys: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Return the place in `known` of the number nearest each key, and their relative distance."""
    ordered, order = known.sort()
    above = torch.searchsorted(ordered, keys)
    places = torch.stack([(above - 1).clamp(min=0), above.clamp(max=len(known) - 1)])
    gaps, which = ((ordered[places] - keys).abs() / keys).nan_to_num(0).min(0)
    return order[places.gather(0, which[None])[0]], gaps


def partners(ours: Keys, theirs: Keys, tolerance: float) -> list[int | None]:
    """Return for each of our values the first value of theirs that has its fingerprint, or all of its rows."""
    found, gaps = _nearest(ours.totals, theirs.totals)
    is_matched = gaps <= tolerance
    if tolerance <= EXACT:  # or some row would match by chance
        rows, row_gaps = _nearest(ours.rows, theirs.rows)
        has_rows = torch.zeros_like(gaps).index_add_(0, ours.owners, (row_gaps > tolerance).double()) == 0
        by_rows = torch.zeros_like(found).scatter_reduce_(0, ours.owners, theirs.owners[rows], "amax")
        found, is_matched = found.where(is_matched, by_rows), is_matched | has_rows
    first = {place: index for index, place in reversed(list(enumerate(theirs.places)))}
    matches = found.where(is_matched & (ours.totals > 0), -1).tolist()
    return [None if place is None else first.get(matches[place]) for place in ours.places]


def drift(before: Keys, after: Keys) -> float:
    """Return how far the fingerprints of one side usually move between two runs."""
    if len(before.totals) == len(after.totals):
        gaps = ((after.totals - before.totals).abs() / before.totals).nan_to_num(0)
    else:
        gaps = _nearest(after.totals, before.totals)[1]
    moved = gaps[gaps > EXACT]
    return float(moved.quantile(0.9)) if len(moved) else 0.0


class Parting:
    """Holds one side's view of the divergence that leads to the values in `ends`."""

    def __init__(self, values: list[Value], keys: Keys, partners: list[int | None], ends: Iterable[int]) -> None:
        self.values, self.partners = values, partners
        totals = keys.totals.tolist()
        self._totals = [0.0 if place is None else totals[place] for place in keys.places]
        self._ends = sorted(ends)
        matched = (index for index, value in enumerate(values) if self._is_agreed(index) and value.is_float)
        # A choice, such as the next token, can agree though the scores behind it do not.
        self._harmless = self._ancestors(
            matched, lambda index: values[index].is_float or not is_activation(values[index].origin)
        )
        self.relevant = self._ancestors(self._ends, lambda _: True)

    def _is_agreed(self, index: int) -> bool:
        return self.partners[index] is not None and is_activation(self.values[index].origin)

    def _ancestors(self, starts: Iterable[int], is_entered: Callable[[int], bool]) -> set[int]:
        found = set(pending := list(starts))
        while pending:
            new = [
                parent for parent in self.values[pending.pop()].parents if parent not in found and is_entered(parent)
            ]
            found.update(new)
            pending += new
        return found

    @cached_property
    def divergent(self) -> list[int]:
        """The activations that lead to the difference and have no counterpart, in order."""
        suspects = (index for index in sorted(self.relevant - self._harmless) if self._totals[index])
        found = [index for index in suspects if is_activation(self.values[index].origin)]
        return [index for index in found if self.values[index].is_float] or found or self._ends[-1:]

    def region(self, end: int | None) -> list[int]:
        """Return the divergent values from the first up to `end`, which has a counterpart that differs."""
        divergent = set(self.divergent)
        if end is None:
            return self.divergent[:3]
        return sorted({self.divergent[0], *self._ancestors([end], divergent.__contains__)})

    def feeding(self, region: list[int]) -> list[int]:
        """Return the constants and weights that the region uses, and what they were made from, the nearest first."""
        found = self._ancestors(region, lambda index: not is_activation(self.values[index].origin))
        return sorted(found - set(region), reverse=True)

    def lead_in(self, region: list[int]) -> list[int]:
        """Return the views and copies before the region, since a fingerprint does not see a wrong order."""
        found = self._ancestors(
            region, lambda index: self.values[index].moves and is_activation(self.values[index].origin)
        )
        return sorted(found - set(region), reverse=True)

    def agreed_operands(self, index: int) -> list[int]:
        return [parent for parent in self.values[index].parents if self._is_agreed(parent)]

    def last_agreed(self) -> int | None:
        """Return the latest computed value that the divergence starts from and that the other side has too."""
        seen = self._ancestors(self.divergent[:1], lambda index: not self._is_agreed(index) or self.values[index].moves)
        parents = (parent for index in seen for parent in self.values[index].parents if parent not in seen)
        return max(parents, default=None)

    def lines(self, end: int | None) -> list[Line]:
        """Return the few lines that most likely hold the cause."""
        region = self.region(end)

        def own(indices: Iterable[int]) -> list[Line]:
            return list(dict.fromkeys(line for index in indices for line in self.values[index].lines[:1]))

        def callers(indices: Iterable[int]) -> Iterator[Line]:
            return (line for index in indices for line in self.values[index].lines[1:])

        # What also feeds a value that agrees is not the cause.
        unmatched = [
            index for index in self.feeding(region) if index not in self._harmless and self.partners[index] is None
        ]
        computed = own(index for index in unmatched if not self.values[index].moves)
        inside, before, agreed = own(region), own(self.lead_in(region)), self.last_agreed()
        ranked = [
            *inside[:3],
            *computed[:1],
            *before[:1],
            *[*callers(region)][:1],
            *inside,
            *computed[-1:],
            *computed,
            *before,
        ]
        ranked += [*own(unmatched), *callers(region), *own([] if agreed is None else [agreed])]
        return list(dict.fromkeys(ranked))[:MOST_LINES]
