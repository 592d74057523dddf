"""Running and timing plans on a real CUDA GPU."""

from collections.abc import Callable
from statistics import median

import torch

from fplint.domain.formats import TF32
from fplint.domain.gpus import gpus_in
from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST
from fplint.ops.flags import Pin, flags_for, tf32_in_effect
from fplint.profiler.measure.reference import Reference
from fplint.profiler.measure.trial import Runner
from fplint.profiler.options import local_card
from fplint.profiler.subject import Batch
from fplint.profiler.usercode import UserCodeError

_LONG_ENOUGH = 0.1  # seconds under `highest`, so that a plan ten times as fast still hides its kernel launches
_MOST_MEMORY = 0.2  # of the device, before the batch is doubled once more


def why_not_native(local_gpu: str, runner: Runner, reference: Reference) -> str:
    """Say why a machine with CUDA must emulate all the same, or return "" if it need not."""
    if runner.gpu not in (local_card(local_gpu), *gpus_in(local_gpu)):
        return f"this machine's {local_gpu} is not the {runner.gpu.label}"
    if reference.trace.draws:
        return "the model draws random numbers, and the GPU's kernels draw others at each precision"
    if runner.gpu.has(TF32):
        with Pin(flags_for(TF32)):
            if not tf32_in_effect():
                return "a probe shows that TF32 is not in effect on this machine (is NVIDIA_TF32_OVERRIDE set?)"
    try:
        failure = runner.try_plan(Plan(HIGHEST.name), reference).run.failure
    except UserCodeError as error:  # the GPU is out of memory, and the CPU may not be
        failure = error.reason
    return f"the model does not run on the GPU ({failure})" if failure else ""


def timer(runner: Runner, reference: Reference) -> tuple[Callable[[Runner, Plan], float], int]:
    """Return a function that times a plan, and how many copies of the batch it uses to keep the GPU busy."""
    copies = 1
    while copies < 2**16:
        torch.cuda.reset_peak_memory_stats()
        seconds = _seconds(runner, Plan(HIGHEST.name), reference, copies, repeats=1)
        memory = torch.cuda.max_memory_allocated() / torch.cuda.mem_get_info()[1]
        if seconds > _LONG_ENOUGH or memory > _MOST_MEMORY or not _runs(runner, reference, 2 * copies):
            break
        copies *= 2
    return lambda timed, plan: _seconds(timed, plan, reference, copies), copies


def _runs(runner: Runner, reference: Reference, copies: int) -> bool:
    try:
        _seconds(runner, Plan(HIGHEST.name), reference, copies, repeats=1)
    except Exception:  # out of memory, or a model with its batch size built in
        return False
    return True


def _repeated(batch: Batch, copies: int) -> Batch:
    size = next((len(tensor) for tensor in batch.tensors() if tensor.dim()), None)
    return batch.map(lambda x: x.repeat(copies, *[1] * (x.dim() - 1)) if x.dim() and len(x) == size else x)


def _seconds(runner: Runner, plan: Plan, reference: Reference, copies: int, repeats: int = 5) -> float:
    times = []
    with runner.under(plan, _repeated(reference.batch, copies)) as (model, batch):
        for _ in range(repeats + 1):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            runner.task_under(plan).run(model, batch)
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1000)
    reference.trace.restore()
    return float(median(times[1:]))  # the first run chooses kernels
