"""A scheme is the precision of one layer's matmuls. A new one is one entry in `SCHEMES`."""

from dataclasses import dataclass
from typing import Any, Literal

from fplint.domain.errors import FplintError
from fplint.domain.formats import BF16, E4M3, FP16, FP32, FP64, TF32, Format, format_named


@dataclass(frozen=True)
class Operand:
    format: Format
    scaling: Literal["none", "per-tensor"] = "none"  # per-tensor scales the largest magnitude to the format's largest

    @property
    def is_scaled(self) -> bool:
        return self.scaling != "none"


@dataclass(frozen=True, eq=False)
class Scheme:
    """Gives the formats of a matmul. There is one instance of each, so schemes compare by identity."""

    name: str
    activation: Operand  # a matmul's left operand, or a convolution's input
    weight: Operand  # the other operand
    accumulator: Format
    result: Format  # also what holds the bias, and the operands before they are rounded

    @property
    def operands(self) -> tuple[Operand, Operand]:
        return self.activation, self.weight

    @property
    def coarsest(self) -> Format:
        """Return the operand format that decides the error."""
        return min((operand.format for operand in self.operands), key=lambda fmt: fmt.fineness)

    @property
    def multiplier(self) -> Format:
        """Return the format that the hardware multiplies in, which sets the speed. A narrower operand is converted."""
        return max((operand.format for operand in self.operands), key=lambda fmt: fmt.fineness)

    @property
    def is_quantised(self) -> bool:
        """Return whether each matmul converts its operands, since neither a dtype nor a flag selects the scheme."""
        return any(operand.format.dtype != self.result.dtype for operand in self.operands)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.name,)


def _plain(fmt: Format, accumulator: Format, result: Format) -> Scheme:
    return Scheme(fmt.name, Operand(fmt), Operand(fmt), accumulator, result)


IN_FP64 = _plain(FP64, FP64, FP64)  # what a layer that is written in FP64 runs in; no layer can be set to it
IN_FP32 = _plain(FP32, FP32, FP32)
IN_TF32 = _plain(TF32, FP32, FP32)
IN_BF16 = _plain(BF16, FP32, BF16)
IN_FP16 = _plain(FP16, FP32, FP16)

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        IN_FP32,
        IN_TF32,
        IN_BF16,
        IN_FP16,
        Scheme("e4m3", Operand(E4M3, "per-tensor"), Operand(E4M3, "per-tensor"), FP32, BF16),
    )
}


def scheme_of(fmt: Format) -> Scheme:
    """Return the scheme of a matmul that torch runs in this format."""
    return _unpickled(fmt.name)


def _unpickled(name: str) -> Scheme:
    return IN_FP64 if name == IN_FP64.name else SCHEMES[name]


def scheme_named(name: str) -> Scheme:
    """Return the scheme of this name, or the one for the format or dtype of this name."""
    key = name.strip().lower()
    scheme = SCHEMES.get(key) or SCHEMES.get(format_named(name).name)
    if scheme is None:
        raise FplintError(f"{key} is no candidate: choose from {', '.join(list(SCHEMES)[1:])}")
    return scheme
