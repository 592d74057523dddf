"""Put back the process-wide settings that the user's code changes while it is loaded, before it is profiled."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager

import torch

from fplint.ops import flags


@contextmanager
def settings_restored() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(chdir("."))
        stack.enter_context(flags.saved_flags())
        stack.callback(vars(sys).update, stdout=sys.stdout, stderr=sys.stderr)
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(torch.set_anomaly_enabled, torch.is_anomaly_enabled())
        stack.callback(_set_deterministic, torch.are_deterministic_algorithms_enabled())
        for kind in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
        yield


def _set_deterministic(enabled: bool) -> None:
    if enabled != torch.are_deterministic_algorithms_enabled():  # Setting it imports the compiler.
        torch.use_deterministic_algorithms(enabled)
