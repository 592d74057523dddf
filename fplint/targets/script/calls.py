"""Record what has been seen of each model that a script calls."""

import sys
import traceback
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fplint.ops.sites import code_owner
from fplint.ops.wrappers import unwrap
from fplint.profiler.subject import Batch
from fplint.targets.script.losses import LossTape
from fplint.targets.script.precision import Precision

BATCHES = 3
_KEPT = 3  # calls for each batch that is wanted


@dataclass(eq=False)
class ModelCall:
    method: str
    batch: Batch
    precision: Precision
    with_gradients: bool
    follows_a_model: bool  # its input carries gradients back to another model
    reached_backward: bool = False


@dataclass(eq=False)
class CalledModel:
    model: nn.Module
    names: tuple[str, ...]  # the script's variables for it, outermost first
    wanted: int  # batches
    count: int = 0  # of all its calls, of which `calls` keeps the first few
    calls: list[ModelCall] = field(default_factory=list)
    open_tapes: deque[tuple[ModelCall, LossTape]] = field(default_factory=deque)
    accumulates: bool = False  # a backward pass found gradients that had not been zeroed
    kept_losses: tuple[str, ...] | None = None  # the attributes in which a call leaves losses
    first_state: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.open_tapes = deque(maxlen=_KEPT * self.wanted)

    def has_name(self, name: str) -> bool:
        return name in (*self.names, *(own.rpartition(".")[2] for own in self.names), type(self.model).__name__)

    def add(self, call: ModelCall) -> None:
        self.count += 1
        alike = [other for other in self.calls if other.with_gradients == call.with_gradients]
        if len(alike) < _KEPT * self.wanted and not _continues_a_cache(call.batch):
            self.calls.append(call)

    def chosen(self) -> list[ModelCall]:
        """Pick the calls to profile: training before evaluation, and a discriminator's own before its generator's."""
        calls = self.calls
        for preferred in (
            lambda call: call.with_gradients,
            lambda call: call.reached_backward,
            lambda call: bool(call.batch.targets),
            lambda call: not call.follows_a_model,
        ):
            calls = list(filter(preferred, calls)) or calls
        return [call for call in calls if call.method == calls[-1].method][: self.wanted]

    def with_kept_losses(self, output: Any) -> Any:
        """Return the output, and any losses that the call has left in attributes, as routers and quantisers do."""
        found = {
            f"{path}.{name}".lstrip("."): value
            for path, part in self.model.named_modules()
            for name, value in vars(part).items()
            if isinstance(value, Tensor) and value.grad_fn is not None and value.numel() == 1
        }
        if self.kept_losses is None:
            self.kept_losses = tuple(found)
        return (output, *map(found.get, self.kept_losses)) if self.kept_losses else output

    def keep_state(self) -> None:
        """Copy the weights and buffers after the first call, which may still initialise them from its batch."""
        if not self.first_state:
            state = (*self.model.parameters(), *self.model.buffers())
            self.first_state = [(t, t.detach().clone()) for t in state if not nn.parameter.is_lazy(t)]

    def restore_state(self) -> None:
        """Undo the script's first updates."""
        for tensor, first in self.first_state:
            tensor.grad = None
            if tensor.shape == first.shape:
                tensor.data.copy_(first)


def snapshot(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    """Copy the arguments as they are now. Transformers' caches change with every call, so an empty one is left out."""
    if _caches(kwargs) and not _continues_a_cache(Batch(args, kwargs)):
        kwargs = {key: value for key, value in kwargs.items() if key not in _caches(kwargs)} | {"use_cache": False}
    with torch.inference_mode(False):
        return Batch(args, kwargs).map(lambda t: t.detach().clone().requires_grad_(t.requires_grad and t.is_leaf))


def _caches(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if hasattr(value, "get_seq_length")}


def _continues_a_cache(batch: Batch) -> bool:
    return any(cache.get_seq_length() for cache in _caches(batch.kwargs).values())


def variable_names(model: nn.Module) -> tuple[str, ...]:
    """Return what the script's running functions call the model: `netG`, or `gan.generator`."""
    direct, indirect = [], []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if code_owner(frame.f_code.co_filename) != "user":
            continue
        for name, value in (frame.f_globals | dict(frame.f_locals)).items():
            if isinstance(value, nn.Module) and unwrap(value) is model:
                if name != "self":
                    direct.append(name)
            else:
                indirect += [f"{name}.{key}".removeprefix("self.") for key, part in _parts(value) if part is model]
    return tuple(dict.fromkeys((*reversed(direct), *indirect)))


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, nn.Module):
        return list(value.named_modules())
    return () if isinstance(value, ModuleType | type) else getattr(value, "__dict__", {}).items()
