"""The views of all layers at once: the heat map, and their ranges against the formats' limits."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from fplint.domain.formats import BF16, FP16
from fplint.domain.hazards import REQUIRED_HEADROOM
from fplint.domain.results import Layer, Profile
from fplint.report import profile_words as words
from fplint.report.html.axes import Logarithmic

# Where the heat map's shades end, as shares of the budget.
SHADES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_NAMES_ON_AXIS = 6


def shade(error: float, budget: float) -> str:
    """The class that colours it."""
    if not math.isfinite(error):
        return "overflow"
    return "over" if error > budget else f"shade{bisect_left(SHADES, error / budget)}"


def sensitivity_basis(profile: Profile) -> str:
    return "estimated" if profile.method == "adjoint" else "emulated"


def named_on_axis(layers: Sequence[Layer]) -> list[Sequence[Layer]]:
    """Stretches of equal length, each to be labelled with its first layer."""
    length = math.ceil(len(layers) / _NAMES_ON_AXIS)
    return [layers[start : start + length] for start in range(0, len(layers), length)]


@dataclass(frozen=True)
class Ranges:
    axis: Logarithmic
    limits: dict[float, str]


def ranges(layers: Sequence[Layer]) -> Ranges:
    """Always against fp16. The other formats share a range so wide that it is drawn only if a layer comes near it."""
    seen = [size for layer in layers for size in (layer.rms, layer.peak)]
    limits = {FP16.max: "fp16 overflows above 65,504", FP16.min_normal: "fp16 loses digits below 6.1e-5"}
    if any(size > 1e20 for size in seen):
        limits[BF16.max] = f"bf16, tf32 and fp32 overflow above {words.error(BF16.max)}"
    if any(0 < size < 1e-20 for size in seen):
        limits[BF16.min_normal] = f"bf16, tf32 and fp32 lose digits below {words.error(BF16.min_normal)}"
    return Ranges(Logarithmic.covering([*seen, 10 * max(limits), min(limits) / 10]), limits)


def fit(layer: Layer) -> str:
    """The class that colours its range."""
    if not layer.peak <= FP16.max:
        return "overflow"
    return "over" if layer.peak > FP16.max / REQUIRED_HEADROOM or 0 < layer.rms < FP16.min_normal else "fits"


def size(value: float) -> str:
    """As 0.042, 867, 65,256 or 3.1e9."""
    if 100 <= value < 1e6:
        return f"{value:,.0f}"
    return f"{value:.{3 if value >= 10 else 2}g}" if 0.01 <= value < 100 else words.error(value)
