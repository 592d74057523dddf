"""Refuse a model whose weights alone are too large, before they are made."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fplint.domain.errors import FplintError

BYTES_PER_WEIGHT = 8  # FP32, a cast copy, and one layer at a time in FP64
_LARGE = 300_000_000  # weights


class _IsLarge(BaseException):
    pass


def built_if_it_fits(name: str, build: Callable[[], Any]) -> Any:
    """Build the model, first without storage if it turns out large. A config's defaults may describe a 7B model."""
    count = 0

    def counting(module: nn.Module, key: str, weight: nn.Parameter | None) -> None:
        nonlocal count
        count += 0 if weight is None or weight.is_meta or nn.parameter.is_lazy(weight) else weight.numel()
        if count > _LARGE:
            raise _IsLarge

    with suppress(_IsLarge), register_module_parameter_registration_hook(counting):
        return build()
    on_meta = None
    with suppress(Exception), torch.device("meta"):  # Not all code runs without values.
        on_meta = build()
    if isinstance(on_meta, nn.Module):
        refuse_if_weights_too_large(name, on_meta)
    return build()


def refuse_if_weights_too_large(name: str, model: nn.Module) -> None:
    """Raise if the weights of this model, which is on the meta device, would not fit in memory."""
    count, memory = sum(weight.numel() for weight in model.parameters()), memory_of(torch.device("cpu"))
    if BYTES_PER_WEIGHT * count > memory:
        raise FplintError(
            f"{name} is too large to profile here: its {count / 1e9:.1f} billion weights need about "
            f"{BYTES_PER_WEIGHT * count / 1e9:.0f} GB, and this machine has {memory / 1e9:.0f} GB. "
            "Profile a smaller model of its family, or one of its blocks"
        )


def memory_of(device: torch.device) -> float:
    """Return the bytes that this process may use."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    if sys.platform == "win32":
        return 16e9
    import resource

    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with suppress(OSError, ValueError):  # a container's
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(each for each in limits if each > 0)])
