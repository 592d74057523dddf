"""Confine a script that was written for a long run on a cluster to one process, which fplint can stop."""

import ctypes
import importlib.util
import os
import re
import signal
import sys
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from fplint.ops.patches import Patches, nothing
from fplint.ops.sites import code_owner
from fplint.targets.process.cuda import has_cuda
from fplint.targets.script.constructors import adjust_arguments

_LAUNCHER = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}


def confine(patches: Patches, text: str) -> None:
    """Patch what the script may use to outlive or leave this process. `text` is its source."""
    _end_with_the_script(patches)
    _run_as_only_process(patches, text)
    _keep_lightning_on_one_device(patches, text)
    adjust_arguments(patches, DataLoader, _without_workers)
    _keep_models_eager(patches)


def _keep_models_eager(patches: Patches) -> None:
    """Disable TorchScript, which hides a model's ops, and export, which needs it or makes calls like batches."""
    save = torch.jit.save

    def save_if_compiled(m: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(m, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            save(m, *args, **kwargs)

    patches.set(torch.jit, "script", lambda model, *args, **kwargs: model)
    patches.set(torch.jit, "save", save_if_compiled)
    patches.set(torch.onnx, "export", nothing)


def _end_with_the_script(patches: Patches) -> None:
    """Ignore the script's signal handlers and end its threads, which would use the model while it is profiled."""
    start = threading.Thread.start

    def start_as_daemon(thread: threading.Thread) -> None:
        thread.daemon = True
        start(thread)
        if code_owner(sys._getframe(1).f_code.co_filename) == "user":
            patches.callback(_end, thread)

    patches.set(signal, "signal", lambda number, handler: signal.getsignal(number))
    patches.set(threading.Thread, "start", start_as_daemon)


def _end(thread: threading.Thread) -> None:
    """Make the thread raise SystemExit as soon as it wakes. Python offers no other way to end one."""
    if thread.is_alive() and thread.ident:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))


def _run_as_only_process(patches: Patches, text: str) -> None:
    if "LOCAL_RANK" in text:
        os.environ.update(_LAUNCHER)
    patches.set(torch.multiprocessing, "spawn", lambda fn, args=(), *rest, **options: fn(0, *args))
    if not dist.is_available() or dist.is_initialized():
        return
    init = dist.init_process_group

    def init_alone(*args: Any, **kwargs: Any) -> None:
        init("nccl" if has_cuda() else "gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]

    patches.set(dist, "init_process_group", init_alone)
    patches.callback(lambda: dist.is_initialized() and dist.destroy_process_group())
    if not has_cuda():
        adjust_arguments(patches, DistributedDataParallel, lambda _: {"device_ids": None, "output_device": None})
        patches.set(dist, "barrier", nothing)
        # With one process it is the same layer, and it refuses a CPU.
        patches.set(torch.nn.SyncBatchNorm, "convert_sync_batchnorm", staticmethod(lambda module, *_, **__: module))


def _keep_lightning_on_one_device(patches: Patches, text: str) -> None:
    """Give Lightning one device. On several, it would start the script in other processes, where nothing stops it."""
    for package in ("lightning", "pytorch_lightning"):
        if re.search(rf"(import|from) {package}\b", text) and importlib.util.find_spec(package):
            module = importlib.import_module(package)
            for kind in filter(None, (module.Trainer, getattr(module, "Fabric", None))):
                adjust_arguments(patches, kind, lambda _: {"devices": 1, "num_nodes": 1, "strategy": "auto"})


def _without_workers(arguments: dict[str, Any]) -> dict[str, Any]:
    """Drop a loader's workers. They are slow to start, and a spawned one would rerun the script untraced."""
    if isinstance(arguments["dataset"], IterableDataset) and sys.platform == "linux":
        return {"pin_memory": False}  # It may ask which worker it is in.
    alone = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "timeout": 0}
    return alone | {"multiprocessing_context": None, "pin_memory": False}
