"""Run a live model once more, so that neither the training nor another rank notices."""

import io
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import torch
from torch import nn

from fplint.domain.errors import FplintError
from fplint.ops import private
from fplint.ops.state import restored, seeded


@contextmanager
def isolated(models: Iterable[nn.Module]) -> Iterator[None]:
    """Give the models stand-ins for their state, and run them uncompiled and in silence."""
    with ExitStack() as stack:
        for model in models:
            if _is_sharded(model):
                raise FplintError("its weights are sharded")
            stack.enter_context(restored(model))
        if private.compile_is_used():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        quiet = redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore")
        for context in (*quiet, seeded(None), torch.inference_mode(False), private.functions_on(), _Guard(stack)):
            stack.enter_context(context)
        yield


def _is_sharded(model: nn.Module) -> bool:
    names = {cls.__name__ for module in model.modules() for cls in type(module).__mro__}
    is_wrapped = not names.isdisjoint({"FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine"})
    return is_wrapped or any(hasattr(weight, "to_local") or hasattr(weight, "ds_id") for weight in model.parameters())


class _Guard(private.TorchDispatchMode):
    """Refuses collectives, which the other ranks are not waiting for, and puts back the model's own generators."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._undo = undo

    def __torch_dispatch__(self, op: private.OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in op.namespace:
            raise FplintError("it needs the other ranks")
        if (generator := kwargs.get("generator")) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        return op(*args, **kwargs)
