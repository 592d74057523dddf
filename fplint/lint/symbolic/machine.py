"""Holds the state of a run, and declares the methods through which stubs call back into the interpreter."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

import libcst as cst

from fplint.lint.source import SourceFile, SourceNode
from fplint.lint.symbolic.callables import Call, LexicalScope, UserClass, UserFunction
from fplint.lint.symbolic.context import Condition, Context, Root, Scenario
from fplint.lint.symbolic.memory import SymbolicMemory
from fplint.lint.symbolic.values import Choice, Const, Ref, Slots, Value


class Exit(Enum):
    """A statement that does not go on to the next one ends in one of these ways."""

    JUMP = "return, break or continue"
    RAISE = "raise"


class ImportUse(Enum):
    """An imported name is used in one of these ways."""

    CALL = "called"
    BASE = "inherited from"
    DTYPE = "passed as a dtype"
    NUMBER = "used in arithmetic"


@dataclass
class Frame:
    scope: LexicalScope
    function: UserFunction | None = None
    returns: list[tuple[tuple[Condition, ...], Value]] = field(default_factory=list)
    yields: list[tuple[Context, Value]] = field(default_factory=list)
    tests: tuple[Condition, ...] = ()  # those assumed true since the function was entered


class Machine(SymbolicMemory, ABC):
    def __init__(self, file: SourceFile, options: Mapping[str, object], scenario: Scenario | None) -> None:
        super().__init__()
        self.options = options  # the values that this run gives options, in place of their defaults
        self.scenario = scenario
        self.globals = LexicalScope(file, Slots(0), None)
        self.frame = Frame(self.globals)
        self.process = Slots(0)  # process-wide state: the default dtype, command-line options
        self.definitions: dict[cst.CSTNode, UserFunction | UserClass] = {}
        self.callers: defaultdict[cst.CSTNode, set[Root]] = defaultdict(set)  # the roots that call each function
        self.trial_runs: dict[cst.CSTNode, Root] = {}  # of definitions, on made-up arguments
        self.first_runs: dict[Hashable, Root] = {}  # of modules in a scenario
        self.launched: set[cst.CSTNode] = set()  # the functions that the script hands to a library to run
        self.active: list[cst.CSTNode] = []  # the functions that are running
        self.call_counts: Counter[cst.CSTNode] = Counter()
        self.tested: set[Hashable] = set()  # the keys of the conditions that have been branched on
        self.undo_after_root: list[tuple[Slots, Hashable, Value]] = []

    @abstractmethod
    def evaluate(self, node: cst.BaseExpression) -> Value:
        """Returns the value of an expression, which may be a `Choice`."""

    @abstractmethod
    def execute(self, statements: Sequence[cst.CSTNode]) -> Exit | None: ...

    @abstractmethod
    def call(self, callee: Value, request: Call) -> Value: ...

    @abstractmethod
    def call_method(self, receiver: Value, request: Call) -> Value: ...

    @abstractmethod
    def attribute(self, value: Value, name: str, site: SourceNode | None) -> Value: ...

    @abstractmethod
    def set_attribute(self, target: Value, name: str, value: Value, site: SourceNode | None) -> None: ...

    @abstractmethod
    def assign(self, target: cst.BaseExpression, value: Value, site: SourceNode | None = None) -> None: ...

    @abstractmethod
    def follow(self, imported: Ref, use: ImportUse, args: Sequence[Value] = ()) -> Value | None:
        """Returns what another first-party file defines under this name, if that may matter for such a use."""

    @abstractmethod
    def load_global(self, scope: LexicalScope, name: str) -> Value | None:
        """Returns a top-level name of a file that is read only as far as it is needed."""

    def site(self, node: cst.CSTNode) -> SourceNode:
        scope = self.frame.scope
        return SourceNode(scope.file, node, scope.called_from)

    def operand(self, value: Value) -> Value:
        """Returns the number that an imported constant stands for, and anything else as it is."""
        return (self.follow(value, ImportUse.NUMBER) or value) if type(value) is Ref else value

    def option(self, name: str, usual: Value) -> Value:
        """Returns the value that this run gives an option, or else the usual one, marked as the option's."""
        value = Const(self.options[name], usual.site) if name in self.options else usual
        if isinstance(value, Const) or not value.library:
            value.option = value.option or name
        return value

    def value(self, node: cst.BaseExpression) -> Value:
        """Returns what `evaluate` does, with a choice resolved."""
        value = self.evaluate(node)
        return self.resolve(value) if type(value) is Choice else value

    def within(self, context: Context, run: Callable[[], Value]) -> Value:
        outer, self.context = self.context, context
        result = run()
        self.context = outer
        return result

    def store_for_root(self, slots: Slots, key: Hashable, value: Value, old: Value) -> None:
        """Stores a value that the next root must not see: nothing says that an export, say, runs before training."""
        if slots.created < self.context.root.order:
            self.undo_after_root.append((slots, key, old))
        self.store(slots, key, value)
