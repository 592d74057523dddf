"""A file's trace, indexed for the rules."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import PurePath

from fplint.lint.symbolic.dtypes import FLOAT64
from fplint.lint.symbolic.values import Seq, Value

_NEAR = 32  # of each kind, on each side; so that a long script costs no more than its length


class Program:
    def __init__(self, trace: list[Value], source: str, filename: str, imports: Callable[[str], str | None]) -> None:
        self.trace = trace
        self.source = source
        self.imports = imports
        self._path = PurePath(filename)
        self._by_op: defaultdict[str, list[Value]] = defaultdict(list)
        for value in trace:
            self._by_op[value.op].append(value)

    def find(self, *ops: str) -> list[Value]:
        """The operations and events with these names, in the order in which they run."""
        found = [value for op in ops for value in self._by_op.get(op, ())]
        return sorted(found, key=lambda value: value.order) if len(ops) > 1 else found

    def near(self, value: Value, *ops: str) -> list[Value]:
        """Those of the same root that run shortly before or after the value."""
        found = []
        for values in (self._by_op.get(op, []) for op in ops):
            index = bisect(values, value.order, key=lambda each: each.order)
            found += values[max(index - _NEAR, 0) : index + _NEAR]
        return sorted((each for each in found if each.context.root is value.context.root), key=lambda each: each.order)

    def has(self, *ops: str) -> bool:
        return any(op in self._by_op for op in ops)

    def users(self, value: Value) -> list[Value]:
        """The operations and events that take this value."""
        return self._users.get(value, [])

    @cached_property
    def _users(self) -> dict[Value, list[Value]]:
        users = defaultdict(list)
        for user in self.trace:
            for operand in operands(user):
                users[operand].append(user)
        return users

    @property
    def is_test(self) -> bool:
        name = self._path.stem
        is_named_so = name.startswith("test_") or name.endswith(("_test", "_tests")) or name == "conftest"
        return is_named_so or self._path.parent.name == "tests"

    @property
    def is_notebook(self) -> bool:
        return self._path.suffix == ".ipynb"

    @cached_property
    def defaults_to_double(self) -> bool:
        """Whether the file may make float64 the default dtype, so that float32 cannot be assumed."""
        return any(event.dtype in (None, FLOAT64) for event in self.find("default_dtype"))

    @cached_property
    def may_use_numpy(self) -> bool:
        """Whether an unknown thing with a tensor's methods may be something else."""
        return "torch" not in self.source or "numpy" in self.source


def operands(value: Value) -> Iterator[Value]:
    """With lists and `not` opened, and without the layer that ran the operation."""
    for arg in (*value.args, *(arg for name, arg in value.kwargs.items() if name != "layer")):
        if isinstance(arg, Seq):
            yield from arg.items[:16]
        else:
            yield from arg.args if arg.op == "not" else (arg,)
