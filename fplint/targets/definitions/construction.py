"""Write the call that builds a model class, as source that the user can copy and change."""

import ast
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from fplint.targets.definitions.project import Project
from fplint.targets.signatures import required, signature_of
from fplint.targets.source import calls_in

BLANK = "..."

_CONFIG_ARGUMENT = re.compile(r"(\w+_)?(config|configs|cfg|conf|args|params|hparams|hp|opts?|options)")
_CONFIG_CLASS = re.compile(r"\w*(Config|Configuration|Cfg|CFG|Args|Arguments|Params|Dimensions|Options)|config")
_DATA_SIZE = "100"
# Only what the data decides is ever guessed. A guessed width or depth would be another model.
_GUESSES = {
    r"(n|num|nb|no|number|out|output)_?(of_)?(class|classes|labels|categories)|class_?(num|count)|classes": "10",
    r"(in|input|n|num|img|image)_?(channels?|chans|ch)|nc": "3",
    r"(\w+_)?vocab(ulary)?_?(size|len|num)|(n|num)_?(vocab|tokens?|words)": "1000",
    r"(\w+_)?drop(out)?(_?(p|prob|rate|ratio))?": "0.0",
    r"(n|num)_?actions?|actions?_?(size|dim|num)s?|(out|output)_?(size|dim)|(n|num)_?outputs?": "10",
    r"(n|num)_?(observations|states|inputs)|(state|obs|observation)_?(size|dim)": "16",
    r"(up)?scale_factor": "2",
    r"(n|num)_?(users|items)|(user|item)_?num": "1000",
    r"(sos|bos|eos|unk)_?(idx|index|id)": "1",
    r"device": "'cpu'",
    r"n?_?gpus?": "1",
    r"seed|pad(ding)?_?(idx|index|id)": "0",
    r"lr|learning_rate": "0.001",
}


@dataclass(frozen=True)
class Construction:
    call: str  # with BLANK for each argument that only the user knows
    taken_from: tuple[str, ...]  # files that gave values
    guessed: tuple[str, ...]  # arguments

    def __str__(self) -> str:
        origins = [f"values from {', '.join(self.taken_from)}"] if self.taken_from else []
        if self.guessed:
            origins.append(f"a guess for {', '.join(self.guessed)}")
        return f"{self.call}, with {' and '.join(origins) or 'its defaults'}"


def has_blank(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Constant) and node.value is Ellipsis for node in ast.walk(tree))


def is_config_class(name: str) -> bool:
    return bool(_CONFIG_CLASS.fullmatch(name))


def namespace_of(module: ModuleType) -> dict[str, Any]:
    """Return the names that a call in TARGET may use."""
    return {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "SimpleNamespace": SimpleNamespace} | vars(module)


def construction(
    name: str, module: ModuleType, project: Project, ask_for: re.Pattern[str] | None = None
) -> Construction:
    """Write the call that builds `name`. Arguments that match `ask_for` are left blank even if they have a default."""
    writer = _CallWriter(module, project, ask_for)
    call = writer.call(name)
    return Construction(call, tuple(dict.fromkeys(writer.taken_from)), tuple(writer.guessed))


class _CallWriter:
    def __init__(self, module: ModuleType, project: Project, ask_for: re.Pattern[str] | None) -> None:
        self._ask_for = ask_for
        self._names = vars(module)
        self._project = project
        self._with_data_sizes = replace(project, data_size=_DATA_SIZE)
        self.taken_from: list[str] = []
        self.guessed: list[str] = []

    def call(self, name: str, outer: tuple[str, ...] = ()) -> str:
        arguments = []
        for parameter in signature_of(self._names[name]).parameters.values():
            is_asked_for = self._ask_for and self._ask_for.fullmatch(parameter.name)
            if not is_asked_for and parameter not in required(self._names[name]):
                continue
            value = BLANK if is_asked_for else self._argument(name, parameter, (*outer, name))
            arguments.append(value if parameter.kind is parameter.POSITIONAL_ONLY else f"{parameter.name}={value}")
        return f"{name}({', '.join(arguments)})"

    def _argument(self, owner: str, parameter: inspect.Parameter, outer: tuple[str, ...]) -> str:
        name = parameter.name
        if (part := self._class_for(owner, parameter)) and part not in outer:
            return self.call(part, outer)
        if _CONFIG_ARGUMENT.fullmatch(name) and not self._from_call_sites(self._project, owner, name):
            return self._settings_object(name)
        return self._value(name, lambda project: self._from_call_sites(project, owner, name))

    def _value(self, name: str, trace: Callable[[Project], tuple[str, str] | None]) -> str:
        """Return the project's own value, or a guess where the name or the project shows that the data decides it.

        `trace` looks the argument up in a project, and gives its value and where that was found.
        """
        if found := trace(self._project):
            self.taken_from.append(found[1])
            return found[0]
        guess = next((value for pattern, value in _GUESSES.items() if re.fullmatch(pattern, name, re.IGNORECASE)), None)
        if guess is None and (found := trace(self._with_data_sizes)):
            guess = found[0]
        if guess:
            self.guessed.append(name)
        return guess or BLANK

    def _class_for(self, owner: str, parameter: inspect.Parameter) -> str | None:
        """Return the file's class for a config, or for a part such as `encoder`."""
        classes = [name for name, value in self._names.items() if inspect.isclass(value)]
        hint = getattr(parameter.annotation, "__name__", str(parameter.annotation))
        if hint in self._project.source.definitions or (hint in classes and _CONFIG_CLASS.fullmatch(hint)):
            return hint
        if not _CONFIG_ARGUMENT.fullmatch(parameter.name):
            part = parameter.name.replace("_", "").lower()
            return next((name for name in classes if name.lower() == part and part.endswith("coder")), None)
        declared = getattr(self._names[owner], "config_class", None)
        return max(
            filter(_CONFIG_CLASS.fullmatch, classes),
            key=lambda name: (self._names[name] is declared, name.startswith(owner), name[:3] == owner[:3]),
            default=None,
        )

    def _from_call_sites(self, project: Project, owner: str, name: str) -> tuple[str, str] | None:
        order = list(signature_of(self._names[owner]).parameters)
        for file, call in project.calls_of(owner):
            given = dict(zip(order, call.args, strict=False)) | {word.arg: word.value for word in call.keywords}
            if name in given and (value := project.value(given[name], file)):
                return value, file.path.name
        return None

    def _settings_object(self, name: str) -> str:
        """Write an object with just the fields that the file reads, for an `args` or `config` that has no class."""
        fields: dict[str, None] = {}
        keys: dict[str, None] = {}
        methods = {call.func for call in calls_in(self._project.source.tree)}
        for node in ast.walk(self._project.source.tree):
            if (
                node not in methods
                and isinstance(node, ast.Attribute | ast.Subscript)
                and ast.unparse(node.value) in (name, f"self.{name}")
            ):
                if isinstance(node, ast.Attribute):
                    fields[node.attr] = None
                elif isinstance(node.slice, ast.Constant):
                    keys[str(node.slice.value)] = None
        if keys:
            return f"{{{', '.join(f'{key!r}: {self._setting(key)}' for key in keys)}}}"
        return f"SimpleNamespace({', '.join(f'{field}={self._setting(field)}' for field in fields)})"

    def _setting(self, name: str) -> str:
        def trace(project: Project) -> tuple[str, str] | None:
            value = project.setting(name)
            return (value, "the project's settings") if value else None

        return self._value(name, trace)
