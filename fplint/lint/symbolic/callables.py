"""Defines the functions and classes of the linted code, and a call that is about to be made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import libcst as cst

from fplint.lint.source import SourceFile, SourceNode
from fplint.lint.symbolic.context import Root
from fplint.lint.symbolic.values import Obj, Slots, Value

Binding = Literal["", "staticmethod", "classmethod", "property"]


@dataclass(eq=False)
class LexicalScope:
    file: SourceFile
    slots: Slots
    parent: LexicalScope | None
    outer_names: dict[str, LexicalScope] = field(default_factory=dict)  # declared global or nonlocal
    is_class: bool = False
    called_from: SourceNode | None = None  # see `SourceNode`

    def child(self, slots: Slots, is_class: bool = False) -> LexicalScope:
        return LexicalScope(self.file, slots, self, is_class=is_class, called_from=self.called_from)

    @property
    def outermost(self) -> LexicalScope:
        return self.parent.outermost if self.parent else self


@dataclass(eq=False)
class UserFunction(Value):
    name: str
    definition: cst.FunctionDef | cst.Lambda
    scope: LexicalScope
    root: Root
    decorators: tuple[Value, ...] = ()
    binding: Binding = ""
    cls: UserClass | None = None

    @property
    def takes_receiver(self) -> bool:
        """Returns whether its first parameter is `self` or `cls`."""
        return self.cls is not None and self.binding != "staticmethod"


@dataclass(eq=False)
class UserClass(Value):
    name: str
    slots: Slots
    method_order: list[UserClass]  # itself, then its bases in this file
    external_bases: list[str]  # the dotted names of the others; "" for one that is not known
    fields: list[str]  # annotated names, which a dataclass takes as arguments
    root: Root
    instances: list[Obj] = field(default_factory=list)

    def find(self, name: str, after: UserClass | None = None) -> Value | None:
        start = self.method_order.index(after) + 1 if after in self.method_order else 0
        return next((cls.slots[name] for cls in self.method_order[start:] if name in cls.slots), None)


@dataclass(eq=False)
class Partial(Value):
    """A partial is a callable with some arguments given, such as a bound method."""

    target: Value
    given: tuple[Value, ...]
    keywords: Mapping[str, Value] = field(default_factory=dict)


@dataclass(eq=False)
class Super(Value):
    instance: Value
    cls: UserClass


class Call(Value):
    """A call is about to be made. `op` is the last part of the callee's name."""

    def __init__(
        self,
        op: str,
        args: Sequence[Value],
        kwargs: Mapping[str, Value],
        site: SourceNode | None,
        is_open: bool = False,
    ) -> None:
        self.op = op
        self.args = tuple(args)
        self.kwargs = kwargs
        self.site = site
        self.is_open = is_open  # `**kwargs` may pass more
