"""Running the caller's model without leaving a mark on it."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from fplint.profiler.subject import Batch
from fplint.runtime.apply import undo


@contextmanager
def borrowed(model: nn.Module, *, train: bool = False) -> Iterator[nn.Module]:
    """The model itself, with stand-ins for its state that may be cast, wrapped or replaced freely.

    A deep copy would double the memory, fail on some models, and leave closures calling the original. The stand-in
    parameters share their storage with the real ones, so whoever writes into them must put the values back.
    """
    saved = [(module, type(module), dict(vars(module))) for module in model.modules()]
    stand_ins: dict[int, torch.Tensor] = {}
    try:
        for module, _, state in saved:
            vars(module).update({name: _stand_in(value, stand_ins) for name, value in state.items()})
        undo(model)
        if not (train and model.training):  # a model that is training already keeps its frozen parts
            model.train(train)
        if not train:  # rather than no_grad: a model may differentiate with respect to its inputs, as force fields do
            model.requires_grad_(False)
        yield model
    finally:
        for module, cls, state in saved:
            object.__setattr__(module, "__class__", cls)
            vars(module).clear()
            vars(module).update(state)


def _stand_in(value: Any, made: dict[int, torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        if id(value) not in made:
            shared = isinstance(value, nn.Parameter)
            made[id(value)] = nn.Parameter(value.data, value.requires_grad) if shared else value.detach().clone()
            vars(made[id(value)]).update(vars(value))
        return made[id(value)]
    if isinstance(value, dict):
        twin = copy.copy(value)
        for key, item in value.items():
            if (stand_in := _stand_in(item, made)) is not item:
                twin[key] = stand_in
        return twin
    if type(value) is list:
        return [_stand_in(item, made) for item in value]
    return copy.copy(value) if isinstance(value, set | deque) else value


def fresh(batch: Batch, dtype: torch.dtype | None = None, device: torch.device | None = None) -> Batch:
    """A copy that the model may write into, with its floating tensors in `dtype`."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        twin = tensor.detach().to(device, dtype if tensor.is_floating_point() else None, copy=True)
        return twin.requires_grad_(tensor.requires_grad)

    return batch.map(copied)


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """Every run draws the same random numbers, and the caller's generators come back as they were."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in devices)):
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        yield
