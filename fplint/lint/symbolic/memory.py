"""Holds the trace, and the slots whose writes can be undone and merged after a branch."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import reduce
from typing import TypeVar

from fplint.lint.source import SourceNode
from fplint.lint.symbolic import dtypes, switches
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.context import Condition, Context, Root
from fplint.lint.symbolic.values import UNSET, Choice, Const, DType, Number, Obj, Ref, Role, Seq, Slots, Tensor, Value

V = TypeVar("V", bound=Value)
T = TypeVar("T")
Writes = dict[tuple[int, Hashable], tuple[Slots, Value]]

_MAX_CHOICE_SIZE = 24


class SymbolicMemory:
    def __init__(self) -> None:
        self.context = Context(Root(entry=True), {})
        self.trace: list[Value] = []
        self.clock = 0
        self.switches = switches.Switches()
        self._journal: list[tuple[Slots, Hashable, Value]] = []
        self._branch_start = 0
        self._merged: dict[tuple[Value, Value], Value] = {}

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def record(
        self,
        value: V,
        op: str,
        args: tuple[Value, ...],
        site: SourceNode | None,
        kwargs: Mapping[str, Value] = Value.kwargs,
    ) -> V:
        self.clock += 1
        value.op, value.args, value.kwargs, value.site = op, args, kwargs, site
        value.context, value.order = self.context, self.clock
        self.trace.append(value)
        return value

    def emit(self, event: V, site: SourceNode | None) -> V:
        """Records an event, as a user of the values in its fields."""
        return self.record(event, "", tuple(each for each in vars(event).values() if isinstance(each, Value)), site)

    def unknown(self, role: Role = "", kind: str = "") -> Obj:
        self.clock += 1
        obj = Obj(self.clock)
        obj.role, obj.kind, obj.context = role, kind, self.context
        return obj

    def construct(self, role: Role, call: Call) -> Obj:
        """Returns an instance of a library's class, which remembers the arguments that it was built with."""
        obj = self.unknown(role, call.op)
        obj.site, obj.args, obj.kwargs = call.site, call.args, call.kwargs
        return obj

    def store(self, slots: Slots, key: Hashable, value: Value) -> None:
        # What was created inside the branch does not exist outside it, so there is nothing to undo.
        if slots.created < self._branch_start:
            self._journal.append((slots, key, slots.get(key, UNSET)))
        slots[key] = value

    def load(self, slots: Slots, key: Hashable) -> Value | None:
        value = self.resolve(slots.get(key, UNSET))
        return None if value is UNSET else value

    def isolated(self, run: Callable[[], T]) -> tuple[T, Writes]:
        """Runs the function, undoes its writes, and returns them with its result."""
        mark, outer, context = len(self._journal), self._branch_start, self.context
        self._branch_start = self.tick()
        result = run()
        writes: Writes = {}
        while len(self._journal) > mark:
            slots, key, old = self._journal.pop()
            writes.setdefault((id(slots), key), (slots, slots[key]))
            slots.restore(key, old)
        self._branch_start, self.context = outer, context
        return result, writes

    def commit(self, writes: Writes) -> None:
        """Makes again the writes that `isolated` undid."""
        for (_, key), (slots, value) in writes.items():
            self.store(slots, key, value)

    def join(self, test: Condition, then: Writes, otherwise: Writes) -> None:
        """Stores a choice in each slot that either side of a branch wrote."""
        for place, (slots, _) in (then | otherwise).items():
            old = (slots, slots.get(place[1], UNSET))
            self.store(slots, place[1], self.choose(test, then.get(place, old)[1], otherwise.get(place, old)[1]))

    def choose(self, test: Condition, then: Value, otherwise: Value) -> Value:
        if then is otherwise:
            return then
        choice = Choice(test, then, otherwise)
        self.switches.note_choice(choice)
        return choice if choice.size <= _MAX_CHOICE_SIZE else self.unknown()

    def side(self, choice: Choice) -> Value | None:
        """Returns the alternative that the current path has settled on."""
        assumed = self.context.path.get(choice.test.key)
        if assumed is None:
            return None
        return choice.then if assumed == choice.test.positive else choice.otherwise

    def resolve(self, value: Value) -> Value:
        """Returns one value for a choice: the side that the path or the defaults take, or else what holds for both."""
        while type(value) is Choice:
            if (side := self.side(value)) is not None:
                value = side
            elif value.test.outcome is None:
                return self.merge(self.resolve(value.then), self.resolve(value.otherwise))
            else:
                usual, other = (value.then, value.otherwise) if value.test.outcome else (value.otherwise, value.then)
                value = other if usual is UNSET else usual
        return value

    def merge_all(self, values: Iterable[Value]) -> Value:
        merged = reduce(self.merge, map(self.resolve, values), UNSET)
        return self.unknown() if merged is UNSET else merged

    def merge(self, a: Value, b: Value) -> Value:
        """Returns what holds for both. A side that is unset or None is dropped, since code that uses it would fail."""
        if a is b or b is UNSET:
            return a
        if a is UNSET:
            return b
        if (a, b) not in self._merged:
            self._merged[a, b] = self._merge(a, b)
        return self._merged[a, b]

    def _merge(self, a: Value, b: Value) -> Value:
        for one, other in ((a, b), (b, a)):
            if isinstance(one, Const) and one.value is None and not isinstance(other, Const | DType):
                return other
        if isinstance(a, Const) and isinstance(b, Const) and a.value == b.value:
            return a
        if isinstance(a, Ref) and isinstance(b, Ref) and a.name == b.name:
            return a
        if isinstance(a, Obj) and isinstance(b, Obj) and a.cls and a.cls is b.cls and not a.role:
            return a  # two instances of one class: either can happen, so one of them stands for both
        if a.is_scalar and b.is_scalar:
            return Number("either", (a, b))
        if isinstance(a, DType) or isinstance(b, DType):
            return DType(dtypes.either(a.named, b.named) if isinstance(a, DType) and isinstance(b, DType) else None)
        if isinstance(a, Seq) and isinstance(b, Seq):
            if a.exact and b.exact and len(a.items) == len(b.items):
                return Seq([self.merge_all(pair) for pair in zip(a.items, b.items, strict=True)])
            return Seq((a.items + b.items)[:_MAX_CHOICE_SIZE], exact=False, repeats=a.repeats or b.repeats)
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            return self._merge_tensors(a, b)
        merged = self.unknown(a.role if a.role == b.role else "")
        merged.op, merged.args, merged.mixed = "either", (a, b), a.mixed and b.mixed
        return merged

    def _merge_tensors(self, a: Value, b: Value) -> Tensor:
        merged = self.record(Tensor(), "either", (a, b), None)
        merged.precision = dtypes.either(a.precision, b.precision)
        merged.library, merged.mixed = a.library or b.library, a.mixed and b.mixed
        candidates = {side.maybe_module if isinstance(side, Tensor) else side for side in (a, b)}
        if len(candidates) == 1 and isinstance(maybe_module := candidates.pop(), Obj):
            merged.maybe_module = maybe_module
        return merged
