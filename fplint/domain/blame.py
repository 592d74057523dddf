"""Where a run's error comes from, line by line, and what repairs it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    file: str
    line: int


@dataclass(frozen=True)
class Line:
    file: str | None  # None where only torch's own modules ran, as in a bare Sequential
    line: int | None
    layer: str  # the one in which the line loses most
    share: float  # of the error. It is negative where the line's rounding undoes another's
    reason: str  # a clause
    layers: int = 1  # how many layers it loses in
    callers: tuple[Place, ...] = ()  # where only some calls lose, the lines that make those


@dataclass(frozen=True)
class Repair:
    lines: tuple[Place, ...]
    error: float  # measured, with these lines computed wide
    edit: str  # a sentence
    tensors: tuple[str, ...] = ()  # the parameters and buffers that were left unrounded


@dataclass(frozen=True)
class Blame:
    error: float
    of: str  # what the lines have a share of, such as "error" or "NaN or infinity"
    lines: tuple[Line, ...]  # largest first. Empty where the shares cannot be trusted
    total: float  # the sum of all lines' shares, which is near 1 if they can be trusted
    notes: tuple[str, ...] = ()  # sentences on what magnifies the error, or why there are no lines
    repair: Repair | None = None  # that brings the run within budget
    closest: Repair | None = None  # where the run misses the budget and no repair was found, the best that was tried
