"""What one run shows at one place, before it is merged with the other runs' into a hazard."""

from dataclasses import dataclass

from fplint.domain.hazards import HazardKind
from fplint.ops.sites import Site


@dataclass(frozen=True)
class Seen:
    kind: HazardKind
    site: Site
    value: float
    message: str
    reason: str = ""  # a few words for the verdict, if this refuses the run however small its error
    source: str | None = None  # the layer that may cure it, if it is kept wide
    recipes: tuple[str, ...] = ()


def number(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.1e}"


def share(value: float) -> str:
    return f"{value:.0%}" if value >= 0.01 else "under 1%"
