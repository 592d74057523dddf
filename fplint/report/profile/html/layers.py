"""Lay out the views of all layers at once: the heat map, and their ranges against the formats' limits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from fplint.domain.formats import BF16, FP16
from fplint.domain.hazards import REQUIRED_HEADROOM
from fplint.domain.results import Layer, Profile, Role
from fplint.report.profile import words
from fplint.report.profile.html.axes import Logarithmic

SHADED = Logarithmic(-4, 0)  # shares of the budget


@dataclass(frozen=True)
class Shade:
    kind: str  # a class in the style sheet
    percent: int = 0

    @classmethod
    def of(cls, share: float) -> "Shade":
        """Return the shade for a share from 0 to 1. Text on a strong shade has the opposite colour."""
        return cls("shade strong" if share > 0.795 else "shade", round(100 * share))


@dataclass(frozen=True)
class Limit:
    error: float
    name: str
    is_budget: bool = False


def limit(profile: Profile) -> Limit:
    """Return the error that shades go up to: the budget or, if a score replaces that, the plan's own error."""
    if profile.budget < math.inf:
        return Limit(profile.budget, "budget", is_budget=True)
    error = profile.outcome.error
    return Limit(error, "the plan's error") if 0 < error < math.inf else Limit(1.0, "100%")


def shade(error: float, budget: float) -> Shade:
    if not math.isfinite(error):
        return Shade("overflow")
    return Shade("over") if error > budget else Shade.of(SHADED.at(error / budget))


def sensitivity_basis(profile: Profile) -> str:
    return "estimated" if profile.method == "adjoint" else "emulated"


def by_role(profile: Profile) -> dict[Role, list[Mapping[str, float]]]:
    """Return each layer's sensitivities for each role in training. A first layer, say, has no input gradient."""
    layers = profile.layers
    roles = [role for role in get_args(Role) if any(role in layer.sensitivity_by_role for layer in layers)]
    return {role: [layer.sensitivity_by_role.get(role, {}) for layer in layers] for role in roles}


@dataclass(frozen=True)
class RangeChart:
    axis: Logarithmic
    limits: dict[str, float]


def ranges(layers: Sequence[Layer]) -> RangeChart:
    """Lay out the ranges against fp16's limits. Other formats' are so far out that they show only near a layer."""
    seen = [size for layer in layers for size in (layer.rms, layer.peak)]
    limits = {"fp16 max": FP16.max, "fp16 min": FP16.min_normal}
    if any(1e20 < size < math.inf for size in seen):
        limits["bf16 max"] = BF16.max
    if any(0 < size < 1e-20 for size in seen):
        limits["bf16 min"] = BF16.min_normal
    return RangeChart(Logarithmic.covering([*seen, *limits.values()]), limits)


def fit(layer: Layer) -> str:
    """Return the CSS class that colours the layer's range."""
    if not layer.peak <= FP16.max:
        return "overflow"
    return "over" if layer.peak > FP16.max / REQUIRED_HEADROOM or 0 < layer.rms < FP16.min_normal else "fits"


def size(value: float) -> str:
    """Format a magnitude as 0.042, 867, 65,256 or 3.1e9."""
    if 100 <= value < 1e6:
        return f"{value:,.0f}"
    return f"{value:.{3 if value >= 10 else 2}g}" if 0.01 <= value < 100 else words.error(value)
