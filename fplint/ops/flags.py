"""torch's process-wide precision flags: reading, saving and pinning them.

torch has an old API (`set_float32_matmul_precision`, `allow_tf32`) and a new one (`fp32_precision`), and the old
getters raise when the two disagree. So only what must change is written, and all of it is put back.
cuDNN's ops start in a state that cannot be written: TF32, unless their parent says otherwise. So they are steered
through the parent where they still follow it.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, Literal

import torch

from fplint.domain.errors import FplintError
from fplint.domain.formats import TF32, Format
from fplint.ops.patches import Patches
from fplint.ops.private import CUDNN_TF32_READERS, parent_precision, read_cudnn_tf32, running_backward_number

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
_ALL, _ALL_CUDA = parent_precision("generic"), parent_precision("cuda")
# CPUs with bf16 units use them for FP32 matmuls under "medium".
EXACT_CPU: Flags = {"host matmul": "ieee", "host conv": "ieee", "host rnn": "ieee"}


def allows_tf32(kind: Literal["matmul", "conv", "rnn"]) -> bool:
    """Whether the flags let CUDA use TF32 for this kind of op."""
    return bool(_SETTINGS[kind].fp32_precision == "tf32")


def allows_fp16_sums() -> bool:
    """Whether the flags let cuBLAS keep an fp16 matmul's running sum in fp16."""
    return bool(_SETTINGS["matmul"].allow_fp16_accumulation)


def flags_for(fmt: Format) -> Flags:
    """Return the flags under which every FP32 matmul is TF32, or else true FP32."""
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


def _set(setting: Any, value: str) -> None:
    if setting.fp32_precision != value:
        # A getter shows the inherited value, so go back to inheriting if that gives the same.
        setting.fp32_precision = "none"
        if setting.fp32_precision != value:
            setting.fp32_precision = value


class _Snapshot:
    def __init__(self) -> None:
        self.old_style = _old_style()
        self.parents = [(parent, parent.fp32_precision) for parent in (_ALL, _ALL_CUDA)]
        self.values = {name: setting.fp32_precision for name, setting in _SETTINGS.items()}

    def restore(self) -> None:
        for parent, value in self.parents:
            _set(parent, value)
        if self.old_style and _old_style() != self.old_style:
            torch.set_float32_matmul_precision(self.old_style)
            for name in ("matmul", "host matmul"):  # that call has cut them off from their parents
                _SETTINGS[name].fp32_precision = "none"
        for name, value in self.values.items():
            _set(_SETTINGS[name], value)


def write(wanted: Flags) -> None:
    """Set these flags, keeping the old matmul getter readable if it is now."""
    if "matmul" in wanted and not hold({"matmul": wanted["matmul"]}) and _old_style():
        torch.set_float32_matmul_precision("high" if wanted["matmul"] == "tf32" else "highest")
    if "conv" in wanted and not hold({"conv": wanted["conv"]}):
        wanted = {name: _means(setting.fp32_precision) for name, setting in _SETTINGS.items()} | dict(wanted)
        if wanted["conv"] == "ieee":
            _ALL_CUDA.fp32_precision = "ieee"
        else:  # a parent at "tf32" would overrule the user's `cudnn.allow_tf32 = False`
            _ALL.fp32_precision = _ALL_CUDA.fp32_precision = "none"
    for name, value in wanted.items():
        if _means(_SETTINGS[name].fp32_precision) != value:
            _SETTINGS[name].fp32_precision = value


@contextmanager
def saved_flags() -> Iterator[None]:
    """Put the precision flags back afterwards, whoever changed them through whichever API."""
    cudnn_tf32, before = _old_style_cudnn(), _Snapshot()
    try:
        if before.old_style is None:  # the old setting can be read once no new one contradicts it
            write({"matmul": "ieee", "host matmul": "ieee"})
            old_style = _old_style()
            before.restore()
            before.old_style = old_style
        with _saved_sum_flags():
            yield
    finally:
        before.restore()
        if cudnn_tf32 is not None and _old_style_cudnn() != cudnn_tf32:
            _backends.cudnn.allow_tf32 = cudnn_tf32
            before.restore()


@contextmanager
def _saved_sum_flags() -> Iterator[None]:
    """Put back the flags that let sums be kept in 16 bits."""
    matmul = _SETTINGS["matmul"]
    before = {"allow_fp16_accumulation": matmul.allow_fp16_accumulation}
    for name in ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction"):
        # torch 2.10 added a second part, which a plain bool resets.
        before[name] = getattr(matmul, name) if getattr(matmul, f"{name}_split_k", True) else (False, False)
    in_attention = _backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(matmul, name, value)
        _backends.cuda.allow_fp16_bf16_reduction_math_sdp(in_attention)


def _old_style_cudnn() -> bool | None:
    try:
        return read_cudnn_tf32()
    except RuntimeError:  # it disagrees with a new-style flag, which tells its value if those two agree
        return not allows_tf32("conv") if allows_tf32("conv") == allows_tf32("rnn") else None


class Pin:
    """Holds flags for one thread for a while.

    Threads that want the same flags run together, and the last to leave restores the user's. A thread that wants
    others waits for its turn, for up to `patience` seconds, and is then refused.
    """

    _turn = threading.Condition()
    _held: ClassVar[dict[int, list["Pin"]]] = {}  # by thread, innermost last
    _waiting: ClassVar[set[int]] = set()
    _users: ClassVar[_Snapshot]  # the flags before any pin

    def __init__(self, wanted: Flags, patience: float = 10.0) -> None:
        self._wanted, self._patience = wanted, patience

    def __enter__(self) -> None:
        with self._turn:
            self._thread = threading.get_ident()
            if not self._held:
                Pin._users = _Snapshot()
            # A thread of autograd's works for the one that called backward(), which waits for it.
            self._is_autograds = (
                threading.current_thread().name.startswith("Dummy") and running_backward_number() is not None
            )
            self._before = _Snapshot() if self._thread in self._held or self._is_autograds else self._users
            self._take_turn(self._before, self._wanted)
            self._held.setdefault(self._thread, []).append(self)

    def __exit__(self, *_: object) -> None:
        with self._turn:
            own = self._held.get(self._thread, [])
            if self not in own:
                return
            place = own.index(self)
            del own[place]
            if not own:
                del self._held[self._thread]
            if place < len(own):
                own[place]._before = self._before
            elif own or self._is_autograds:
                self._take_turn(self._before, {})
            elif not self._held:
                self._users.restore()
            self._turn.notify_all()

    def _take_turn(self, base: _Snapshot, wanted: Flags) -> None:
        """Set the flags, once no running thread relies on others."""
        if self._held.keys() - {self._thread} and not self._is_autograds:
            needed = {name: _means(value) for name, value in base.values.items()} | dict(wanted)
            self._waiting.add(self._thread)  # a thread that waits computes nothing, so two cannot block each other
            self._turn.notify_all()
            is_turn = self._turn.wait_for(lambda: self._held.keys() <= self._waiting or hold(needed), self._patience)
            self._waiting.remove(self._thread)
            if not is_turn:
                raise FplintError(
                    "another thread is running under other precision flags, and torch has one set for the whole "
                    "process. Let it finish first, or use a process for each `emulate` recipe or plan"
                )
            if hold(needed):
                return
        base.restore()
        write(wanted)


@contextmanager
def held_throughout(wanted: Flags) -> Iterator[None]:
    """Hold flags around code that may run for long, and may set flags itself. Another thread's are refused at once."""
    with Pin(wanted, patience=0), saved_flags():
        yield


@contextmanager
def exact_host() -> Iterator[None]:
    """Make FP32 matmuls and convolutions true FP32 on the CPU and on CUDA, and switch autocast off."""
    with held_throughout(dict.fromkeys(_SETTINGS, "ieee")), autocast_off(), Patches() as patches:
        # The old-style flag now disagrees, and would raise in a model that reads it, as `cudnn.flags()` does.
        for owner, name in CUDNN_TF32_READERS:
            patches.set(owner, name, lambda: allows_tf32("conv"))
        yield


@contextmanager
def switched(backend: Any, enabled: bool) -> Iterator[None]:
    """Switch torch.backends.mkldnn or cudnn. Their own `flags` contexts also reset the precision flags."""
    before, backend.enabled = backend.enabled, enabled
    try:
        yield
    finally:
        backend.enabled = before


def autocast_off() -> AbstractContextManager[None]:
    return autocast_set(False)


@contextmanager
def autocast_set(enabled: bool) -> Iterator[None]:
    """Switch autocast for the CPU and CUDA alike. torch.autocast refuses "cuda" on a machine that has none."""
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
    """Set the dtype that factories, and arithmetic on integers, give."""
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
