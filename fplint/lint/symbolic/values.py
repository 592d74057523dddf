"""The symbolic values. Each remembers the operation and operands that made it, so together they form a graph."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import libcst as cst

from fplint.lint.symbolic.context import NOWHERE, Context, Root
from fplint.lint.symbolic.dtypes import Precision

NO_KEYWORDS: Mapping[str, Value] = MappingProxyType({})


class Slots(dict[Hashable, "Value"]):
    """Variables, attributes or entries. Write through `State.store`, so that a branch can be undone."""

    __slots__ = ("born",)

    def __init__(self, born: int) -> None:
        self.born = born


class Value:
    """Something that the program computes or does. A bare `Value` is an event."""

    op = ""
    args: tuple[Value, ...] = ()
    kwargs: Mapping[str, Value] = NO_KEYWORDS
    node: cst.CSTNode | None = None
    context: Context = NOWHERE
    order = 0
    precision: Precision | None = None
    library = ""  # "torch" or "numpy", once it is certain to be a tensor or an array
    mixed: Precision | None = None  # the autocast dtype of a forward pass that it comes from
    is_scalar = False  # a Python number

    @property
    def dtype(self) -> str | None:
        return self.precision.dtype if self.precision else None

    @property
    def half(self) -> Precision | None:
        return self.precision if self.precision and self.precision.is_half else None

    @property
    def number(self) -> float | None:
        return None

    @property
    def text(self) -> str | None:
        return None

    def argument(self, index: int | None, *names: str) -> Value | None:
        """An operand, given by position or by keyword."""
        if index is not None and index < len(self.args):
            return self.args[index]
        return next((self.kwargs[name] for name in names if name in self.kwargs), None)


class Const(Value):
    """A known Python constant. A `default` one is what holds unless the user or another caller says otherwise."""

    op = "const"
    stand_in: Obj | None = None  # what a default of None is when it is not None

    def __init__(self, value: Any, node: cst.CSTNode | None = None, default: bool = False) -> None:
        self.value = value
        self.node = node
        self.default = default
        self.is_scalar = isinstance(value, int | float)

    @property
    def number(self) -> float | None:
        return self.value if self.is_scalar else None

    @property
    def text(self) -> str | None:
        return self.value if isinstance(self.value, str) else None

    def as_default(self) -> Const:
        softened = Const(self.value, self.node, default=True)
        if self.is_scalar:
            softened.op, softened.args = self.op, self.args
        return softened


class Number(Value):
    """A Python number or truth value that is not known."""

    is_scalar = True

    def __init__(self, op: str = "number", args: tuple[Value, ...] = (), integral: bool = False) -> None:
        self.op = op
        self.args = args
        self.integral = integral


class DType(Value):
    op = "dtype"

    def __init__(self, named: Precision | None) -> None:
        self.named = named


class Ref(Value):
    """Something imported, by its dotted name."""

    def __init__(self, name: str) -> None:
        self.name = name


class Seq(Value):
    """A list, tuple or iterator. Unless it is `exact`, `items` are only the kinds of thing in it."""

    op = "sequence"

    def __init__(self, items: Sequence[Value], exact: bool = True, repeats: bool = False) -> None:
        self.items = list(items)
        self.exact = exact
        self.repeats = repeats  # see `Loop`


class Map(Value):
    """A dict. What is stored under keys that are not known is in the slot `OTHERS`."""

    def __init__(self, born: int) -> None:
        self.slots = Slots(born)


class Tensor(Value):
    """The result of a tensor operation or of arithmetic. Without a `library` it may be a plain number too."""

    zero_dim = False
    in_place = False
    is_kept = False  # in an attribute or an entry, which outlives the call
    base: Value | None = None  # the tensor whose memory it shares
    holder: Obj | None = None  # the unknown thing that it is a cast of, which may turn out to be a module
    owner: Obj | None = None  # the module whose parameters it stands for
    selected = False  # stands for only some of them
    slots: Slots | None = None


class Obj(Value):
    """An instance of a class of this file (`cls`), of a known library class (`kind`), or something unknown."""

    cls: Class | None = None
    kind = ""
    role = ""  # "module", "optimizer", "scaler" and so on: the key of its methods in `models/`
    parent: Obj | None = None  # the unknown thing that it is an attribute or an item of
    name = ""

    def __init__(self, born: int) -> None:
        self.order = born
        self.slots = Slots(born)


class Test(NamedTuple):
    """A condition. Tests with equal keys have the same outcome."""

    key: Hashable
    positive: bool  # False if the condition is the negation of what `key` stands for
    outcome: bool | None  # by default, unless `certain`
    certain: bool
    subject: Value


class Choice(Value):
    """One of two values, by the outcome of a test. Lives in slots only: `State.resolve` picks or merges."""

    def __init__(self, test: Test, then: Value, otherwise: Value) -> None:
        self.test = test
        self.then = then
        self.otherwise = otherwise
        self.size: int = 1 + sum(side.size for side in (then, otherwise) if isinstance(side, Choice))


@dataclass(eq=False)
class Scope:
    slots: Slots
    parent: Scope | None
    outer_names: dict[str, Scope] = field(default_factory=dict)  # declared global or nonlocal
    is_class: bool = False


@dataclass(eq=False)
class Function(Value):
    name: str
    definition: cst.FunctionDef | cst.Lambda
    scope: Scope
    root: Root
    decorators: tuple[Value, ...] = ()
    binding: str = ""  # "staticmethod", "classmethod" or "property"
    cls: Class | None = None


@dataclass(eq=False)
class Class(Value):
    name: str
    slots: Slots
    lineage: list[Class]  # itself, then its bases in this file
    foreign_bases: list[str]  # the dotted names of the others; "" for one that is not known
    fields: list[str]  # annotated names, which a dataclass takes as arguments
    root: Root
    instances: list[Obj] = field(default_factory=list)

    def find(self, name: str, after: Class | None = None) -> Value | None:
        start = self.lineage.index(after) + 1 if after in self.lineage else 0
        return next((cls.slots[name] for cls in self.lineage[start:] if name in cls.slots), None)


@dataclass(eq=False)
class Partial(Value):
    """A callable with some arguments given: a bound method too."""

    target: Value
    given: tuple[Value, ...]
    keywords: Mapping[str, Value] = field(default_factory=dict)


@dataclass(eq=False)
class Super(Value):
    instance: Value
    cls: Class


class Call(Value):
    """A call about to be made. `op` is the last part of the callee's name."""

    def __init__(
        self,
        op: str,
        args: Sequence[Value],
        kwargs: Mapping[str, Value],
        node: cst.CSTNode | None,
        is_open: bool = False,
    ) -> None:
        self.op = op
        self.args = tuple(args)
        self.kwargs = kwargs
        self.node = node
        self.is_open = is_open  # `**kwargs` may pass more


UNSET = Value()  # in a slot that one side of a branch did not write
NONE = Const(None)
OTHERS = "<others>"


def is_none(value: Value | None) -> bool:
    return value is None or (isinstance(value, Const) and value.value is None)


def is_opaque(value: Value) -> bool:
    return isinstance(value, Obj) and value.cls is None and not value.kind


def storage(value: Value) -> Value:
    """The first tensor to use this one's memory."""
    return (value.base or value) if isinstance(value, Tensor) else value
