"""Running any torch code on a CPU with the rounding that a GPU would apply."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch

from fplint.domain.errors import FplintError
from fplint.domain.formats import TF32
from fplint.domain.gpus import DEFAULT_GPU, GPUS, gpu_named
from fplint.domain.recipes import Recipe, recipe_named
from fplint.numerics.rounding import dtype_of
from fplint.ops import flags
from fplint.ops.higher_order import written_out
from fplint.ops.private import RUN_BACKWARD, unregister
from fplint.runtime.emulate import autocast, routes
from fplint.runtime.emulate.arithmetic import Arithmetic, state


@contextmanager
def emulate(recipe: str, gpu: str = DEFAULT_GPU.name) -> Iterator[None]:
    """Run the enclosed code, forward and backward, with the rounding that this GPU applies under this recipe.

    The recipe is "highest", "high", "medium", "autocast-bf16", "autocast-fp16", "bf16" or "fp16". The last two give
    the arithmetic for 16-bit tensors and cast nothing: use `fplint.apply` or `model.to` for that. Autocast regions and
    precision flags that the code sets for itself hold as they would on the GPU, and are put back afterwards.
    """
    chosen, card = recipe_named(recipe), gpu_named(gpu)
    if not card.has(chosen.format):
        others = ", ".join(name for name, other in GPUS.items() if other.has(chosen.format))
        raise FplintError(f"the {card.label} has no {chosen.format.name}, which {recipe!r} needs: try one of {others}")
    wanted = {**flags.flags_for(TF32), "matmul": "tf32" if chosen.format is TF32 else "ieee"}
    with flags.held_throughout(wanted), _INSTALLED, _autocast_for(chosen), Arithmetic(card, routes.KERNELS) as mode:
        torch.set_float32_matmul_precision(recipe if chosen.kind == "flag" else "highest")
        flags.write(wanted)
        outer, state.mode = state.mode, mode
        try:
            # CUDA's backward pass would run in a thread of its own, which knows nothing of `state`.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            state.mode = outer


def _open_regions() -> int:
    """Count the torch.autocast contexts that this thread is in."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


@contextmanager
def _autocast_for(recipe: Recipe) -> Iterator[None]:
    enabled = recipe.kind == "autocast"
    dtype = dtype_of(recipe.format) if enabled else torch.float16  # CUDA's default
    with ExitStack() as stack:
        stack.callback(setattr, state, "outer_regions", state.outer_regions)
        state.outer_regions = _open_regions()
        for device, before in {device: torch.get_autocast_dtype(device) for device in ("cpu", "cuda")}.items():
            stack.callback(torch.set_autocast_dtype, device, before)
            torch.set_autocast_dtype(device, dtype)
        with flags.autocast_set(enabled):
            yield


class _Installation:
    """Keeps the process-wide kernels and patches in place from the first entry in any thread to the last exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._installed = _install()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._installed.close()


_INSTALLED = _Installation()


def _install() -> ExitStack:
    run_backward = getattr(*RUN_BACKWARD)

    def backward_outside_recipe(*args: Any, **kwargs: Any) -> Any:
        # People call backward() outside their autocast region, and `emulate` surrounds both.
        with flags.autocast_off() if state.mode and _open_regions() == state.outer_regions else nullcontext():
            return run_backward(*args, **kwargs)

    with ExitStack() as stack, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library = torch.library.Library("aten", "IMPL")
        stack.callback(unregister, library)
        for key, kernels in (("AutocastCPU", autocast.kernels()), ("AutogradCPU", routes.KERNELS)):
            for op, kernel in kernels.items():
                library.impl(op, kernel, key, allow_override=True)
        stack.enter_context(autocast.one_autocast())
        stack.enter_context(written_out())
        stack.enter_context(patch.object(*RUN_BACKWARD, backward_outside_recipe))
        return stack.pop_all()
