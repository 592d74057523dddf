"""What to type for a storage scheme: a library's optimizer that takes the same steps as the user's."""

from collections.abc import Mapping, Sequence
from typing import Any

from fplint.domain.formats import BF16, Format

_COLUMNS = 72
_VARIANTS = ("amsgrad", "maximize", "nesterov", "dampening")  # of torch's optimizers, which these libraries lack

# Each scheme's package, its module, and the argument that selects the scheme. HeavyBall always rounds stochastically.
_LIBRARIES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "stochastic": ("heavyball", "heavyball", {}),
    "ecc": ("heavyball", "heavyball", {"param_ecc": "bf16+8"}),
    "kahan": ("torch-optimi", "optimi", {"kahan_sum": True}),
}


def code_for(scheme: str, fmt: Format, optimizer: str, groups: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """Return the lines to type for a storage scheme, or none if no library is known."""
    cast = f"model = model.to(torch.{fmt.dtype})"
    if scheme == "nearest":
        return (f"{cast}  # and cast floating inputs likewise",)
    if fmt is not BF16 or scheme not in _LIBRARIES or any(group.get(key) for group in groups for key in _VARIANTS):
        return ()
    package, module, selection = _LIBRARIES[scheme]
    group = max(groups, key=lambda group: (group.get("lr") or 0, group.get("weight_decay") or 0))
    if (twin := _twin(module, optimizer, group)) is None:
        return ()
    name, settings = twin
    weights = "model.parameters()" if len(groups) == 1 else "your_param_groups"
    lines = [f"optimizer = {module}.{name}({weights}"]
    for key, value in (settings | selection).items():
        lines[-1] += ","
        if len(lines[-1] + (argument := f" {key}={_spelled(value)}")) > _COLUMNS:
            lines.append("   ")
        lines[-1] += argument
    return (f"import {module}  # pip install {package}", cast, *lines[:-1], lines[-1] + ")")


def _twin(module: str, optimizer: str, group: Mapping[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """Return the library's class and its settings. HeavyBall's weight decay is always decoupled."""
    decay = group.get("weight_decay")
    if optimizer in ("Adam", "AdamW") and "betas" in group:
        settings = {key: group.get(key, 0) for key in ("lr", "betas", "eps", "weight_decay")}
        if optimizer == "AdamW" or group.get("decoupled_weight_decay") or not decay:
            return "AdamW", settings
        return ("Adam", settings) if module == "optimi" else None
    if optimizer == "SGD" and "momentum" in group:
        if module == "optimi":
            return "SGD", {key: group.get(key, 0) for key in ("lr", "momentum", "weight_decay")}
        return None if decay else ("SGD", {"lr": group["lr"], "beta": group["momentum"]})
    return None


def _spelled(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_spelled, value))})"
    return f'"{value}"' if isinstance(value, str) else str(value) if isinstance(value, bool) else f"{float(value):g}"
