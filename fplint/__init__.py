"""A precision linter and profiler for PyTorch."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Loaded on first use, so that the linter never pays for torch.
_EXPORTS = {
    "FplintError": "fplint.domain.errors",
    "Plan": "fplint.domain.plans",
    "Report": "fplint.api.profiling",
    "apply": "fplint.runtime.apply",
    "emulate": "fplint.runtime.emulate",
    "profile": "fplint.api.profiling",
    "undo": "fplint.runtime.apply",
    "watch": "fplint.api.watching",
}
_SUBMODULES = ("numerics", "testing")

__all__ = ["FplintError", "Plan", "Report", "apply", "compare", "emulate", "profile", "undo", "watch"]


def __getattr__(name: str) -> Any:
    if name in _EXPORTS:
        return getattr(import_module(_EXPORTS[name]), name)
    if name in _SUBMODULES or name == "compare":  # a package that can be called
        return import_module(f"fplint.{name}")
    raise AttributeError(f"module 'fplint' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
