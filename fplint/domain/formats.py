"""Define the number formats. A new one is one entry."""

from dataclasses import dataclass

from fplint.domain.errors import FplintError


@dataclass(frozen=True)
class Format:
    name: str
    dtype: str  # the torch dtype that stores it
    bytes: int
    fraction_bits: int
    min_exponent: int  # of the least normal number
    max: float
    has_infinity: bool = True
    packed: int = 1  # values in those bytes

    @property
    def bits(self) -> int:
        return 8 * self.bytes // self.packed

    @property
    def is_integer(self) -> bool:
        return self.dtype.startswith("int")

    @property
    def epsilon(self) -> float:
        """Return the spacing just above 1."""
        return 2.0**-self.fraction_bits

    @property
    def roundoff(self) -> float:
        """Return the largest relative error of rounding a normal number to nearest."""
        return self.epsilon / 2

    @property
    def fineness(self) -> tuple[int, int]:
        """Return a key that orders formats by precision, and then by range."""
        return self.fraction_bits, -self.min_exponent

    @property
    def min_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def min_subnormal(self) -> float:
        return self.min_normal * self.epsilon


FP64 = Format("fp64", "float64", 8, 52, -1022, (2 - 2.0**-52) * 2.0**1023)
FP32 = Format("fp32", "float32", 4, 23, -126, (2 - 2.0**-23) * 2.0**127)
TF32 = Format("tf32", "float32", 4, 10, -126, (2 - 2.0**-10) * 2.0**127)
BF16 = Format("bf16", "bfloat16", 2, 7, -126, (2 - 2.0**-7) * 2.0**127)
FP16 = Format("fp16", "float16", 2, 10, -14, 65504.0)
E4M3 = Format("e4m3", "float8_e4m3fn", 1, 3, -6, 448.0, has_infinity=False)
E5M2 = Format("e5m2", "float8_e5m2", 1, 2, -14, 57344.0)

# These are of use only with a scale. An integer format is written as a float whose spacing is 1 throughout.
E2M1 = Format("e2m1", "float4_e2m1fn_x2", 1, 1, 0, 6.0, has_infinity=False, packed=2)
INT8 = Format("int8", "int8", 1, 6, 6, 127.0, has_infinity=False)
INT4 = Format("int4", "int4", 1, 2, 2, 7.0, has_infinity=False, packed=2)

FORMATS = {fmt.name: fmt for fmt in (FP64, FP32, TF32, BF16, FP16, E4M3, E5M2)}

# Reversed, so that "float32" means FP32 and not TF32.
_ALIASES = {fmt.dtype: fmt for fmt in reversed(FORMATS.values())} | {"fp8": E4M3}


def format_named(name: str) -> Format:
    """Return the format with this name, or the one that the torch dtype of this name holds."""
    key = name.strip().lower().removeprefix("torch.")
    found = FORMATS.get(key) or _ALIASES.get(key)
    if found is None:
        raise FplintError(f"unknown format {name!r}: choose from {', '.join(FORMATS)}")
    return found
