"""Registers stubs by name. A stub returns None for a call that it turns out not to know."""

from collections.abc import Callable
from typing import Any, TypeVar

from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Value

FunctionStub = Callable[[Machine, Call], Value | None]
MethodStub = Callable[[Machine, Any, Call], Value | None]
F = TypeVar("F", bound=FunctionStub)
M = TypeVar("M", bound=MethodStub)

FUNCTIONS: dict[tuple[str, str], FunctionStub] = {}
METHODS: dict[tuple[str, str], MethodStub] = {}


def function(packages: str, names: str) -> Callable[[F], F]:
    """Registers a stub for functions or classes, in these exact modules or anywhere in these top-level packages."""

    def register(stub: F) -> F:
        FUNCTIONS.update({(package, name): stub for package in packages.split() for name in names.split()})
        return stub

    return register


def method(receivers: str, names: str) -> Callable[[M], M]:
    """Registers a stub for methods of these receivers: a `Role`, "tensor", "list", "dict", "str" or "?" (unknown)."""

    def register(stub: M) -> M:
        METHODS.update({(receiver, name): stub for receiver in receivers.split() for name in names.split()})
        return stub

    return register
