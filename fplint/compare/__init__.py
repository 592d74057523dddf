"""Tell a bug from rounding: `results` for two results, and `implementations` for the code that makes them.

Importing this package binds it to the name `fplint.compare`, which is also a public function, so it is made callable.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _Callable(ModuleType):
    @property
    def __wrapped__(self) -> Any:  # where `inspect.signature` looks
        return import_module("fplint.api.comparing").compare

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


sys.modules[__name__].__class__ = _Callable
