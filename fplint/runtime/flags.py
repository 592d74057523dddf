"""torch's process-wide precision flags: reading, saving and pinning them.

torch has an old API (`set_float32_matmul_precision`, `allow_tf32`) and a new one (`fp32_precision`), and the old
getters raise when the two disagree. So only what must change is written, and all of it is put back.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import torch

from fplint.domain.formats import TF32, Format

Flags = Mapping[str, str]

_backends: Any = torch.backends
_SETTINGS = {
    "matmul": _backends.cuda.matmul,
    "conv": _backends.cudnn.conv,
    "rnn": _backends.cudnn.rnn,
    "host matmul": _backends.mkldnn.matmul,
    "host conv": _backends.mkldnn.conv,
    "host rnn": _backends.mkldnn.rnn,
}
# CPUs with bf16 units use them for FP32 matmuls under "medium".
EXACT_CPU: Flags = {"host matmul": "ieee", "host conv": "ieee", "host rnn": "ieee"}


def allows_tf32(kind: Literal["matmul", "conv", "rnn"]) -> bool:
    """Whether the flags let CUDA use TF32 for this kind of op."""
    return bool(_SETTINGS[kind].fp32_precision == "tf32")


def flags_for(fmt: Format) -> Flags:
    """The flags under which every FP32 product is TF32, or else true FP32."""
    return {**dict.fromkeys(("matmul", "conv", "rnn"), "tf32" if fmt is TF32 else "ieee"), **EXACT_CPU}


def hold(wanted: Flags) -> bool:
    """Whether these flags are in force already."""
    return all(_means(_SETTINGS[name].fp32_precision) == value for name, value in wanted.items())


def _means(value: str) -> str:
    return "ieee" if value == "none" else value


def _old_style() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # the user has written a new-style flag
        return None


class _Snapshot:
    def __init__(self) -> None:
        self.old_style = _old_style()
        self.values = {name: setting.fp32_precision for name, setting in _SETTINGS.items()}

    def restore(self) -> None:
        if self.old_style and _old_style() != self.old_style:
            torch.set_float32_matmul_precision(self.old_style)
        for name, value in self.values.items():
            setting = _SETTINGS[name]
            if setting.fp32_precision != value:
                # A getter shows the inherited value, so go back to inheriting if that gives the same.
                setting.fp32_precision = "none"
                if setting.fp32_precision != value:
                    setting.fp32_precision = value


def write(wanted: Flags) -> None:
    """Set these flags, keeping the old matmul getter readable if it is now."""
    if "matmul" in wanted and not hold({"matmul": wanted["matmul"]}) and _old_style():
        torch.set_float32_matmul_precision("high" if wanted["matmul"] == "tf32" else "highest")
    for name, value in wanted.items():
        if _means(_SETTINGS[name].fp32_precision) != value:
            _SETTINGS[name].fp32_precision = value


@contextmanager
def saved_flags() -> Iterator[None]:
    """Put the precision flags back afterwards, whoever changed them through whichever API."""
    parents = {parent: parent.fp32_precision for parent in (_backends, _backends.cudnn)}
    cudnn_tf32 = _old_style_cudnn()
    before = _Snapshot()
    try:
        if before.old_style is None:  # the old setting can be read once no new one contradicts it
            with Pin({"matmul": "ieee", "host matmul": "ieee"}):
                before.old_style = _old_style()
        yield
    finally:
        for parent, value in parents.items():
            if parent.fp32_precision != value:
                parent.fp32_precision = value
        before.restore()
        if cudnn_tf32 is not None and _old_style_cudnn() != cudnn_tf32:
            _backends.cudnn.allow_tf32 = cudnn_tf32
            before.restore()


def _old_style_cudnn() -> bool | None:
    try:
        return bool(_backends.cudnn.allow_tf32)
    except RuntimeError:
        return None


class Pin:
    """Flags held for a while. Threads may release their pins in any order: the last one restores the user's flags."""

    _lock = threading.RLock()
    _held: "list[Pin]" = []  # noqa: RUF012

    def __init__(self, wanted: Flags) -> None:
        self._wanted = wanted

    def __enter__(self) -> None:
        with self._lock:
            self._before = _Snapshot()
            self._held.append(self)
            write(self._wanted)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self not in self._held:
                return
            place = self._held.index(self)
            del self._held[place]
            if place < len(self._held):
                self._held[place]._before = self._before
            else:
                self._before.restore()


@contextmanager
def exact_host() -> Iterator[None]:
    """FP32 matmuls and convolutions are true FP32 on the CPU and on CUDA, and autocast is off."""
    with saved_flags(), autocast_off():
        write(dict.fromkeys(_SETTINGS, "ieee"))
        yield


def autocast_off() -> AbstractContextManager[None]:
    return autocast_set(False)


@contextmanager
def autocast_set(enabled: bool) -> Iterator[None]:
    """For the CPU and CUDA alike. Not through torch.autocast, which refuses "cuda" on a machine that has none."""
    before = {device: torch.is_autocast_enabled(device) for device in ("cpu", "cuda")}
    try:
        for device in before:
            torch.set_autocast_enabled(device, enabled)
        yield
    finally:
        for device, value in before.items():
            torch.set_autocast_enabled(device, value)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Factories, and arithmetic on integers, take their dtype from here."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def tf32_in_effect() -> bool:
    """Whether an FP32 matmul on the CUDA device uses TF32 now. NVIDIA_TF32_OVERRIDE and old cards beat the flags."""
    if not torch.cuda.is_available():
        return False
    # TF32 rounds this value to 1, and small shapes may not use TF32 at all.
    values = torch.full((512, 512), 1 + 2.0**-12, dtype=torch.float32, device="cuda")
    with autocast_off():
        return bool((values @ torch.eye(512, dtype=torch.float32, device="cuda"))[0, 0] == 1)
