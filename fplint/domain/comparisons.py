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
    has_nan: bool = False  # the reason is about NaN or infinity


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    text: str


@dataclass(frozen=True)
class Place:
    """Says where in one implementation something happens."""

    layer: str
    op: str = ""
    lines: tuple[SourceLine, ...] = ()  # the likeliest first
    backward: bool = False


@dataclass(frozen=True)
class Divergence:
    """Says where two implementations part."""

    a: Place
    b: Place
    pattern: str  # what the difference looks like there
    clues: tuple[str, ...] = ()  # constants and weights that only one side uses there
    agreed: tuple[Place, Place] | None = None  # the last value that both compute

    @property
    def layer(self) -> str:
        return self.b.layer or self.a.layer


@dataclass(frozen=True)
class WeightDifference:
    """Names a stored tensor that the other side does not hold, with its nearest counterpart if there is one."""

    a: str | None
    b: str | None
    pattern: str = ""


@dataclass(frozen=True)
class JudgedPart:
    """Names a part that could not be shown equal in FP64, so that only the size and pattern of its error count."""

    side: str
    layer: str
    why: str


@dataclass(frozen=True)
class Gap:
    mean: float
    largest: float


@dataclass(frozen=True)
class LogProbabilities:
    """Holds the gaps between two language models' log-probabilities of each next token."""

    tokens: int
    observed: Gap
    rounding: Gap | None  # what the two would show if they did the same maths; None without FP64 runs


@dataclass(frozen=True)
class Implementations:
    """Holds what running two implementations shows, beyond their results."""

    a: str
    b: str
    fp64_gap: float | None  # the largest relative L2 distance of a result; None if a side cannot run in FP64
    judged: tuple[JudgedPart, ...] = ()
    divergence: Divergence | None = None
    weights: tuple[WeightDifference, ...] = ()
    log_probabilities: LogProbabilities | None = None
    warnings: tuple[str, ...] = ()
    is_imprecise: bool = False  # the maths is the same, but a side errs far more than its format should


@dataclass(frozen=True)
class Comparison:
    entries: tuple[PairResult, ...]  # the worst first
    assumptions: tuple[str, ...]
    closeness: Closeness | None = None
    first: PairResult | None = None  # the earliest entry that is different
    implementations: Implementations | None = None

    @property
    def verdict(self) -> PairVerdict:
        return self.entries[0].verdict

    @property
    def explained_by(self) -> Format | None:
        formats = [entry.explained_by for entry in self.entries if entry.explained_by]
        return max(formats, key=lambda fmt: fmt.roundoff, default=None) if self.verdict == "rounding" else None

    @property
    def only_if(self) -> str | None:
        """Return the format that must have been used for "rounding" to be true, if nothing says that it was."""
        return self.entries[0].only_if

    @property
    def is_equivalent(self) -> bool:
        """Whether ordinary rounding explains the difference, with no assumption."""
        is_imprecise = self.implementations and self.implementations.is_imprecise and self.verdict != "identical"
        return self.verdict != "different" and not self.only_if and not is_imprecise

    @property
    def tolerance(self) -> Tolerance | None:
        """Return a tolerance that every entry passes, or None if it could hide a real difference."""
        if self.verdict == "different" or any(one.verdict == "rounding" and not one.tolerance for one in self.entries):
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
