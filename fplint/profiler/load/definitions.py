"""A subject from what a Python file or module defines, as opposed to what it does when run."""

import ast
import difflib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from types import ModuleType
from typing import Any

import torch
from torch import nn

from fplint.domain.errors import FplintError
from fplint.profiler.load.classes import model_classes, outermost
from fplint.profiler.load.construction import construction, has_blank, namespace_of, required, signature_of
from fplint.profiler.load.inference import infer_specs
from fplint.profiler.load.inputs import RANDOM_INPUTS, Inputs, from_function, from_specs, given_inputs, matched_to
from fplint.profiler.load.project import Project
from fplint.profiler.load.randomness import Draws
from fplint.profiler.load.rebuilding import optimizer_factory
from fplint.profiler.load.request import Request
from fplint.profiler.load.source import Source
from fplint.profiler.load.weights import load_weights
from fplint.profiler.load.wrappers import Function, subject_of
from fplint.profiler.sizing import built_if_it_fits
from fplint.profiler.subject import Batch, Subject, Training, call_forward
from fplint.profiler.usercode import user_code

_SHAPES = (
    "A shape is written 8x3x224x224, or 2x128:int64:50257 for token ids below 50257, or `none`. "
    "--inputs FILE gives real tensors."
)


@dataclass(frozen=True)
class _Built:
    model: Any
    target: str  # what names it, after the colon
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Definitions:
    request: Request
    place: str  # the target before the colon
    module: ModuleType
    source: Source
    draws: Draws

    def subject(self, name: str) -> Subject:
        given = given_inputs(self.request)
        built = self._named(name) if name else self._unnamed()
        subject = subject_of(built.model)
        inputs = given or self._own_inputs() or self._inferred_inputs(subject, built)
        forward = subject.model.function if isinstance(subject.model, Function) else subject.model.forward
        batches = tuple(matched_to(forward, b) if self.request.inputs_file else b for b in inputs.batches)
        subject = replace(subject, batches=batches, input_help=inputs.help)
        weights = self.request.weights
        notes = load_weights(subject.model, weights) if weights else ()
        _initialise_lazy_layers(subject)
        return replace(
            subject,
            training=self._training(subject.model) if self.request.train else None,
            warnings=(*(() if weights else self.draws.weight_warnings(subject.model)), *inputs.warnings),
            assumptions=(*built.assumptions, *inputs.assumptions, *notes),
        )

    def _unnamed(self) -> _Built:
        if hasattr(self.module, "get_model"):
            if self.source.binds("get_model") and not required(self.module.get_model):
                return self._named("get_model")
            if not model_classes(self.source, self.module) and "get_model" in self.source.definitions:
                return self._named("get_model")
        if inspect.isclass(model := getattr(self.module, "Model", None)) and issubclass(model, nn.Module):
            return self._named("Model")
        classes = model_classes(self.source, self.module)
        names = outermost(self.source, classes, Project(self.source))
        instances = [name for name, value in vars(self.module).items() if isinstance(value, nn.Module)]
        built = [name for name in instances if any(True for _ in getattr(self.module, name).parameters())]
        built = [name for name in built if not names or type(getattr(self.module, name)).__name__ in names]
        if len(built) == 1:
            return _Built(getattr(self.module, built[0]), built[0], (f"The model is the file's `{built[0]}`.",))
        if len(names) == 1:
            result = self._named(names[0])
            note = f"The model is {names[0]}, the file's outermost class. Name another as {self.place}:NAME."
            return replace(result, assumptions=(note,) * (len(classes) > 1) + result.assumptions)
        if names or built:
            raise self._incomplete(f"{self.place} has several models. Name one:", built or names)
        raise FplintError(
            f"{self.place} defines no model. Give it a `get_model()` or a torch.nn.Module class, "
            f"or name a model or a function of tensors as {self.place}:NAME"
        )

    def _named(self, name: str) -> _Built:
        try:
            tree = ast.parse(name, mode="eval")
        except (SyntaxError, ValueError) as error:
            raise FplintError(f"cannot read {name!r} in the target: write a name, or a call such as Net(64)") from error
        if has_blank(tree):
            raise FplintError(f"replace each ... in {name} with a value")
        if not all(part.isidentifier() for part in name.split(".")):
            return _Built(self._evaluate(name), name)
        value = look_up(self.module, name, self.place)
        if isinstance(value, nn.Module) or not callable(value) or not self._is_factory(name, value):
            return _Built(value, name)
        if inspect.isclass(value) and name == "Model" and hasattr(self.module, "get_init_inputs"):
            with user_code("Model(*get_init_inputs())"):
                arguments = self.module.get_init_inputs()
                return _Built(value(**arguments) if isinstance(arguments, dict) else value(*arguments), name)
        if not required(value) and not (inspect.isclass(value) and "." not in name and signature_of(value).parameters):
            return _Built(self._evaluate(f"{name}()"), name)
        return self._constructed(name)

    def _is_factory(self, name: str, value: Callable[..., Any]) -> bool:
        """As opposed to a function of tensors, which needs arguments and builds no model."""
        if inspect.isclass(value) or name == "get_model":
            return True
        if not required(value):
            return not any(p.kind is p.VAR_POSITIONAL for p in signature_of(value).parameters.values()) and (
                not inspect.isbuiltin(value)
            )
        definition, classes = self.source.definitions.get(name), model_classes(self.source, self.module)
        returned = [node.value for node in ast.walk(definition) if isinstance(node, ast.Return)] if definition else []
        return any(
            isinstance(node, ast.Call) and ast.unparse(node.func) in (*classes, "nn.Sequential") for node in returned
        )

    def _constructed(self, name: str) -> _Built:
        if "." in name:
            raise FplintError(f"{name} needs arguments: write them as a call, '{self.place}:{name}(...)'")
        plan = construction(name, self.module, Project(self.source))
        if not plan.is_complete:
            raise self._incomplete(f"{name} needs arguments that {self.place} does not give. Fill in each ...:", [name])
        try:
            return _Built(self._evaluate(plan.call), plan.call, (f"It was built as {plan}.",))
        except FplintError as error:
            command = self.request.command(f"{self.place}:{plan.call}")
            raise FplintError(f"{error}\nChange its arguments:\n  {command}") from error.__cause__

    def _evaluate(self, call: str) -> Any:
        with user_code(call):
            code = compile(call, "<target>", "eval", dont_inherit=True)
            value = built_if_it_fits(call, lambda: eval(code, namespace_of(self.module)))
        if not callable(value) or inspect.isclass(value):
            kind = "None" if value is None else f"a {type(value).__name__}"
            raise FplintError(f"{call} gives {kind}: it must give one torch.nn.Module or a function of tensors")
        return value

    def _incomplete(self, problem: str, names: list[str]) -> FplintError:
        project, classes = Project(self.source), model_classes(self.source, self.module)
        calls = [
            name if isinstance(getattr(self.module, name), nn.Module) else construction(name, self.module, project).call
            for name in names
        ]
        commands = [f"  {self.request.command(f'{self.place}:{call}')}" for call in calls]
        listed = [f"  {name}{signature_of(cls)}" for name, cls in classes.items()]
        return FplintError("\n".join([problem, *commands, *["Its classes are:"] * bool(listed), *listed]))

    def _own_inputs(self) -> Inputs | None:
        if not hasattr(self.module, "get_inputs"):
            return None
        inputs = from_function(self.module.get_inputs)
        is_random = self.draws.are_random([batch.tensors() for batch in inputs.batches])
        return replace(inputs, warnings=(RANDOM_INPUTS,) * is_random)

    def _inferred_inputs(self, subject: Subject, built: _Built) -> Inputs:
        specs = infer_specs(subject.model) if subject.call is call_forward else None
        if specs:
            spelled = " ".join(f"--input {spec}" for spec in specs)
            note = f"The input was inferred from the first layers, as {spelled}."
            return Inputs((from_specs(specs),), (RANDOM_INPUTS,), (note,))
        function = getattr(built.model, "forward", built.model)
        blanks = tuple(f"{p.name}=SHAPE" if p.kind is p.KEYWORD_ONLY else "SHAPE" for p in required(function))
        command = self.request.command(f"{self.place}:{built.target}", blanks or ("SHAPE",))
        raise FplintError(
            f"cannot infer the inputs of {subject.name}{signature_of(function)}. "
            f"Fill in each SHAPE, or define `get_inputs()` in the file:\n  {command}\n{_SHAPES}"
        )

    def _training(self, model: nn.Module) -> Training:
        return training_of(getattr(self.module, "get_loss", None), getattr(self.module, "get_optimizer", None), model)


def training_of(get_loss: Any, get_optimizer: Any, model: nn.Module | None = None) -> Training:
    """From `get_loss(output, *inputs)` and `get_optimizer(model)`, either of which may be None.

    Given the model, an optimizer that was built for it will do too. It is copied and never stepped.
    """

    # Taken now: while the model is profiled, it holds stand-ins for its weights.
    names = {id(weight): name for name, weight in model.named_parameters()} if model is not None else {}

    def loss(output: Any, batch: Batch) -> Any:
        assert get_loss is not None
        parameters = signature_of(get_loss).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        # Keyword inputs go by name where the function has those names, and otherwise in order.
        named = {key: value for key, value in batch.kwargs.items() if takes_all or key in parameters}
        ordered = [*batch.args, *(() if named else batch.kwargs.values())]
        if not any(p.kind is p.VAR_POSITIONAL for p in parameters.values()):
            ordered = ordered[: len(parameters) - len(named) - takes_all - 1]
        with user_code("get_loss()"):
            return get_loss(output, *ordered, **named)

    def optimizer(twin: nn.Module) -> torch.optim.Optimizer:
        assert get_optimizer is not None
        with user_code("get_optimizer()"):
            result = get_optimizer if isinstance(get_optimizer, torch.optim.Optimizer) else get_optimizer(twin)
        if not isinstance(result, torch.optim.Optimizer):
            raise FplintError(f"get_optimizer() gives a {type(result).__name__}: it must give one torch optimizer")
        held = {id(weight) for group in result.param_groups for weight in group["params"]}
        with user_code("copying the optimizer"):
            return optimizer_factory(result, names)(twin) if held & names.keys() else result

    return Training(loss if get_loss else None, optimizer if get_optimizer else None)


def look_up(module: ModuleType, name: str, place: str) -> Any:
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError as error:
        close = difflib.get_close_matches(name, [key for key, value in vars(module).items() if callable(value)])
        advice = f"Did you mean {' or '.join(close)}?" if close else "It must be defined when the file is imported."
        raise FplintError(f"{place} has no {name!r}. {advice}") from error


def _initialise_lazy_layers(subject: Subject) -> None:
    if any(map(nn.parameter.is_lazy, subject.model.parameters())):
        with user_code(f"calling {subject.name}", subject.input_advice), torch.no_grad():
            was_training = subject.model.training
            subject.call(subject.model.eval(), subject.batches[0])
            subject.model.train(was_training)
