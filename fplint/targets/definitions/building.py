"""Build the model that a module offers, or that TARGET names in it."""

import ast
import difflib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from types import ModuleType
from typing import Any

from torch import nn

from fplint.domain.errors import FplintError
from fplint.profiler.usercode import UserCodeError, user_code
from fplint.targets.definitions.classes import factories, model_classes, outermost
from fplint.targets.definitions.construction import (
    BLANK,
    Construction,
    construction,
    has_blank,
    is_config_class,
    namespace_of,
)
from fplint.targets.definitions.project import Project
from fplint.targets.request import Request
from fplint.targets.signatures import required, signature_of, takes_any_positional
from fplint.targets.sizing import built_if_it_fits
from fplint.targets.source import Source

_SIZES = re.compile(r"(n|num)_?(hidden_)?(layers?|blocks)|depth|dim|d_model|n_embd|hidden_size|width")


@dataclass(frozen=True)
class Built:
    model: Any
    target: str  # what names it, after the colon
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Builder:
    request: Request
    place: str  # the target before the colon
    module: ModuleType
    source: Source

    @cached_property
    def _classes(self) -> dict[str, type[nn.Module]]:
        return model_classes(self.source, self.module)

    @cached_property
    def _factories(self) -> dict[str, str]:
        return factories(self.source, self._classes)

    @cached_property
    def _project(self) -> Project:
        return Project(self.source)

    def unnamed(self) -> Built:
        """Choose and build the model of a target that names only a file."""
        if callable(get_model := getattr(self.module, "get_model", None)) and not required(get_model):
            return self.named("get_model")
        if inspect.isclass(model := getattr(self.module, "Model", None)) and issubclass(model, nn.Module):
            return self.named("Model")
        classes = outermost(self.source, self._classes, self._project)
        instances = [
            name
            for name, value in vars(self.module).items()
            if isinstance(value, nn.Module) and list(value.parameters())
            if not classes or type(value).__name__ in classes
        ]
        names = instances or classes or list(self._factories)
        if not names:
            raise FplintError(
                f"{self.place} defines no model. Give it a `get_model()` or a torch.nn.Module class, "
                f"or name a model or a function of tensors as {self.place}:NAME"
            )
        why = "the file's outermost class" if names is classes else "the only one that the file builds"
        if names is classes and len(names) > 1 and all(map(self._project.builds_elsewhere, names)):
            why = f"the longest of the classes that its project builds ({', '.join(names)})"
            names = [max(names, key=lambda name: len(ast.dump(self.source.definitions[name])))]
        if len(names) > 1:
            calls = instances or [self._construction(name).call for name in names]
            fill = ", and fill in each ..." if any(BLANK in call for call in calls) else ""
            raise self._suggesting(f"{self.place} has several models. Name one{fill}:", calls)
        built = self.named(names[0])
        if classes and len(self._classes) <= 1:
            return built
        note = f"The model is {names[0]}, {why}. Name another as {self.place}:NAME."
        return replace(built, assumptions=(note, *built.assumptions))

    def named(self, name: str) -> Built:
        """Build what follows the target's colon: an instance, a class, a function or a call."""
        try:
            tree = ast.parse(name, mode="eval")
        except (SyntaxError, ValueError) as error:
            raise FplintError(f"cannot read {name!r} in the target: write a name, or a call such as Net(64)") from error
        if has_blank(tree):
            raise FplintError(f"replace each {BLANK} in {name} with a value")
        if not all(part.isidentifier() for part in name.split(".")):
            return Built(self._evaluate(name), name)
        value = look_up(self.module, name, self.place)
        if not self._is_factory(name, value):
            return Built(value, name)
        if name == "Model" and hasattr(self.module, "get_init_inputs"):
            with user_code("Model(*get_init_inputs())"):
                arguments = self.module.get_init_inputs()
                return Built(value(**arguments) if isinstance(arguments, dict) else value(*arguments), name)
        if "." in name or not _parameters(value):
            return Built(self._evaluate(f"{name}()"), name)
        return self._constructed(name)

    def _is_factory(self, name: str, value: Any) -> bool:
        """Return whether the value builds a model. A function of tensors, by contrast, needs arguments."""
        if inspect.isclass(value) or name in ("get_model", *self._factories):
            return True
        if not inspect.isfunction(value) and not inspect.ismethod(value):
            return False
        return not required(value) and not takes_any_positional(value)

    def _construction(self, name: str) -> Construction:
        """Return the class's own call, unless a factory for it leaves less to fill in."""
        names = [name, *(factory for factory, made in self._factories.items() if made == name)]
        options = [construction(each, self.module, self._project) for each in names]
        return min(options, key=lambda option: option.call.count(BLANK))

    def _constructed(self, name: str) -> Built:
        chosen = self._construction(name)
        if BLANK in chosen.call:
            problem = f"{name} needs arguments that {self.place} does not give. Fill in each {BLANK}:"
            raise self._suggesting(problem, [chosen.call])
        try:
            return Built(self._evaluate(chosen.call), chosen.call, (f"It was built as {chosen}.",))
        except UserCodeError as error:
            raise self._suggesting(f"{error}\nCorrect its arguments:", [chosen.call]) from error.__cause__
        except FplintError as error:
            smaller = construction(name, self.module, self._project, ask_for=_SIZES).call
            raise self._suggesting(f"{error}:", [smaller]) from error

    def _evaluate(self, call: str) -> Any:
        with user_code(call):
            code = compile(call, "<target>", "eval", dont_inherit=True)
            value = built_if_it_fits(call, lambda: eval(code, namespace_of(self.module)))
        models = [part for part in value if isinstance(part, nn.Module)] if isinstance(value, tuple) else []
        value = models[0] if len(models) == 1 else value  # as in `return model, tokenizer`
        if not callable(value) or inspect.isclass(value):
            kind = "None" if value is None else f"a {type(value).__name__}"
            raise UserCodeError(f"{call} gives {kind}: it must give one torch.nn.Module or a function of tensors")
        return value

    def _suggesting(self, problem: str, calls: list[str]) -> FplintError:
        commands = [f"  {self.request.command(f'{self.place}:{call}')}" for call in calls]
        names = [name for name in self.source.definitions if name in self._classes or is_config_class(name)]
        listed = [f"  {name}({', '.join(map(str, _parameters(getattr(self.module, name, None))))})" for name in names]
        heading = ["Its classes are:"] if listed else []
        return FplintError("\n".join([problem, *commands, *heading, *listed]))


def _parameters(function: Callable[..., Any] | None) -> list[inspect.Parameter]:
    if function is None or getattr(function, "__init__", None) is nn.Module.__init__:
        return []
    return list(signature_of(function).parameters.values())


def look_up(module: ModuleType, name: str, place: str) -> Any:
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        close = difflib.get_close_matches(name, [key for key, value in vars(module).items() if callable(value)])
        advice = f"Did you mean {' or '.join(close)}?" if close else "It must be defined when the file is imported."
        raise FplintError(f"{place} has no {name!r}. {advice}") from error
