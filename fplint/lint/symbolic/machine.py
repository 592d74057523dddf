"""What the parts of the interpreter share, and how they call each other."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum

import libcst as cst

from fplint.lint.symbolic.context import Context, Root
from fplint.lint.symbolic.state import State
from fplint.lint.symbolic.values import Call, Choice, Class, Function, Scope, Slots, Test, Value


class Exit(Enum):
    """How a statement ends, if not by going on to the next."""

    JUMP = "return, break or continue"
    RAISE = "raise"


@dataclass
class Frame:
    scope: Scope
    function: Function | None = None
    returns: list[tuple[tuple[Test, ...], Value]] = field(default_factory=list)
    yields: list[tuple[Context, Value]] = field(default_factory=list)
    tests: tuple[Test, ...] = ()  # those assumed true since the function was entered


class Machine(State, ABC):
    def __init__(self) -> None:
        super().__init__()
        self.globals = Scope(Slots(0), None)
        self.frame = Frame(self.globals)
        self.process = Slots(0)  # process-wide state: the default dtype, command-line options
        self.definitions: dict[cst.CSTNode, Function | Class] = {}
        self.visitors: defaultdict[cst.CSTNode, set[Root]] = defaultdict(set)
        self.trial_runs: dict[cst.CSTNode, Root] = {}  # of definitions, on made-up arguments
        self.launched: set[cst.CSTNode] = set()
        self.active: list[cst.CSTNode] = []
        self.call_counts: Counter[cst.CSTNode] = Counter()
        self.tested: set[Hashable] = set()
        self.undo_after_root: list[tuple[Slots, Hashable, Value]] = []

    @abstractmethod
    def evaluate(self, node: cst.BaseExpression) -> Value:
        """The value of an expression, which may be a `Choice`."""

    @abstractmethod
    def execute(self, statements: Sequence[cst.CSTNode]) -> Exit | None: ...

    @abstractmethod
    def call(self, callee: Value, call: Call) -> Value: ...

    @abstractmethod
    def call_method(self, receiver: Value, call: Call) -> Value: ...

    @abstractmethod
    def attribute(self, value: Value, name: str, node: cst.CSTNode | None) -> Value: ...

    @abstractmethod
    def set_attribute(self, target: Value, name: str, value: Value, node: cst.CSTNode | None) -> None: ...

    @abstractmethod
    def assign(self, target: cst.BaseExpression, value: Value, node: cst.CSTNode | None = None) -> None: ...

    def value(self, node: cst.BaseExpression) -> Value:
        value = self.evaluate(node)
        return self.resolve(value) if type(value) is Choice else value

    def within(self, context: Context, run: Callable[[], Value]) -> Value:
        outer, self.context = self.context, context
        result = run()
        self.context = outer
        return result

    def store_for_now(self, slots: Slots, key: Hashable, value: Value, old: Value) -> None:
        """Store what the next root must not see: nothing says that, say, an export runs before training."""
        if slots.born < self.context.root.order:
            self.undo_after_root.append((slots, key, old))
        self.store(slots, key, value)
