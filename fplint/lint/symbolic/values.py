"""Defines the symbolic values. Each keeps the operation and operands that made it, so they form a graph."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

import libcst as cst

from fplint.lint.source import SourceNode
from fplint.lint.symbolic.context import NOWHERE, Condition, Context
from fplint.lint.symbolic.dtypes import DTypeInfo

if TYPE_CHECKING:
    from fplint.lint.symbolic.callables import UserClass

# What an object is for, which decides the stubs of its methods. "" is for one whose role is not known.
Role = Literal[
    "",
    "module",
    "optimizer",
    "scaler",
    "manager",  # a context manager or a decorator
    "testcase",
    "parser",
    "dataclass_parser",
    "accelerator",  # Accelerate's Accelerator or Lightning's Fabric
    "lightning_trainer",
    "strategy",  # of Lightning
    "trainer",  # of Transformers
    "training_arguments",
]


class Slots(dict[Hashable, "Value"]):
    """Slots hold variables, attributes or entries. Write with `Machine.store`, so that a branch can be undone."""

    __slots__ = ("created",)

    def __init__(self, created: int) -> None:
        self.created = created

    def restore(self, key: Hashable, old: Value) -> None:
        if old is UNSET:
            self.pop(key, None)
        else:
            self[key] = old


class Value:
    """A value is something that the program computes, or an `Event` that it causes."""

    op = ""  # the operation that made it, such as "add"
    args: tuple[Value, ...] = ()
    kwargs: Mapping[str, Value] = MappingProxyType({})
    site: SourceNode | None = None
    context: Context = NOWHERE
    order = 0  # when it was made
    precision: DTypeInfo | None = None
    library = ""  # "torch" or "numpy", once it is certain to be a tensor or an array
    mixed: DTypeInfo | None = None  # the autocast dtype of a forward pass that it comes from
    is_scalar = False  # a Python number
    in_place = False  # a tensor whose operation overwrote its first operand
    role: Role = ""  # of an `Obj`
    number: float | None = None  # these two are set on constants only
    text: str | None = None
    repeats = True  # whether a loop over it is over steps or data: see `Loop`
    option = ""  # the name of the option, setting or parameter that it is the value of

    @property
    def node(self) -> cst.CSTNode | None:
        return self.site.node if self.site else None

    @property
    def dtype(self) -> str | None:
        return self.precision.dtype if self.precision else None

    @property
    def half(self) -> DTypeInfo | None:
        return self.precision if self.precision and self.precision.is_half else None

    def as_default(self) -> Value:
        """Returns the value as one that holds only by default. See `Const`."""
        return self

    def argument(self, index: int | None, *names: str) -> Value | None:
        """Returns an operand, given by position or by keyword."""
        if index is not None and index < len(self.args):
            return self.args[index]
        return next((self.kwargs[name] for name in names if name in self.kwargs), None)


class Const(Value):
    """This is a known Python constant. A `default` one holds unless the user or another caller says otherwise."""

    op = "const"
    placeholder: Obj | None = None  # what a default of None is when it is not None

    def __init__(self, value: Any, site: SourceNode | None = None, default: bool = False) -> None:
        self.value = value
        self.site = site
        self.default = default
        self.is_scalar = isinstance(value, int | float)
        self.number = value if self.is_scalar else None
        self.text = value if isinstance(value, str) else None

    def as_default(self) -> Const:
        usual = Const(self.value, self.site, default=True)
        usual.option = self.option
        if self.is_scalar:
            usual.op, usual.args = self.op, self.args
        return usual


class Number(Value):
    """This is a Python number or truth value that is not known."""

    is_scalar = True

    def __init__(self, op: str = "number", args: tuple[Value, ...] = (), integral: bool = False) -> None:
        self.op = op
        self.args = args
        self.integral = integral


class DType(Value):
    op = "dtype"

    def __init__(self, named: DTypeInfo | None) -> None:
        self.named = named


class Ref(Value):
    """A reference names something imported, by its dotted name."""

    def __init__(self, name: str, importer: str = "") -> None:
        self.name = name
        self.importer = importer  # the path of the file that imports it


class Seq(Value):
    """A sequence is a list, tuple or iterator. Unless it is `exact`, `items` are only the kinds of value in it."""

    added_in: Mapping[Value, Context] = MappingProxyType({})  # where each appended item was appended

    def __init__(self, items: Sequence[Value], exact: bool = True, repeats: bool = False, op: str = "sequence") -> None:
        self.items = list(items)
        self.exact = exact
        self.repeats = repeats
        self.op = op

    def items_in(self, context: Context) -> list[Value]:
        """Returns the items, without those appended in a branch that a run through this context did not take."""
        return [item for item in self.items if self.added_in.get(item, NOWHERE).may_accompany(context)]


class Map(Value):
    """A map is a dict. What is stored under keys that are not known is in the slot `OTHERS`."""

    repeats = False

    def __init__(self, created: int) -> None:
        self.slots = Slots(created)


class Tensor(Value):
    """This is the result of a tensor operation or of arithmetic. Without a `library` it may be a plain number."""

    zero_dim = False
    is_stored = False  # in an attribute or an entry, which outlives the call
    base: Value | None = None  # the tensor whose memory it shares
    maybe_module: Obj | None = None  # the unknown object that it is a cast of, which may turn out to be a module
    owner: Obj | None = None  # the module whose parameters it stands for
    selected = False  # stands for only some of them
    slots: Slots | None = None


class Obj(Value):
    """An object is an instance of a class of this file (`cls`), of a known library class (`kind`), or unknown."""

    cls: UserClass | None = None
    kind = ""  # the name of the library's class, or of a context manager's effect, such as "autocast"
    parent: Obj | None = None  # the unknown object that it is an attribute or an item of
    name = ""  # of that attribute or item; for a known optimizer, its package and class
    is_discarded = False  # the result of a call that is a statement of its own

    def __init__(self, created: int) -> None:
        self.order = created
        self.slots = Slots(created)


class Choice(Value):
    """A choice is one of two values, by a condition. It lives in slots only: `Machine.resolve` picks or merges."""

    def __init__(self, test: Condition, then: Value, otherwise: Value) -> None:
        self.test = test
        self.then = then
        self.otherwise = otherwise
        self.size: int = 1 + sum(side.size for side in (then, otherwise) if isinstance(side, Choice))


UNSET = Value()  # in a slot that one side of a branch did not write
NONE = Const(None)
OTHERS = "<others>"


def is_none(value: Value | None) -> bool:
    """Returns whether an argument is `None` or was left out."""
    return value is None or (isinstance(value, Const) and value.value is None)


def is_opaque(value: Value) -> bool:
    """Returns whether it is an object whose class is not known."""
    return isinstance(value, Obj) and value.cls is None and not value.kind


def storage(value: Value) -> Value:
    """Returns the first tensor to use this one's memory."""
    return (value.base or value) if isinstance(value, Tensor) else value


def items_of(value: Value | None) -> list[Value]:
    """Returns the items of a sequence or the values of a dict, and nothing for anything else."""
    if isinstance(value, Map):
        return list(value.slots.values())
    return value.items if isinstance(value, Seq) else []


def as_list(value: Value) -> list[Value]:
    """Returns the items of a sequence, and anything else as the only item."""
    return value.items if isinstance(value, Seq) else [value]


def callee_of(value: Value) -> Value | None:
    """Returns what was called, if this is the result of a call that was not followed."""
    return value.argument(0) if value.op == "call" else None


def named_dtype(value: Value | None) -> DTypeInfo | None:
    return value.named if isinstance(value, DType) else None
