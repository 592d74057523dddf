"""Indexes a file's trace for the rules."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import PurePath
from typing import TypeVar

from fplint.domain.files import is_notebook
from fplint.lint.source import SourceFile, is_test
from fplint.lint.symbolic.dtypes import FLOAT64, DTypeInfo
from fplint.lint.symbolic.events import DefaultDtypeSet, Event
from fplint.lint.symbolic.values import Seq, Value

Kind = str | type[Event]  # the name of an operation, or the class of an event
E = TypeVar("E", bound=Event)

_NEAR = 32  # of each kind, on each side; so that a long script costs no more than its length


class Program:
    def __init__(self, trace: list[Value], file: SourceFile, imports: Callable[[str], str | None]) -> None:
        self.trace = trace
        self.source = file.text
        self.imports = imports
        self._path = PurePath(file.name)
        self._by_kind: defaultdict[object, list[Value]] = defaultdict(list)
        for value in trace:
            self._by_kind[value.op or type(value)].append(value)

    def find(self, *kinds: Kind) -> list[Value]:
        """Returns the operations and events of these kinds, in the order in which they run."""
        found = [value for kind in kinds for value in self._by_kind.get(kind, ())]
        return sorted(found, key=lambda value: value.order) if len(kinds) > 1 else found

    def events(self, *kinds: type[E]) -> list[E]:
        """Returns what `find` does, typed so that the events' fields can be read."""
        return [event for event in self.find(*kinds) if isinstance(event, kinds)]

    def near(self, value: Value, *kinds: Kind) -> list[Value]:
        """Returns those of the same root that run shortly before or after the value."""
        found = []
        for values in (self._by_kind.get(kind, []) for kind in kinds):
            index = bisect(values, value.order, key=lambda each: each.order)
            found += values[max(index - _NEAR, 0) : index + _NEAR]
        return sorted((each for each in found if each.context.root is value.context.root), key=lambda each: each.order)

    def has(self, *kinds: Kind) -> bool:
        return any(kind in self._by_kind for kind in kinds)

    def users(self, value: Value) -> list[Value]:
        """Returns the operations and events that take this value."""
        return self._users.get(value, [])

    @cached_property
    def _users(self) -> dict[Value, list[Value]]:
        users = defaultdict(list)
        for user in self.trace:
            for operand in operands(user):
                users[operand].append(user)
        return users

    @cached_property
    def is_test(self) -> bool:
        return is_test(self._path)

    @property
    def is_notebook(self) -> bool:
        return is_notebook(self._path)

    @cached_property
    def defaults_to_double(self) -> bool:
        """Returns whether the file may make float64 the default dtype, so that float32 cannot be assumed."""
        return any(event.dtype in (None, FLOAT64) for event in self.find(DefaultDtypeSet))

    def may_override(self, precision: DTypeInfo) -> bool:
        """Returns whether the dtype is only torch's default, which this file may change to float64."""
        return precision.assumed and self.defaults_to_double

    @cached_property
    def may_use_numpy(self) -> bool:
        """Returns whether an unknown object with a tensor's methods may be something else."""
        return "torch" not in self.source or "numpy" in self.source


def operands(value: Value) -> Iterator[Value]:
    """Yields a value's operands, with lists and `not` opened, and without the layer that ran the operation."""
    for arg in (*value.args, *(arg for name, arg in value.kwargs.items() if name != "layer")):
        if isinstance(arg, Seq):
            yield from arg.items[:16]
        else:
            yield from arg.args if arg.op == "not" else (arg,)
