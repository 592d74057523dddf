"""Acting on a module as soon as the user's code imports it, and no sooner."""

import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


def when_imported(names: Collection[str], act: Action) -> None:
    sys.meta_path.insert(0, _Finder(names, act))
    for name in sys.modules.keys() & names:
        if module := sys.modules[name]:  # None blocks the import
            act(module)


@dataclass(eq=False)
class _Finder:
    names: Collection[str]
    act: Action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.names:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec and spec.loader:
            spec.loader = _Loader(self.act, spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, act: Action, loader: Any) -> None:
        self._act, self._loader = act, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._act(module)
