"""Replacing built-in functions, also where a module has already taken its own reference to one."""

import gc
from abc import ABCMeta
from collections.abc import Callable, Mapping
from functools import update_wrapper, wraps
from types import FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]

_CAN_BE_SUBCLASSED = 1 << 10  # Py_TPFLAGS_BASETYPE


class _Replacement:
    """Stands in for a built-in function. It is no Python function, which would bind `self` as a class's attribute."""

    __name__: str

    def __init__(self, real: Function, handler: Function) -> None:
        update_wrapper(self, real)
        self._real, self._handler = real, handler

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._handler(self._real, *args, **kwargs)

    # It counts as the real one in sets such as `os.supports_dir_fd`.
    def __eq__(self, other: object) -> bool:
        return other is self or other is self._real

    def __hash__(self) -> int:
        return hash(self._real)

    def __reduce__(self) -> str:
        return self.__name__


def replace_everywhere(handlers: Mapping[Any, Function], *, except_in: ModuleType | None = None) -> None:
    """Make each function call `handler(function, *its_arguments)`, in all modules, classes and default arguments."""
    new = {id(real): _Replacement(real, handler) for real, handler in handlers.items()}
    for holder in gc.get_objects():
        if issubclass(type(holder), ModuleType | type) and holder is not except_in:
            for name, value in list(vars(holder).items()):
                if replacement := new.get(id(value.__func__ if type(value) is staticmethod else value)):
                    setattr(holder, name, replacement)
        elif type(holder) is FunctionType and any(id(value) in new for value in holder.__defaults__ or ()):
            holder.__defaults__ = tuple(new.get(id(value), value) for value in holder.__defaults__ or ())


def with_arguments_adjusted(real: Any, adjust: Callable[[list[Any], dict[str, Any]], None]) -> Any:
    """Return a stand-in for a function or a class, which lets `adjust` edit the arguments of each call."""

    def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        adjust(edited := list(args), kwargs)
        return function(*edited, **kwargs)

    if not isinstance(real, type):
        return wraps(real)(lambda *args, **kwargs: call(real, *args, **kwargs))

    class StandsFor(ABCMeta):
        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            return call(real if cls is stand_in else super().__call__, *args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real) if cls is stand_in else super().__instancecheck__(value)

    stand_in = StandsFor(real.__name__, (real,) if real.__flags__ & _CAN_BE_SUBCLASSED else (), {})
    return stand_in
