"""These values say whether two results differ by a bug or by rounding."""

from dataclasses import dataclass
from typing import Literal

from fplint.domain.formats import Format

PairVerdict = Literal["identical", "rounding", "different"]
VERDICTS: tuple[PairVerdict, ...] = ("identical", "rounding", "different")  # from best to worst


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    a: float
    b: float
    ulps: float


@dataclass(frozen=True)
class Distance:
    """Says how far A is from B. Sizes leave out elements that are NaN or infinite on either side."""

    elements: int
    unequal: int
    relative: float  # the L2 norm of A - B over that of B
    largest: float
    unit: Format | None  # whose ULPs are counted; integers are counted in ones
    median_ulps: float
    largest_ulps: float
    bias: float  # the mean of |A| - |B| over the mean of |B|
    biased: bool  # more than chance would give
    worst: tuple[Element, ...]


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float


@dataclass(frozen=True)
class Closeness:
    """Holds each side's relative L2 error against a reference."""

    a: float
    b: float

    @property
    def closer(self) -> Literal["a", "b", "neither"]:
        return "a" if self.a < self.b else "b" if self.b < self.a else "neither"


@dataclass(frozen=True)
class PairResult:
    """Holds the verdict on one tensor, or one plain value, of the two results."""

    name: str
    verdict: PairVerdict
    reason: str
    explained_by: Format | None = None
    distance: Distance | None = None
    tolerance: Tolerance | None = None  # none where it would hide a real difference
    only_if: str | None = None  # the format that must have been used for "rounding" to be true
    dtypes: tuple[str, str] | None = None  # of A and B, where they differ


@dataclass(frozen=True)
class Comparison:
    entries: tuple[PairResult, ...]  # the worst first
    assumptions: tuple[str, ...]
    closeness: Closeness | None = None

    @property
    def verdict(self) -> PairVerdict:
        return self.entries[0].verdict

    @property
    def explained_by(self) -> Format | None:
        formats = [entry.explained_by for entry in self.entries if entry.explained_by]
        return max(formats, key=lambda fmt: fmt.roundoff) if self.verdict == "rounding" else None

    @property
    def only_if(self) -> str | None:
        """Return the format that must have been used for "rounding" to be true, if nothing says that it was."""
        return self.entries[0].only_if

    @property
    def tolerance(self) -> Tolerance | None:
        """Return a tolerance that every entry passes, or None if it could hide a real difference."""
        if self.verdict == "different" or self.only_if:
            return None
        each = [entry.tolerance or Tolerance(0.0, 0.0) for entry in self.entries]
        return Tolerance(max(one.rtol for one in each), max(one.atol for one in each))


@dataclass(frozen=True)
class Inaccuracy:
    """Describes an output that is further from its FP64 value than its computation excuses."""

    name: str
    precision: Format
    problem: str
    cause: str
    distance: Distance  # of the result, A, from FP64, B
