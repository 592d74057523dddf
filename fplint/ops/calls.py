"""Facts about torch calls as a function mode sees them, and making one again from the line that first made it."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

Call = Callable[[Any, Any, Any], Any]  # of a function, its arguments and its keywords

_IN_PLACE_OPERATORS = frozenset(
    {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__iand__", "__ior__"}
)


def function_name(function: Any) -> str:
    return getattr(function, "__name__", "")


def is_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


_call: Call = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731 (it must be one line)


def call_from(file: str | None, line: int | None) -> Call:
    """Return a function that makes a call as if it stood on this line, so that hazards and errors name that line."""
    return (
        FunctionType(_call.__code__.replace(co_filename=file, co_firstlineno=line), globals())
        if file and line
        else _call
    )
