"""Which class in a file of classes is the model."""

import ast
import inspect
import re
from types import ModuleType

from torch import nn

from fplint.profiler.load.project import Project
from fplint.profiler.load.source import Source, calls_in, last_name, names_in

_MULTIPLIES = re.compile(
    r"Linear|Conv|LSTM|GRU|RNN|Transformer|Attention|linear|conv\dd|matmul|\bb?mm\b|einsum| @ "
    r"|from_pretrained|create_model|models?\."
)


def model_classes(source: Source, module: ModuleType) -> dict[str, type[nn.Module]]:
    found = {name: getattr(module, name, None) for name in source.definitions}
    return {name: cls for name, cls in found.items() if inspect.isclass(cls) and issubclass(cls, nn.Module)}


def outermost(source: Source, classes: dict[str, type[nn.Module]], project: Project) -> list[str]:
    """The classes that are no other's part, narrowed for as long as some evidence tells them apart."""
    reach = {name: _reach(source, name) - {name} for name in classes}
    for call in calls_in(source.tree):  # ResNet(BasicBlock, ...)
        if (name := last_name(call.func)) in reach:
            reach[name] |= {part for value in (*call.args, *call.keywords) for part in names_in(value)} - {name}

    def multiplies(name: str) -> bool:
        parts = (source.definitions[part] for part in {name, *reach[name]} if part in source.definitions)
        return any(_MULTIPLIES.search(ast.unparse(statement)) for part in parts for statement in part.body)

    def is_part(name: str) -> bool:
        return any(name in reach[other] and other not in reach[name] for other in names)

    names = list(classes)
    for evidence in (
        lambda name: not re.search("Loss|Criterion", name),
        lambda name: not is_part(name),
        lambda name: classes[name].forward is not nn.Module.forward,
        multiplies,
        lambda name: any(True for _ in project.calls_of(name)),
        lambda name: any(part in classes and multiplies(part) for part in reach[name]),
    ):
        names = list(filter(evidence, names)) or names
    return names


def _reach(source: Source, name: str) -> set[str]:
    """The file's classes and functions that this one uses, directly or not."""
    found, waiting = set(), [name]
    while waiting:
        current = waiting.pop()
        if current not in found and current in source.definitions:
            found.add(current)
            waiting += names_in(source.definitions[current])
    return found
