"""Decide which class in a file of classes is the model."""

import ast
import inspect
import re
from types import ModuleType

from torch import nn

from fplint.targets.definitions.project import Project
from fplint.targets.signatures import signature_of
from fplint.targets.source import Source, calls_in, last_name, names_in

_MULTIPLIES = re.compile(
    r"Linear|Conv|LSTM|GRU|RNN|Transformer|Attention|linear|conv\dd|matmul|\bb?mm\b|einsum| @ "
    r"|from_pretrained|create_model|models?\."
)
_FACTORY = re.compile(r"(build|create|make|get|load|init\w*|define)_(\w+_)?(model|\w*net\w*|cnn|mlp|classifier)")


def model_classes(source: Source, module: ModuleType) -> dict[str, type[nn.Module]]:
    found = {name: getattr(module, name, None) for name in source.definitions}
    return {name: cls for name, cls in found.items() if inspect.isclass(cls) and issubclass(cls, nn.Module)}


def outermost(source: Source, classes: dict[str, type[nn.Module]], project: Project) -> list[str]:
    """Return the classes that may be the whole model. Each test below drops those that fail it, unless all do."""
    reach = {name: _reach(source, name) - {name} for name in classes}
    for call in calls_in(source.tree):  # ResNet(BasicBlock, ...)
        if (name := last_name(call.func)) in reach:
            reach[name] |= {part for value in (*call.args, *call.keywords) for part in names_in(value)} - {name}

    for name, cls in classes.items():  # Seq2Seq(encoder, decoder)
        reach[name] |= {part for part in classes if part.lower() in signature_of(cls).parameters} - {name}
    for factory, made in factories(source, classes).items():
        reach.get(made, set()).update(_reach(source, factory) - {made})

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
    """Return the file's classes and functions that this one uses, directly or not."""
    found, waiting = set(), [name]
    while waiting:
        current = waiting.pop()
        if current not in found and current in source.definitions:
            found.add(current)
            waiting += names_in(source.definitions[current])
    return found


def factories(source: Source, classes: dict[str, type[nn.Module]]) -> dict[str, str]:
    """Map each of the file's functions that build and return a model to the class that it builds, if that is known."""
    found = {}
    for name, function in source.definitions.items():
        if isinstance(function, ast.ClassDef) or name.startswith("_"):
            continue
        nodes = list(ast.walk(function))
        assigned = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
        for value in (node.value for node in nodes if isinstance(node, ast.Return) and node.value):
            made = assigned.get(ast.unparse(value), value)
            while (
                isinstance(made, ast.Call)
                and isinstance(made.func, ast.Attribute)
                and isinstance(made.func.value, ast.Call)
            ):
                made = made.func.value  # Net().to(device)
            callee = last_name(made.func) if isinstance(made, ast.Call) else ""
            if callee in classes or _FACTORY.fullmatch(name):
                found[name] = callee
    return found
