"""Reads and writes the items of sequences, dicts and unknown objects."""

from collections.abc import Hashable

from fplint.lint.source import SourceNode
from fplint.lint.stubs import tensors
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.switches import half_site
from fplint.lint.symbolic.values import OTHERS, Const, DType, Map, Number, Obj, Seq, Tensor, Value

CHILDREN = "<children>"  # the slot of a container module


def key_of(value: Value) -> Hashable:
    if isinstance(value, DType) and value.named and not value.named.assumed:
        return ("dtype", value.named.dtype)
    return value.value if isinstance(value, Const) else OTHERS


def child_of(m: Machine, parent: Obj, name: str) -> Obj:
    """Returns an attribute or item of an unknown object. It is unknown too, but the same one each time."""
    child = m.unknown()
    child.op, child.args, child.parent, child.name, child.mixed = "attribute", (parent,), parent, name, parent.mixed
    child.order = child.slots.created = parent.order
    parent.slots[name] = child
    return child


def contents(m: Machine, value: Value) -> Value:
    """Returns the sequence or dict inside a container module, else the value itself."""
    return (m.load(value.slots, CHILDREN) or value) if isinstance(value, Obj) else value


def items_or_unknown(m: Machine, iterable: Value) -> list[Value]:
    """Returns the items of a sequence. One unknown value stands for those of anything else."""
    return iterable.items if isinstance(iterable, Seq) else [m.unknown()]


def element_of(m: Machine, iterable: Value | None) -> Value:
    """Returns one value that stands for every item of a loop over the iterable."""
    iterable = contents(m, iterable) if iterable else None
    if isinstance(iterable, Seq):
        if iterable.op == "shape":
            return Number(integral=True)
        return m.merge_all(iterable.items_in(m.context) if len(iterable.items) <= 16 else ())
    if isinstance(iterable, Tensor) and iterable.library:
        return tensors.apply(m, Call("index", (iterable, Number(integral=True)), {}, None))
    item = m.unknown()
    if iterable:
        item.op, item.args, item.mixed = "item of", (iterable,), iterable.mixed
    if isinstance(iterable, Obj) and iterable.parent and not iterable.cls:  # perhaps a list of a model's layers
        item.parent, iterable.slots[item.order] = iterable, item
    return item


def entry_of(m: Machine, mapping: Map, key: Hashable) -> Value | None:
    if key == OTHERS:
        return m.merge_all(mapping.slots.values()) if 0 < len(mapping.slots) <= 16 else None
    return mapping.slots.get(key) or mapping.slots.get(OTHERS)


def note_lookup(m: Machine, mapping: Map, index: Value) -> None:
    """Notes the keys by which an option would pick a half dtype from a table."""
    if not index.option:
        return
    for key, value in mapping.slots.items():
        if isinstance(key, str) and key not in (OTHERS, index.text) and (site := half_site(value)):
            m.switches.setdefault(((index.option, key),), site)


def remove_entry(m: Machine, mapping: Map, key: Hashable) -> None:
    """Forgets what a removed entry held, or what every entry did if the key is not known."""
    if key == OTHERS:
        for each in list(mapping.slots):
            m.store(mapping.slots, each, m.unknown())
    elif key in mapping.slots:
        m.store(mapping.slots, key, m.unknown())


def get_item(m: Machine, container: Value, index: Value, site: SourceNode | None) -> Value:
    if isinstance(container, Obj) and CHILDREN in container.slots and index.number is None and m.context.loops:
        m.context.loops[-1].repeats = False  # `for i in range(n): self.layers[i]` is a loop over the layers
    container = contents(m, container)
    if isinstance(container, Seq):
        return _item_of_sequence(m, container, index)
    if isinstance(container, Map):
        note_lookup(m, container, index)
        return entry_of(m, container, key_of(index)) or m.unknown()
    if index.text is not None:
        return m.attribute(container, index.text, site)
    if isinstance(container, Obj) and container.cls:
        if container.cls.find("__getitem__"):
            return m.call_method(container, Call("__getitem__", (index,), {}, site))
        return m.unknown()
    is_for_arrays = (
        isinstance(index, Seq) or index.library or index.op in ("slice", "gt", "ge", "lt", "le", "bitwise_not")
    )
    if isinstance(container, Obj) and not is_for_arrays:
        name = f"[{key_of(index)}]"
        return container.slots.get(name) or child_of(m, container, name)
    if isinstance(container, Tensor | Obj):
        return tensors.apply(m, Call("index", (container, index), {}, site))
    return m.unknown()


def _item_of_sequence(m: Machine, sequence: Seq, index: Value) -> Value:
    if index.op == "slice":
        bounds = [bound.value for bound in index.args if isinstance(bound, Const)]
        if sequence.exact and len(bounds) == 3 and all(type(b) in (int, type(None)) for b in bounds) and bounds[2] != 0:
            return Seq(sequence.items[slice(*bounds)])
        return Seq(sequence.items, exact=False, repeats=sequence.repeats, op=sequence.op)
    position = index.number
    if sequence.exact and isinstance(position, int) and -len(sequence.items) <= position < len(sequence.items):
        return sequence.items[position]
    return element_of(m, sequence)


def set_item(m: Machine, container: Value, index: Value, value: Value, site: SourceNode | None) -> Value | None:
    """Returns the container's new value if it is a tensor."""
    container = contents(m, container)
    if isinstance(container, Map):
        m.store(container.slots, key_of(index), value)
    elif isinstance(container, Seq):
        container.items, container.exact = [m.merge_all([*container.items[:16], value])], False
    elif index.text is not None:
        m.set_attribute(container, index.text, value, site)
    elif isinstance(container, Tensor):
        return tensors.apply(m, Call("setitem", (container, index, m.resolve(value)), {}, site))
    elif isinstance(container, Obj):
        m.store(container.slots, f"[{key_of(index)}]", value)
    return None


def unpack(m: Machine, value: Value, count: int) -> list[Value]:
    if isinstance(value, Seq):
        if value.exact and len(value.items) == count:
            return value.items
        if len(value.items) == 1 and isinstance(part := value.items[0], Tensor) and part.op == "split":
            return [tensors.apply(m, Call("index", (part, Const(index)), {}, part.site)) for index in range(count)]
        if value.op != "shape" and len(value.items) != 1:
            return [m.unknown() for _ in range(count)]
    if isinstance(value, Tensor) and value.op == "forward":
        value = value.maybe_module or value
    return [element_of(m, value) for _ in range(count)]
