"""Describes what is known of a dtype, and where it was decided."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fplint.domain.formats import BF16, FP16, FP32, FP64, Format
from fplint.lint.source import SourceNode

FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = "float16", "bfloat16", "float32", "float64"
HALF = "half-precision"  # float16 or bfloat16, undecided which
FLOAT = "floating-point"  # of unknown width
INT, BOOL = "int", "bool"

HALVES = frozenset({FLOAT16, BFLOAT16, HALF})
FLOATS = HALVES | {FLOAT32, FLOAT64, FLOAT}

# An undecided half counts as the finer of the two, so that a claim about its resolution holds for both.
_FORMATS = {FLOAT16: FP16, BFLOAT16: BF16, HALF: FP16, FLOAT32: FP32, FLOAT64: FP64}

# The dtypes of torch and NumPy, by attribute name.
NAMED = {
    **dict.fromkeys(("float16", "half"), FLOAT16),
    "bfloat16": BFLOAT16,
    **dict.fromkeys(("float32", "float", "single"), FLOAT32),
    **dict.fromkeys(("float64", "double"), FLOAT64),
    **dict.fromkeys(("int", "long", "short", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"), INT),
    **dict.fromkeys(("bool", "bool_"), BOOL),
}
TENSOR_TYPES = {
    "HalfTensor": FLOAT16,
    "BFloat16Tensor": BFLOAT16,
    "FloatTensor": FLOAT32,
    "DoubleTensor": FLOAT64,
    "BoolTensor": BOOL,
    **dict.fromkeys(("LongTensor", "IntTensor", "ShortTensor", "ByteTensor"), INT),
}


_SPELLINGS = re.compile(
    r"(?:torch\.|amp_|pure_|mixed_)?(?:(bf16|bfloat16)|fp16|float16|half|16(?=-))(?:-mixed|-true|_mixed|_mix)?"
)


# How a dtype was decided. Each completes "... float16" in a finding's cause.
How = Literal[
    "made",
    "made in",
    "loaded in",
    "computed in",
    "cast to",
    "promoted to",
    "autocast to",
    "precision set to",
    "default dtype set to",
]


def spelled_half(text: str) -> str | None:
    """Returns the half dtype that an option's value stands for, such as "bf16" or "16-mixed"."""
    match = _SPELLINGS.fullmatch(text.lower())
    if match is None:
        return None
    return BFLOAT16 if match[1] else FLOAT16


@dataclass(eq=False)
class Seed:
    """A seed marks a dtype that no line of code decides, and that a scenario assumes."""

    origin: Literal["weights", "buffers", "input", "autocast", "guess"]  # "guess": the output of an unknown model
    under_autocast: bool = False


class DTypeInfo(NamedTuple):
    dtype: str
    site: SourceNode | None = None  # where it was decided
    how: How = "made"
    assumed: bool = False  # only torch's default, which code elsewhere may change
    guard: object = None  # the `Context.guard` under which it was named
    seed: Seed | None = None

    @property
    def is_half(self) -> bool:
        return self.dtype in HALVES

    @property
    def format(self) -> Format:
        return _FORMATS[self.dtype]

    @property
    def exact_integers(self) -> int:
        """Returns the limit up to which every whole number is representable."""
        return int(1 / self.format.roundoff)

    @property
    def lost_fraction(self) -> str:
        """Returns a fraction, such as "1/512". Adding less than that share of a value never changes it."""
        return f"1/{2 * self.exact_integers}"

    def at(self, site: SourceNode | None, how: How) -> "DTypeInfo":
        return DTypeInfo(self.dtype, site, how, self.assumed, self.guard, self.seed)


SOME_FLOAT = DTypeInfo(FLOAT)
WIDE_FLOAT = DTypeInfo(FLOAT, how="promoted to")  # of unknown width, but the code has made it float32 somewhere
INTEGER = DTypeInfo(INT)
BOOLEAN = DTypeInfo(BOOL)
DEFAULT_FLOAT = DTypeInfo(FLOAT32, assumed=True)
DOUBLE = DTypeInfo(FLOAT64)

_RANK = {BOOL: 0, INT: 1, FLOAT16: 2, BFLOAT16: 2, HALF: 2, FLOAT32: 3, FLOAT: 4, FLOAT64: 5}


def promote(a: DTypeInfo | None, b: DTypeInfo | None) -> DTypeInfo | None:
    """Returns the dtype of an operation on two tensors with dimensions."""
    if a is None or b is None:
        known = a or b
        if known is None or known.dtype not in FLOATS:
            return None
        if known.dtype == FLOAT64:
            return known
        return WIDE_FLOAT if is_wide(known) else SOME_FLOAT
    if {a.dtype, b.dtype} == {FLOAT16, BFLOAT16}:
        return DTypeInfo(FLOAT32)
    if a.dtype == b.dtype and b.seed and b.seed.origin == "buffers":
        return b  # buffers are half precision in fewer cases than weights, and the result depends on both
    if FLOAT in (a.dtype, b.dtype) and FLOAT64 not in (a.dtype, b.dtype) and (is_wide(a) or is_wide(b)):
        return WIDE_FLOAT
    return b if _RANK[b.dtype] > _RANK[a.dtype] else a


def is_wide(precision: DTypeInfo) -> bool:
    return precision is WIDE_FLOAT or precision.dtype in (FLOAT32, FLOAT64)


def either(a: DTypeInfo | None, b: DTypeInfo | None) -> DTypeInfo | None:
    """Returns what holds whichever of the two it is."""
    if a is None or b is None:
        return None
    if a.dtype == b.dtype:
        return a
    if a.is_half and b.is_half:
        return a._replace(dtype=HALF)
    if a.dtype not in FLOATS or b.dtype not in FLOATS:
        return None
    return WIDE_FLOAT if is_wide(a) or is_wide(b) else SOME_FLOAT
