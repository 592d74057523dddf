"""A plan: one recipe plus overrides for single layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Plan:
    recipe: str
    overrides: Mapping[str, str] = field(default_factory=dict)  # module path -> format name
    # What was measured when the plan was made; None in a plan written by hand.
    error: float | None = None
    speedup: float | None = None
    meets_budget: bool | None = None
    budget: float | None = None
    gpu: str | None = None
    # The model that it was made for: its class name, and a digest of its modules' paths and shapes.
    model: str | None = None
    fingerprint: str | None = None
