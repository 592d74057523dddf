"""Find the models of a run, and the names of their modules and weights."""

import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from fplint.ops.private import is_transformed, uncompiled_path
from fplint.ops.wrappers import unwrap
from fplint.runtime.emulate.halves import HALVES


class Models:
    def __init__(self) -> None:
        self.has_16_bit_weights = False
        self._homes: WeakKeyDictionary[nn.Module, tuple[ref[nn.Module], str]] = WeakKeyDictionary()

    def add(self, module: nn.Module) -> None:
        """Note a module. If it is called by a method such as `training_step`, its model is that method's owner."""
        if module in self._homes:
            return
        inner = unwrap(module)
        model = next((each for each in _callers() if any(part is inner for part in each.modules())), inner)
        model = unwrap(model)
        self._homes[module] = ref(model), ""
        for path, part in model.named_modules():
            self._homes[part] = ref(model), uncompiled_path(path)
        self.recheck()

    def recheck(self) -> None:
        self.has_16_bit_weights = any(weight.dtype in HALVES for weight in self.weights())

    def path_of(self, module: nn.Module) -> str | None:
        return self._homes[module][1] if module in self._homes else None

    def of(self, modules: Iterable[nn.Module]) -> list[nn.Module]:
        """Return the outermost models that these modules are parts of."""
        homes = {each: self._homes[each][0]() if each in self._homes else None for each in modules}
        return list(dict.fromkeys(each if home is None else home for each, home in homes.items()))

    def all(self) -> list[nn.Module]:
        return self.of(list(self._homes))

    def weights(self) -> Iterator[Tensor]:
        return (weight for model in self.all() for weight in model.parameters())

    def names(self) -> dict[torch.UntypedStorage, str]:
        """Return the path of each weight and buffer, by its storage."""
        stored = (pair for model in self.all() for pair in (*model.named_parameters(), *model.named_buffers()))
        return {tensor.untyped_storage(): uncompiled_path(name) for name, tensor in stored if is_plain(tensor)}


def is_plain(value: object) -> bool:
    """Whether it is a dense tensor with values of its own."""
    if type(value) is not Tensor and type(value) is not nn.Parameter:
        return False
    return value.layout is torch.strided and not (value.is_meta or value.is_nested or is_transformed(value))


def _callers() -> list[nn.Module]:
    """Return the modules whose methods are running, the outermost first."""
    found = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_varnames[:1] and frame.f_code.co_argcount:
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(first, nn.Module) and hasattr(first, "training"):  # or its `__init__` has not run yet
                found.append(first)
        frame = frame.f_back
    return found[::-1]
