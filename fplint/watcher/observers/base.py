"""Define what the observers share: a torch call with its site, a few elements of a tensor, and a finding."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from fplint.domain.hazards import HazardKind
from fplint.numerics.rounding import format_of
from fplint.ops.sites import Site, calling_line
from fplint.watcher.models import is_plain

_ELEMENTS = 256
_STRIDE = 1_000_003  # a prime, so that the elements lie in all rows and columns


@dataclass
class TorchCall:
    function: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    layer: str | None  # None outside any module
    result: Any = None

    @cached_property
    def site(self) -> Site:
        # Outside a model the line that matters is the user's, and not their trainer's.
        return Site(self.layer or "", *calling_line(own=self.layer is None))

    @cached_property
    def operands(self) -> list[Tensor]:
        return [each for each in self.args if is_plain(each)]


@dataclass(frozen=True)
class Observation:
    kind: HazardKind
    site: Site
    value: float
    message: str
    runs_out: int | None = None


def elements(tensor: Tensor, shape: torch.Size | None = None) -> Tensor:
    """Return up to 256 elements in FP64, from the same places of any tensor that broadcasts to this shape."""
    tensor = tensor.detach() if shape is None or shape == tensor.shape else tensor.detach().expand(shape)
    return tensor.take(_places(tensor.numel(), tensor.device)).to("cpu", torch.float64)


@lru_cache(256)
def _places(count: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(min(count, _ELEMENTS), device=device) * _STRIDE % max(count, 1)


def format_name(dtype: torch.dtype) -> str:
    return format_of(dtype).name
