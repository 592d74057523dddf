"""Keeping the user's code from writing a checkpoint, or deleting one, while fplint runs it.

Such writes go to a scratch folder, from which the code can read them back.
"""

import builtins
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import wraps
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from fplint.profiler.load.patches import Patches, nothing

_CHECKPOINT = re.compile(
    r"ckpt|checkpoint|weights|model|\.(pth?|safetensors|bin|pkl|pickle|np[yz]|h5|onnx|joblib)(\.|$)", re.IGNORECASE
)


class Stage(IntEnum):
    """How far the code has come, and so how much of what it writes is diverted."""

    IDLE = -1  # nothing: a library that was imported under the guard may keep its functions
    STARTED = 0  # what torch and safetensors save
    MODEL_BUILT = 1  # and files named like checkpoints, and binary files that exist
    MODEL_CALLED = 2  # and all files but text logs
    STOPPED = 3  # everything


class Guard:
    def __init__(self, scratch: Path) -> None:
        self._stage = Stage.STARTED
        self._scratch = scratch
        self._unguarded = ("/dev/", "/proc/", str(scratch), *_download_folders())
        self._diverted: dict[str, str] = {}

    def reach(self, stage: Stage) -> None:
        self._stage = max(self._stage, stage)

    def install(self, patches: Patches) -> None:
        for owner in (builtins, io):
            patches.set(owner, "open", self._opening(owner.open))
        patches.set(torch, "save", self._saving(torch.save, "f"))
        patches.set(torch.jit, "save", nothing)
        patches.set(torch.onnx, "export", nothing)
        patches.set(safetensors.torch, "serialize_file", self._saving(safetensors.serialize_file, "filename"))
        patches.set(safetensors.torch, "safe_open", self._reading(safetensors.safe_open))
        for name in ("stat", "lstat", "chmod", "utime", "listdir", "scandir"):
            patches.set(os, name, self._reading(getattr(os, name)))
        patches.set(os, "mkdir", self._making_folder(os.mkdir))
        for name in ("rename", "replace"):
            patches.set(os, name, self._moving(getattr(os, name)))
        for owner, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
            patches.set(owner, name, self._removing(getattr(owner, name)))
        hook = register_module_parameter_registration_hook(lambda *_: self.reach(Stage.MODEL_BUILT))
        patches.callback(hook.remove)
        patches.callback(self._stand_down)

    def _stand_down(self) -> None:
        self._stage = Stage.IDLE
        self._diverted.clear()

    def _protects(self, path: str, *, binary: bool) -> bool:
        if path.startswith(self._unguarded):
            return False
        is_log = not binary and Path(path).suffix not in (".json", ".yaml")  # those go with a checkpoint
        if self._stage >= (Stage.STOPPED if is_log else Stage.MODEL_CALLED):
            return True
        if path in self._diverted or str(Path(path).parent) in self._diverted:
            return True
        overwrites = binary and Path(path).is_file()
        return self._stage >= Stage.MODEL_BUILT and (overwrites or bool(_CHECKPOINT.search(Path(path).name)))

    def _divert(self, path: str) -> str:
        if path not in self._diverted:
            self._diverted[path] = str(self._scratch / f"{os.urandom(4).hex()}{Path(path).suffix}")
        return self._diverted[path]

    def _seen_as(self, file: Any) -> Any:
        return self._diverted.get(_absolute(file), file) if self._diverted else file

    def _opening(self, real: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(real)
        def guarded(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            path = _absolute(file)
            if path and set(mode) & set("wax+") and "opener" not in kwargs and self._protects(path, binary="b" in mode):
                keeps_contents = "w" not in mode and path not in self._diverted and Path(path).is_file()
                contents = Path(path).read_bytes() if keeps_contents else None
                self._divert(path)
                if contents is not None:
                    Path(self._diverted[path]).write_bytes(contents)
            return real(self._seen_as(file), mode, *args, **kwargs)

        return guarded

    def _saving(self, real: Callable[..., Any], keyword: str) -> Callable[..., Any]:
        @wraps(real)
        def guarded(value: Any = None, file: Any = None, *args: Any, **kwargs: Any) -> Any:
            value, file = kwargs.pop("obj", value), kwargs.pop(keyword, file)
            path = _absolute(file if isinstance(file, str | os.PathLike) else getattr(file, "name", None))
            is_temporary = path.startswith(str(self._scratch)) or type(file).__module__ == "tempfile"
            if not path or is_temporary or self._stage is Stage.IDLE:
                return real(value, file, *args, **kwargs)
            return None if self._stage is Stage.STOPPED else real(value, self._divert(path), *args, **kwargs)

        return guarded

    def _reading(self, real: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(real)
        def guarded(path: Any = ".", *args: Any, **kwargs: Any) -> Any:
            return real(self._seen_as(path), *args, **kwargs)

        return guarded

    def _making_folder(self, real: Callable[..., Any]) -> Callable[..., Any]:
        """An empty `checkpoint-500` is enough to break a resumed run."""

        @wraps(real)
        def guarded(path: Any, *args: Any, **kwargs: Any) -> None:
            name = _absolute(path)
            is_checkpoint = self._stage >= Stage.MODEL_CALLED and _CHECKPOINT.search(Path(name).name)
            is_inside_one = str(Path(name).parent) in self._diverted
            if (is_checkpoint or is_inside_one) and self._protects(name, binary=True) and not Path(name).exists():
                self._divert(name)
            real(self._seen_as(path), *args, **kwargs)

        return guarded

    def _moving(self, real: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(real)
        def guarded(src: Any, dst: Any, **kwargs: Any) -> None:
            source, target = _absolute(src), _absolute(dst)
            if source in self._diverted:
                self._diverted[target] = self._diverted.pop(source)
            elif self._protects(target, binary=False) or self._protects(source, binary=False):
                self._diverted[target] = self._divert(source)
                with suppress(OSError):
                    Path(self._diverted.pop(source)).hardlink_to(source)
            else:
                real(src, dst, **kwargs)

        return guarded

    def _removing(self, real: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(real)
        def guarded(path: Any, *args: Any, **kwargs: Any) -> None:
            name = _absolute(path)
            if self._diverted.pop(name, None):
                return
            inside = (str(Path(folder, file)) for folder, _, files in os.walk(name) for file in files)
            if kwargs.get("dir_fd") or not any(self._protects(file, binary=False) for file in (name, *inside)):
                real(path, *args, **kwargs)

        return guarded


def _download_folders() -> Iterator[str]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    named = filter(None, map(os.environ.get, ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")))
    return (f"{_absolute(folder)}{os.sep}" for folder in (cache / "huggingface", cache / "torch", *named))


def _absolute(file: Any) -> str:
    """The path that a name stands for, or "" for a descriptor or a buffer."""
    return os.path.abspath(os.fsdecode(file)) if isinstance(file, str | bytes | os.PathLike) else ""  # noqa: PTH100


@contextmanager
def files_guarded() -> Iterator[Guard]:
    with tempfile.TemporaryDirectory(prefix="fplint-") as scratch, Patches() as patches:
        guard = Guard(Path(scratch))
        guard.install(patches)
        yield guard
