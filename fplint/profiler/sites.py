"""Where an op comes from: its module and the user's source line."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn

from fplint.profiler.usercode import origin
from fplint.runtime import private

T = TypeVar("T")


@dataclass(frozen=True)
class Site:
    layer: str
    file: str | None = None
    line: int | None = None
    backward: bool = False  # the op differentiates the one that this line issued


class Locator:
    """Follows a borrowed model through a run. It wraps each `forward`, since hooks miss a direct call of one."""

    def __init__(self, model: nn.Module) -> None:
        self._path: list[tuple[str, int | None]] = [("", None)]  # modules, and the backward op that entered each
        self._forward_sites: dict[int, Site] = {}
        self._boundary: FrameType | None = None
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                vars(module)["forward"] = self._tracked(module.forward, private.uncompiled_path(name))

    def _tracked(self, forward: Callable[..., Any], name: str) -> Callable[..., Any]:
        @wraps(forward)
        def tracked(*args: Any, **kwargs: Any) -> Any:
            self._path.append((name, private.running_backward_number()))
            try:
                return forward(*args, **kwargs)
            finally:
                self._path.pop()

        return tracked

    def run(self, function: Callable[[], T]) -> T:
        """Call the function. Whoever called this is never blamed for an op."""
        self._boundary = sys._getframe()
        try:
            return function()
        finally:
            self._boundary = None

    def site(self) -> Site:
        """The site of the op being dispatched."""
        differentiated = private.running_backward_number()
        # Checkpointing runs modules forward again in the midst of a backward op.
        if differentiated is not None and differentiated != self._path[-1][1]:
            return replace(self._forward_sites.get(differentiated, Site("")), backward=True)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._boundary and origin(frame.f_code.co_filename) == "machinery":
            frame = frame.f_back
        if frame is None or frame is self._boundary:
            site = Site(self._path[-1][0])
        else:
            site = Site(self._path[-1][0], frame.f_code.co_filename, frame.f_lineno)
        self._forward_sites.setdefault(private.latest_autograd_number(), site)
        return site
