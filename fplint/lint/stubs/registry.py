"""Where the models register. A model returns None for a call that it turns out not to know."""

from collections.abc import Callable
from typing import Any, TypeVar

from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Call, Value

FunctionModel = Callable[[Machine, Call], Value | None]
MethodModel = Callable[[Machine, Any, Call], Value | None]
F = TypeVar("F", bound=FunctionModel)
M = TypeVar("M", bound=MethodModel)

FUNCTIONS: dict[tuple[str, str], FunctionModel] = {}
METHODS: dict[tuple[str, str], MethodModel] = {}


def function(packages: str, names: str) -> Callable[[F], F]:
    """Model these functions or classes, wherever in these top-level packages they are imported from."""

    def register(model: F) -> F:
        FUNCTIONS.update({(package, name): model for package in packages.split() for name in names.split()})
        return model

    return register


def method(roles: str, names: str) -> Callable[[M], M]:
    """Model these methods of objects with these roles. The role `?` is that of an unknown thing."""

    def register(model: M) -> M:
        METHODS.update({(role, name): model for role in roles.split() for name in names.split()})
        return model

    return register
