"""Where an op comes from: its module and the user's source line."""

import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, wraps
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from fplint.ops import private

T = TypeVar("T")

_OUTSIDE = ContextVar("outside", default="")


@cache
def code_owner(filename: str) -> Literal["machinery", "library", "user"]:
    """Say whose code a file holds. The machinery is fplint, torch and Python itself."""
    path = Path(filename)
    if filename.startswith(("<frozen", "<target>")) or any(path.is_relative_to(root) for root in _own_folders()):
        return "machinery"
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    return "machinery" if path.is_relative_to(sysconfig.get_path("stdlib")) else "user"


def _own_folders() -> tuple[Path, Path]:
    return Path(__file__).parents[1], Path(torch.__file__).parent


def calling_line(*, own: bool = False) -> tuple[str | None, int | None]:
    """Return the nearest line outside the machinery that led here. With `own`, the user's comes before a library's."""
    found: tuple[str | None, int | None] = None, None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        owner = code_owner(frame.f_code.co_filename)
        if owner == "user" or (owner == "library" and not found[0]):
            found = frame.f_code.co_filename, frame.f_lineno
            if owner == "user" or not own:
                break
        frame = frame.f_back
    return found


@dataclass(frozen=True)
class Site:
    layer: str
    file: str | None = None
    line: int | None = None
    backward: bool = False  # the op differentiates the one that this line issued
    column: int | None = field(default=None, compare=False)  # from 1; the ops of one line are still one site
    callers: tuple[tuple[str, int], ...] = field(default=(), compare=False)  # files and lines, the nearest first
    forward_op: str = field(default="", compare=False)  # that a backward op differentiates

    @property
    def source_line(self) -> "Site":
        """The line alone, in whichever layer and pass it runs. Where there is no line, the layer stands for it."""
        return Site("", self.file, self.line) if self.file else Site(self.layer)

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}" if self.file else repr(self.layer)


@contextmanager
def named_outside(name: str) -> Iterator[None]:
    """Give this name, in place of the root's, to the ops that run outside the model meanwhile."""
    token = _OUTSIDE.set(name)
    try:
        yield
    finally:
        _OUTSIDE.reset(token)


class Locator:
    """Follows an isolated model through a run. It wraps each `forward`, since hooks miss a direct call of one."""

    def __init__(self, model: nn.Module | None = None, *, callers: bool = False) -> None:
        self._callers = callers
        self._path: list[tuple[str, int | None]] = [("", None)]  # modules, and the backward op that entered each
        self._forward_sites: dict[int, Site] = {}
        self._known: dict[object, tuple[Site, CodeType]] = {}
        self._boundary: FrameType | None = None
        if model is not None:
            self.follow(model)

    def follow(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                vars(module)["forward"] = self._tracked(module.forward, private.uncompiled_path(name))

    @property
    def layer(self) -> str:
        return self._path[-1][0] if len(self._path) > 1 else _OUTSIDE.get()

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
        """Return the site of the op being dispatched."""
        differentiated = private.running_backward_number()
        # Checkpointing runs modules forward again in the midst of a backward op.
        if differentiated is not None and differentiated != self._path[-1][1]:
            site = replace(self._forward_sites.get(differentiated, Site("")), backward=True)
            # A custom function's `backward`, or a hook, has lines of its own.
            if frame := next(self._frames(sys._getframe(1), until=private.RUN_BACKWARD[1]), None):
                column = _column(frame.f_code, frame.f_lasti)
                return replace(site, file=frame.f_code.co_filename, line=frame.f_lineno, column=column, callers=())
            return replace(site, forward_op=private.differentiated_op())
        frames = self._frames(sys._getframe(1))
        if frame := next(frames, None):
            callers = tuple((each.f_code.co_filename, each.f_lineno) for each in frames) if self._callers else ()
            site = self._site_at(frame, callers)
        else:
            site = Site(self.layer)
        self._forward_sites.setdefault(private.latest_autograd_number(), site)
        return site

    def _site_at(self, frame: FrameType, callers: tuple[tuple[str, int], ...]) -> Site:
        code = frame.f_code
        key = (
            self.layer,
            id(code),
            frame.f_lasti,
            callers,
        )  # code is slow to hash, and is kept so that its id stays its own
        if key not in self._known:
            column = _column(code, frame.f_lasti)
            self._known[key] = Site(self.layer, code.co_filename, frame.f_lineno, column=column, callers=callers), code
        return self._known[key][0]

    def _frames(self, frame: FrameType | None, until: str = "") -> Iterator[FrameType]:
        while frame is not None and frame is not self._boundary and frame.f_code.co_name != until:
            if code_owner(frame.f_code.co_filename) != "machinery":
                yield frame
            frame = frame.f_back


@lru_cache(4096)
def _column(code: CodeType, instruction: int) -> int | None:
    line, _, start, _ = next(islice(code.co_positions(), instruction // 2, None))
    if line is None or start is None:
        return None
    before = linecache.getline(code.co_filename, line).encode()[:start]  # Python counts bytes, and editors characters
    return (len(before.decode(errors="ignore")) or start) + 1
