"""Find where two FP64 runs part.

A value is matched if the other side has one with its fingerprint. An unmatched value is harmless if it feeds a
matched one, as a step of another formula does. The first that is neither starts the divergence.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from fplint.compare.implementations.graph import QUANTISED, FileLine, Value, ValueGraph, is_activation

MOST_LINES = 5


@dataclass(frozen=True)
class OperandClues:
    """Says how the operands of the first divergent ops compare with those of the other side's."""

    reordered: list[int]  # the other side has them in another order
    lacking: list[int]  # the other side does not use them there
    arguments: bool  # it uses other weights or numbers there, which a caller may have passed
    constants: bool  # it uses other tables


def _is_choice(value: Value) -> bool:
    """Whether the value holds integers or booleans that were computed from activations, as an argmax does."""
    return not value.is_float and is_activation(value.origin) and not value.origin & QUANTISED


def _partners(ours: ValueGraph, theirs: ValueGraph, tolerance: float) -> list[int | None]:
    """Return for each of our values the first value of theirs that has its fingerprint."""
    matches = ours.fingerprints.matches(theirs.fingerprints, tolerance)
    first = {value.fingerprint: index for index, value in reversed([*enumerate(theirs.values)])}
    return [None if value.fingerprint is None else first.get(matches[value.fingerprint]) for value in ours.values]


class Mismatch:
    """Finds the values of one side that have no counterpart, and that lead to the differing results in `ends`."""

    def __init__(self, ours: ValueGraph, theirs: ValueGraph, tolerance: float, ends: Iterable[int]) -> None:
        values = self.values = ours.values
        self.partners = _partners(ours, theirs, tolerance)
        self._totals = [
            0.0 if each.fingerprint is None else ours.fingerprints.totals[each.fingerprint] for each in values
        ]
        self._ends = sorted(ends)
        # A gradient can agree though the activations that it is computed from do not.
        earlier = range(max(self._ends, default=0) + 1)
        matched = (index for index in earlier if self._is_agreed(index))
        # A choice, such as the next token, can agree though the scores behind it do not.
        self._harmless = self._ancestors(matched, lambda index: not _is_choice(values[index]))
        self.relevant = self._ancestors(self._ends, lambda _: True)

    def _is_agreed(self, index: int) -> bool:
        value = self.values[index]
        return self.partners[index] is not None and value.is_float and is_activation(value.origin)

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
        found: dict[int, None] = {}
        for index in sorted(self.relevant - self._harmless):
            value = self.values[index]
            is_new = not value.rearranges or any(p in found and self.values[p].is_float for p in value.parents)
            if self._totals[index] and is_activation(value.origin) and is_new:
                found[index] = None
        floats = [index for index in found if self.values[index].is_float]
        return floats or [*found] or self._ends[-1:]

    @cached_property
    def computed(self) -> list[int]:
        """The divergent values that are not just another one rearranged."""
        found = ((index, self.values[index]) for index in self.divergent)
        computed = [index for index, value in found if not value.rearranges or value.op in ("cat", "stack")]
        return computed or self.divergent

    def region(self, end: int | None) -> list[int]:
        """Return the divergent values from the first up to `end`, which has a counterpart that differs."""
        ends = self.computed[:3] if end is None else [end]
        return sorted({*self.divergent[:1], *self._ancestors(ends, set(self.divergent).__contains__)})

    def feeding(self, region: list[int]) -> list[int]:
        """Return the constants and weights that the region uses, and what they were made from, the nearest first."""
        found = self._ancestors(region, lambda index: not is_activation(self.values[index].origin))
        return sorted(found - set(region), reverse=True)

    def operands(self, region: list[int]) -> list[int]:
        """Return the activations from which the region starts."""
        divergent = set(self.divergent)
        parents = (parent for index in region for parent in self.values[index].parents if parent not in divergent)
        return [index for index in dict.fromkeys(parents) if is_activation(self.values[index].origin)]

    def last_agreed(self) -> int | None:
        """Return the latest computed value that the divergence starts from and that the other side has too."""
        seen = self._ancestors(
            self.divergent[:1], lambda index: not self._is_agreed(index) or self.values[index].rearranges
        )
        parents = (parent for index in seen for parent in self.values[index].parents if parent not in seen)
        return max(parents, default=None)

    def lines(self, region: list[int], operand_clues: OperandClues) -> list[FileLine]:
        """Return the few lines that most likely hold the cause."""

        def own(indices: Iterable[int]) -> list[FileLine]:
            return list(dict.fromkeys(line for index in indices for line in self.values[index].lines[:1]))

        def beside(indices: Iterable[int]) -> list[FileLine]:
            return [line for line in own(indices) if line not in inside]

        inside = own(region)
        # What also feeds a value that agrees is not the cause.
        constants = [index for index in self.feeding(region) if index not in self._harmless]
        computed = beside(
            index for index in constants if not self.values[index].moves or self.values[index].op == "clone"
        )
        # A fingerprint does not see a wrong order, or a step that was left out, until a later op.
        reordered, lacking = (
            beside(self._history(operand_clues.reordered)),
            beside(self._history(operand_clues.lacking)),
        )
        callers = [line for index in region for line in self.values[index].lines[1:]]
        ranked = [*inside[:1], *computed[:3], *callers[:1]] if operand_clues.constants else []
        ranked += [*inside[:2], *reordered[:2]]
        if operand_clues.arguments:
            ranked += callers[:1]
        ranked += computed[: 1 if reordered or lacking else 3]
        ranked += [*lacking[:1], *inside[2:3]]
        ranked += [*computed[-1:], *lacking[1:2], *inside, *reordered[:4], *computed, *callers[:1], *beside(constants)]
        ranked += [*lacking[:4], *beside(self._history(self.operands(region)))[:2]]
        return list(dict.fromkeys(ranked))[:MOST_LINES]

    def _history(self, starts: list[int]) -> list[int]:
        """Return these values and the activations that they were made from, by how many lines back they are."""
        found = dict.fromkeys(starts, 0)
        for index in range(max(starts, default=-1), -1, -1):
            if found.get(index, MOST_LINES) >= MOST_LINES:
                continue
            for parent in self.values[index].parents:
                if is_activation(self.values[parent].origin):
                    steps = found[index] + (self.values[parent].lines[:1] != self.values[index].lines[:1])
                    found[parent] = min(steps, found.get(parent, steps))
        return sorted(found, key=lambda index: (found[index], -index))
