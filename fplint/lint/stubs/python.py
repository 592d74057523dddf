"""Stubs Python's built-in functions and containers, and a little of its library."""

import builtins
import math
import re

import libcst as cst

from fplint.lint.stubs import arithmetic, layers, modules, tensors
from fplint.lint.stubs.containers import (
    contents,
    element_of,
    entry_of,
    items_or_unknown,
    key_of,
    note_lookup,
    remove_entry,
)
from fplint.lint.stubs.registry import function, method
from fplint.lint.symbolic import dtypes
from fplint.lint.symbolic.callables import Call, Partial, Super
from fplint.lint.symbolic.context import NOWHERE
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import NONE, OTHERS, Const, Map, Number, Obj, Ref, Seq, Tensor, Value

_SHORT_LOOP = 32  # passes; fewer cannot lose much of a total
_MAX_LIST_LENGTH = 64


@function("builtins", "super")
def _super(m: Machine, call: Call) -> Value | None:
    running, invocation = m.frame.function, m.context.call
    if running and running.cls and invocation and invocation.receiver:
        return Super(invocation.receiver, running.cls)
    return None


@function("builtins", "len int round id ord")
def _integer(m: Machine, call: Call) -> Value:
    given = contents(m, call.args[0]) if call.args else NONE
    if call.op == "int" and given.number is not None:
        return arithmetic.fold("int", int, (given,), call.site)
    return Number(call.op, call.args, integral=len(call.args) == 1)


@function("builtins", "float")
def _float(m: Machine, call: Call) -> Value:
    given = call.argument(0) or NONE
    if isinstance(given, Const):
        try:
            return Const(float(given.value), call.site, given.default)
        except (TypeError, ValueError):
            return Number()
    return item(m, given, call) if given.library else Number("float", call.args)


@method("tensor ?", "item")
def item(m: Machine, tensor: Value, call: Call) -> Value:
    return m.record(Number(integral=tensor.dtype in (dtypes.INT, dtypes.BOOL)), "item", (tensor,), call.site)


@method("tensor ?", "size numel dim nelement")
def _size(m: Machine, tensor: Tensor | Obj, call: Call) -> Value | None:
    is_whole_shape = call.op == "size" and not call.args and not call.kwargs
    return tensors.attribute(m, tensor, "shape", call.site) if is_whole_shape else Number(integral=True)


@function("builtins", "bool")
def _bool(m: Machine, call: Call) -> Value:
    return Number("not", (Number("not", call.args[:1]),)) if call.args else Const(False)


@function("builtins", "isinstance hasattr callable issubclass any all")
def _predicate(m: Machine, call: Call) -> Value:
    if call.op == "isinstance" and len(call.args) == 2 and isinstance(kind := call.args[1], Ref):
        given = call.args[0]
        if kind.name == "builtins.str" and (given.text is not None or given.op == "dtype"):
            return Const(given.text is not None)
        if kind.name in ("builtins.list", "builtins.tuple") and modules.is_module(given):
            return Const(False)
        if kind.name == "torch.Tensor" and given.library:
            return Const(given.library == "torch", default=True)
    return Number(call.op, call.args)


@function("builtins", "abs min max")
def _extreme(m: Machine, call: Call) -> Value:
    if call.args and all(arg.is_scalar for arg in call.args):
        return arithmetic.fold(call.op, getattr(builtins, call.op), call.args, call.site)
    if call.op == "abs":
        return tensors.apply(m, call)
    return Number(call.op, call.args) if any(arg.is_scalar for arg in call.args) else m.unknown()


@function("builtins", "sum")
def _sum(m: Machine, call: Call) -> Value:
    term = element_of(m, call.argument(0))
    if isinstance(term, Tensor):
        return tensors.apply(m, Call("add", (term, m.unknown() if not term.library else term), {}, call.site))
    total = m.unknown()
    total.mixed = term.mixed
    if call.args and not _is_declared_whole(m, call.args[0]):
        total.op, total.args = "total", (call.args[0],)
    return total


def _is_declared_whole(m: Machine, items: Value) -> bool:
    """Returns whether this is a parameter of the running function that is annotated as holding flags or counts."""
    if m.frame.function is None:
        return False
    for parameter in m.frame.function.definition.params.params:
        if parameter.annotation and m.frame.scope.slots.get(parameter.name.value) is items:
            words = set(re.findall(r"\w+", cst.Module([]).code_for_node(parameter.annotation.annotation)))
            return "float" not in words and not words.isdisjoint(("bool", "int"))
    return False


@function("math", "sqrt log log2 log10 exp pow sin cos tan floor ceil isnan")
def call_math(m: Machine, call: Call) -> Value:
    operation = getattr(math, call.op, None)
    return arithmetic.fold(call.op, operation, call.args, call.site) if operation else Number()


@function("builtins", "print repr str type")
def _inspect(m: Machine, call: Call) -> Value:
    given = call.argument(0)
    if call.op == "type" and isinstance(given, Obj) and given.cls:
        return given.cls
    return given if call.op == "str" and given is not None and given.text is not None else m.unknown()


@function("builtins", "getattr")
def _getattr(m: Machine, call: Call) -> Value | None:
    if len(call.args) < 2:
        return None
    owner, name = call.args[:2]
    if name.text is None:
        return m.attribute(owner, OTHERS, call.site) if isinstance(owner, Obj) else m.unknown()
    return m.attribute(owner, name.text, call.site)


@function("builtins", "setattr")
def _setattr(m: Machine, call: Call) -> Value:
    if len(call.args) == 3:
        m.set_attribute(call.args[0], call.args[1].text or OTHERS, call.args[2], call.site)
    return NONE


@function("builtins tqdm", "range trange")
def _range(m: Machine, call: Call) -> Value:
    is_short = all(
        isinstance(arg, Const) and not arg.default and abs(arg.number or 0) <= _SHORT_LOOP for arg in call.args
    )
    return Seq(
        [Number("counter", integral=True)], exact=False, repeats=True, op="short range" if is_short else "sequence"
    )


@function("builtins tqdm itertools", "list tuple set iter reversed sorted tqdm cycle islice")
def _listed(m: Machine, call: Call) -> Value | None:
    given = contents(m, call.args[0]) if call.args else Seq([])
    if isinstance(given, Seq):
        same_order = call.op in ("list", "tuple", "iter", "tqdm")
        return Seq(given.items, given.exact and same_order, given.repeats or call.op == "cycle", given.op)
    return given if isinstance(given, Obj) and not given.cls else None


@function("builtins", "next")
def _next(m: Machine, call: Call) -> Value:
    return element_of(m, call.argument(0))


@function("builtins", "zip enumerate")
def _zip(m: Machine, call: Call) -> Value | None:
    iterables = call.args[:1] if call.op == "enumerate" else call.args
    columns = [contents(m, arg) for arg in iterables]
    if not columns or call.is_open:
        return None
    lists = [column.items for column in columns if isinstance(column, Seq) and column.exact]
    exact = len(lists) == len(columns)
    rows = [*zip(*lists, strict=False)] if exact else [tuple(element_of(m, column) for column in columns)]
    counted = [(Number(integral=True), *row) if call.op == "enumerate" else row for row in rows]
    return Seq([Seq(row) for row in counted], exact, repeats=all(column.repeats for column in columns))


@function("itertools", "chain")
def _chain(m: Machine, call: Call) -> Value:
    items = [item for arg in call.args for item in items_or_unknown(m, arg)]
    return Seq(items[:_MAX_LIST_LENGTH], exact=False, repeats=any(arg.repeats for arg in call.args))


@function("builtins", "filter map")
def _filter(m: Machine, call: Call) -> Value | None:
    if len(call.args) != 2 or not isinstance(source := call.args[1], Seq):
        return None
    items = source.items[:8]
    results = [m.resolve(m.call(call.args[0], Call("", (each,), {}, call.site))) for each in items]
    if call.op == "map":
        return Seq(results, source.exact and len(items) == len(source.items), source.repeats)
    for each, kept in zip(items, results, strict=True):
        if isinstance(each, Tensor) and kept.op != "requires_grad":
            each.selected = True
    return Seq(items, exact=False, repeats=source.repeats)


@function("builtins collections", "dict OrderedDict")
def _dict(m: Machine, call: Call) -> Value:
    mapping, given = Map(m.tick()), call.argument(0)
    if isinstance(given, Map):
        mapping.slots.update(given.slots)
    elif given is not None:
        for pair in items_or_unknown(m, given):
            key, value = pair.items if isinstance(pair, Seq) and len(pair.items) == 2 else (pair, m.unknown())
            mapping.slots[key_of(key)] = value
    mapping.slots.update(call.kwargs.items())
    if call.is_open:
        mapping.slots[OTHERS] = m.unknown()
    return mapping


@function("functools", "partial")
def _partial(m: Machine, call: Call) -> Value | None:
    return Partial(call.args[0], call.args[1:], call.kwargs) if call.args and not call.is_open else None


@function("functools", "reduce")
def _reduce(m: Machine, call: Call) -> Value | None:
    items = call.argument(1)
    if not (isinstance(items, Seq) and items.exact and 0 < len(items.items) <= 8):
        return None
    first, *rest = *call.args[2:3], *items.items
    for item in rest:
        first = m.resolve(m.call(call.args[0], Call("", (first, item), {}, call.site)))
    return first


@function("typing", "cast")
def _typed(m: Machine, call: Call) -> Value | None:
    return call.argument(1)


@method("list", "append add insert extend")
def _append(m: Machine, items: Seq, call: Call) -> Value:
    added = list(call.args[-1:])
    if call.op == "extend":
        added = added[0].items[:_MAX_LIST_LENGTH] if added and isinstance(added[0], Seq) else [m.unknown()]
    added = [layers.optional(m, each, items) for each in added]
    kept = {each: items.added_in.get(each, NOWHERE) for each in items.items}
    items.added_in = kept | {each: NOWHERE if each in kept else m.context for each in added}
    items.repeats |= any(loop.repeats for loop in m.context.loops)
    items.exact = False
    items.items = (added + items.items if call.op == "insert" else items.items + added)[-_MAX_LIST_LENGTH:]
    return NONE


@method("list", "pop")
def _pop(m: Machine, items: Seq, call: Call) -> Value:
    items.exact = False
    return element_of(m, items)


@method("dict", "get pop setdefault")
def _get(m: Machine, mapping: Map, call: Call) -> Value | None:
    if not call.args:
        return None
    key, fallback = key_of(call.args[0]), call.argument(1) or NONE
    note_lookup(m, mapping, call.args[0])
    found = entry_of(m, mapping, key)
    if found is None and call.op == "setdefault":
        m.store(mapping.slots, key, fallback)
    elif call.op == "pop":
        remove_entry(m, mapping, key)
    return found or fallback.as_default()


@method("dict", "clear popitem")
def _clear(m: Machine, mapping: Map, call: Call) -> Value:
    remove_entry(m, mapping, OTHERS)
    return m.unknown()


@method("dict", "items values")
def _entries(m: Machine, mapping: Map, call: Call) -> Value:
    values = list(mapping.slots.values())[:_MAX_LIST_LENGTH] or [m.unknown()]
    return Seq([Seq([m.unknown(), value]) if call.op == "items" else value for value in values], exact=False)


@method("dict", "update")
def _update(m: Machine, mapping: Map, call: Call) -> Value:
    given = call.argument(0) or Map(0)
    entries = given.slots if isinstance(given, Map) else {key: m.unknown() for key in (*mapping.slots, OTHERS)}
    for key, value in (*entries.items(), *call.kwargs.items()):
        m.store(mapping.slots, key, value)
    return NONE


@method("str", "lower startswith endswith")
def _string_method(m: Machine, string: Const, call: Call) -> Value | None:
    if call.op == "lower":
        lowered = Const(string.value.lower(), string.site, string.default)
        lowered.option = string.option
        return lowered
    part = call.args[0].text if call.args else None
    return None if part is None else Const(getattr(string.value, call.op)(part), None, string.default)


@method("module", "cpu to_empty share_memory")
@method("parser", "add_argument_group add_mutually_exclusive_group")
def _return_self(m: Machine, receiver: Obj, call: Call) -> Value:
    return receiver
