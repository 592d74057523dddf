"""On a machine without a GPU, code written for CUDA takes its CUDA branches and computes on the CPU."""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.flop_counter  # Imported later, it would take this for a CUDA build and warn about Triton.
from torch.overrides import TorchFunctionMode

from fplint.ops import private
from fplint.ops.calls import function_name
from fplint.ops.patches import Patches, nothing

_really_available = torch.cuda.is_available
_CPU = torch.device("cpu")
_GPUS = ("cuda", "mps")  # Apple's GPU is avoided too, since it has no FP64
_MEMORY = 80 * 2**30
_CARD = SimpleNamespace(
    name="CPU standing in for a GPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=108, uuid=""
)
_ANSWERS: dict[str, Any] = {
    "current_device": 0,
    "get_device_name": _CARD.name,
    "get_device_capability": (_CARD.major, _CARD.minor),
    "get_device_properties": _CARD,
    "is_bf16_supported": True,
    "is_tf32_supported": True,
    "is_current_stream_capturing": False,
    "mem_get_info": (_MEMORY, _MEMORY),
    "memory_stats": defaultdict(int),
    "memory_summary": "",
    "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    "get_rng_state_all": [],
    **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
    **dict.fromkeys(("init", "set_device", "synchronize", "empty_cache", "ipc_collect", "set_stream")),
    **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated", "set_per_process_memory_fraction")),
    **dict.fromkeys(("set_rng_state", "set_rng_state_all")),
}
_TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def has_cuda() -> bool:
    """Return whether there really is a GPU, whatever `torch.cuda.is_available` has been made to say."""
    return _really_available()


@contextmanager
def cuda_on_cpu() -> Iterator[None]:
    if has_cuda():
        yield
        return
    with Patches() as patches, _OnCpu():
        _answer_queries(patches)
        _redirect_objects(patches)
        _follow_into_threads(patches)
        yield


def _on_cpu(device: Any) -> Any:
    if isinstance(device, torch.device):
        return _CPU if device.type in _GPUS else device
    is_gpu = type(device) is int or (isinstance(device, str) and device.partition(":")[0] in _GPUS)
    return _CPU if is_gpu else device


class _OnCpu(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function_name(func)
        if name in ("cuda", "pin_memory", "record_stream"):
            return args[0]
        if name in ("to", "_parse_to"):
            args = tuple(map(_on_cpu, args))
        elif name == "type":
            args = tuple(arg.replace(".cuda.", ".") if isinstance(arg, str) else arg for arg in args)
        if "device" in kwargs and func is not torch.device:
            kwargs = {**kwargs, "device": _on_cpu(kwargs["device"])}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)


def _answer_queries(patches: Patches) -> None:
    for name, answer in _ANSWERS.items():
        for owner in (torch.cuda, torch.cuda.random, torch.cuda.memory):
            if hasattr(owner, name):
                patches.set(owner, name, _always(answer))
    patches.set(torch.cuda, "is_available", _pretending(True, _really_available))
    patches.set(torch.cuda, "device_count", _pretending(1, torch.cuda.device_count))
    patches.set(torch.version, "cuda", torch.version.cuda or "12.8")
    for name, answer in (("is_available", True), ("current_accelerator", torch.device("cuda")), ("device_count", 1)):
        patches.set(torch.accelerator, name, _pretending(answer, getattr(torch.accelerator, name)))
    for name in ("synchronize", "set_device_index"):
        patches.set(torch.accelerator, name, nothing)
    for name in ("range_push", "range_pop", "mark"):
        patches.set(torch.cuda.nvtx, name, nothing)


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def _pretending(answer: Any, truth: Callable[..., Any]) -> Callable[..., Any]:
    """Return a query that gives the user's code `answer`, and torch and fplint the truth.

    Autocast and GradScaler get `answer` too, or they would switch themselves off.
    """

    def query(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.partition(".")[0] in ("torch", "fplint") and caller != "torch.cuda.amp.common":
            return truth(*args, **kwargs)
        return answer

    return query


def _redirect_objects(patches: Patches) -> None:
    """Send to the CPU whatever takes a device without passing through a torch function mode."""
    generator, load, set_type = torch.Generator, torch.load, torch.set_default_tensor_type

    class AnyGenerator(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, generator)

        def __call__(cls, device: Any = "cpu") -> torch.Generator:
            return generator(_on_cpu(device))

    def load_on_cpu(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return load(f, "cpu", *args, **kwargs)

    patches.set(torch, "Generator", AnyGenerator("Generator", (), {}))
    patches.set(torch, "load", load_on_cpu)
    patches.set(torch, "set_default_tensor_type", lambda t: set_type(t.replace(".cuda.", ".") if type(t) is str else t))
    owner, method = private.default_device_hook()
    set_default = getattr(owner, method)
    patches.set(owner, method, lambda self, device: set_default(self, _on_cpu(device)))
    for name in _TENSOR_TYPES:
        patches.set(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    patches.set(torch.cuda, "Event", _FakeEvent)
    for name in ("Stream", "current_stream", "default_stream"):
        patches.set(torch.cuda, name, _FakeStream)
    for name in ("device", "stream"):
        patches.set(torch.cuda, name, _FakeScope)


def _follow_into_threads(patches: Patches) -> None:
    """Enter the mode in new threads too. A mode belongs to one thread, and prefetchers move batches in another."""
    start = threading.Thread.start

    def start_redirected(thread: threading.Thread) -> None:
        run = thread.run

        def run_redirected() -> None:
            with _OnCpu():
                run()

        vars(thread)["run"] = run_redirected
        start(thread)

    patches.set(threading.Thread, "start", start_redirected)


class _FakeScope(nullcontext[None]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


class _FakeStream(_FakeScope):
    synchronize = wait_stream = wait_event = record_event = nothing


class _FakeEvent:
    __init__ = synchronize = wait = nothing
    query = _always(True)

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: "_FakeEvent") -> float:
        return (end.seconds - self.seconds) * 1e3
