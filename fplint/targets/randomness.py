"""Tell weights and inputs that were drawn at random from those that were loaded."""

import re
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fplint.ops.calls import function_name
from fplint.ops.containers import tensors_in

_DRAWS = re.compile(r"rand(n|int)?(_like)?|normal|(\w+_)?(normal|uniform|orthogonal|random)_")
_REPLACES = ("copy_", "__set__", "fill_", "zero_", "constant_")  # `weight.data = ...` calls `__set__`


class RandomTracker(TorchFunctionMode):
    """Follows random numbers from where they are drawn, through each op's first argument."""

    def __init__(self) -> None:
        super().__init__()
        self.saw_training = False
        self._random: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = function_name(func)
        self.saw_training |= name == "backward"
        if name in _REPLACES:
            target, *sources = (*args, *(kwargs or {}).values())
            if (replaced := _storage(target)) is not None and target.nbytes == replaced.nbytes():
                if any(map(self._is_random, sources)):
                    self._random.add(replaced)
                else:
                    self._random.discard(replaced)
        elif (made := _storage(result)) is not None and (_DRAWS.fullmatch(name) or (args and self._is_random(args[0]))):
            self._random.add(made)
        return result

    def _is_random(self, value: Any) -> bool:
        storage = _storage(value)
        return storage is not None and storage in self._random

    def _random_share(self, tensors: Iterable[torch.Tensor]) -> float:
        sizes = [(tensor.numel(), self._is_random(tensor)) for tensor in tensors]
        return sum(size for size, is_random in sizes if is_random) / max(1, sum(size for size, _ in sizes))

    def weight_warnings(self, model: nn.Module) -> tuple[str, ...]:
        share = self._random_share(weight for weight in model.parameters() if weight.dim() > 1)
        if share == 0:
            return ()
        which = "The weights are" if share > 0.9 else f"{max(share, 0.001):.1%} of the weights are"
        return (f"{which} random, which can hide overflow. Give trained ones with --weights FILE.",)

    def are_random(self, inputs: Any) -> bool:
        """Return whether the inputs are random. Noise or random time steps beside real data do not count."""
        return self._random_share(tensors_in(inputs)) > 0.9


def _storage(value: Any) -> torch.UntypedStorage | None:
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, nn.Parameter):
        return None
    try:
        return value.untyped_storage()
    except RuntimeError:  # Sparse tensors, and those inside torch.func's transforms, have none.
        return None
