"""Read the precision that a script runs in today."""

from dataclasses import dataclass

import torch
from torch import nn

from fplint.ops import flags
from fplint.targets.weights import NARROW_NAMES


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype
    autocast: torch.dtype | None
    flag: str

    @classmethod
    def now(cls, model: nn.Module) -> "Precision":
        weights = max(model.parameters(), key=lambda weight: 0 if nn.parameter.is_lazy(weight) else weight.numel())
        return cls(weights.dtype, autocast_dtype(), _matmul_flag())

    @property
    def recipe(self) -> str | None:
        if self.weights in NARROW_NAMES:
            return NARROW_NAMES[self.weights]
        if self.weights != torch.float32:
            return None
        return f"autocast-{NARROW_NAMES[self.autocast]}" if self.autocast in NARROW_NAMES else self.flag

    def describe(self, *, scaler: bool) -> str:
        parts = [f"{str(self.weights).removeprefix('torch.')} weights"] if self.weights != torch.float32 else []
        parts += [f"autocast to {NARROW_NAMES[self.autocast]}" if self.autocast in NARROW_NAMES else "no autocast"]
        if scaler or torch.float16 in (self.autocast, self.weights):
            parts.append("a GradScaler" if scaler else "no GradScaler")
        return ", ".join([*parts, f'matmul precision "{self.flag}"'])


def autocast_dtype() -> torch.dtype | None:
    return next((torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)), None)


def _matmul_flag() -> str:
    if not flags.allows_tf32("matmul"):
        return "highest"
    return "medium" if flags.hold({"host matmul": "bf16"}) else "high"
