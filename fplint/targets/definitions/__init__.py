"""Make a subject from what a Python file or module defines, as opposed to what it does when run."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fplint.domain.errors import FplintError
from fplint.ops.sites import code_owner
from fplint.ops.wrappers import unwrap
from fplint.profiler.subject import Batch, Subject, Training
from fplint.profiler.usercode import user_code
from fplint.targets.definitions.building import Builder, Built
from fplint.targets.definitions.construction import required, signature_of
from fplint.targets.definitions.inference import NoGuess, infer_specs
from fplint.targets.input_dtypes import with_inputs_fitted
from fplint.targets.inputs import RANDOM_INPUTS, Inputs, from_function, from_specs, given_inputs, matched_to
from fplint.targets.labels import with_labels_apart
from fplint.targets.optimizers import optimizer_factory
from fplint.targets.randomness import RandomTracker
from fplint.targets.subjects import subject_of
from fplint.targets.weights import load_weights

_SHAPES = (
    "A shape is written 8x3x224x224, or 2x128:int64:50257 for token ids below 50257, or `none`. "
    "--inputs FILE gives real tensors."
)


def defined_subject(builder: Builder, name: str, draws: RandomTracker) -> Subject:
    request, module = builder.request, builder.module
    inputs = given_inputs(request)
    built = builder.named(name) if name else builder.unnamed()
    subject = subject_of(built.model, as_written=request.as_written)
    function = unwrap(subject.model).forward if isinstance(built.model, nn.Module) else built.model
    if getattr(function, "__func__", None) is nn.Module.forward:
        raise _without_forward(builder, built, subject.model)
    if inputs is None and hasattr(module, "get_inputs"):
        inputs = from_function(module.get_inputs, request.max_batches)
        if draws.are_random([batch.tensors() for batch in inputs.batches]):
            inputs = replace(inputs, warnings=(RANDOM_INPUTS,))
    inputs = inputs or (_inferred_inputs(builder, built, subject, function) if request.infers_inputs else Inputs(()))
    batches = tuple(matched_to(function, batch) if request.inputs_file else batch for batch in inputs.batches)
    subject = with_labels_apart(replace(subject, batches=batches, input_help=inputs.help))
    notes = load_weights(subject.model, request.weights, request.train) if request.weights else ()
    subject = with_inputs_fitted(subject, request)
    _initialise_lazy_layers(subject)
    hooks = (getattr(module, hook, None) for hook in ("get_loss", "get_optimizer"))
    is_trained = request.weights or draws.saw_training
    return replace(
        subject,
        training=training_of(next(hooks), next(hooks), subject.model) if request.train else None,
        warnings=(*(() if is_trained else draws.weight_warnings(subject.model)), *inputs.warnings),
        assumptions=(*built.assumptions, *inputs.assumptions, *subject.assumptions, *notes),
    )


def _inferred_inputs(builder: Builder, built: Built, subject: Subject, function: Any) -> Inputs:
    try:
        specs = infer_specs(subject, function)
    except NoGuess as error:
        raise FplintError(
            f"cannot infer the inputs of {subject.name}{signature_of(function)}. Fill in each SHAPE, or define "
            f"`get_inputs()` in the file:\n{_command(builder, built.target, function)}\n{_SHAPES}\n{error}".rstrip()
        ) from error
    note = f"The input was inferred from the first layers, as {' '.join(f'--input {spec}' for spec in specs)}."
    return Inputs((from_specs(specs),), (RANDOM_INPUTS,), (note,))


def _command(builder: Builder, target: str, function: Any) -> str:
    blanks = tuple(f"{p.name}=SHAPE" if p.kind is p.KEYWORD_ONLY else "SHAPE" for p in required(function))
    return "  " + builder.request.command(f"{builder.place}:{target}", blanks or ("SHAPE",))


def _without_forward(builder: Builder, built: Built, model: nn.Module) -> FplintError:
    is_class = inspect.isclass(getattr(builder.module, built.target, None))
    target = f"{built.target}()" if is_class or built.target == "get_model" else built.target
    methods = {
        f"{target}.{name}": getattr(model, name)
        for name, function in inspect.getmembers(type(model), inspect.isfunction)
        if not name.startswith("_")
        and code_owner(function.__code__.co_filename) == "user"
        and required(getattr(model, name))
    }
    parts = {f"{target}.{name}": part.forward for name, part in model.named_children() if name.isidentifier()}
    commands = [_command(builder, name, function) for name, function in (methods or parts).items()]
    problem = f"{type(model).__name__} has no `forward`. Profile the script that uses it, or one of these:"
    return FplintError("\n".join([problem, *commands, _SHAPES]))


def training_of(get_loss: Any, get_optimizer: Any, model: nn.Module | None = None) -> Training:
    """Build a `Training` from `get_loss(output, *inputs)` and `get_optimizer(model)`, either of which may be None.

    Given the model, an optimizer that was built for it will do too. It is copied and never stepped.
    """

    # Taken now: while the model is profiled, it holds stand-ins for its weights.
    names = {id(weight): name for name, weight in model.named_parameters()} if model is not None else {}

    def loss(output: Any, batch: Batch) -> Any:
        assert get_loss is not None
        parameters = signature_of(get_loss.forward if isinstance(get_loss, nn.Module) else get_loss).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        # Keyword inputs go by name where the function has those names, and otherwise in order.
        named = {key: value for key, value in batch.kwargs.items() if takes_all or key in parameters}
        ordered = [*batch.args, *(() if named else batch.kwargs.values())]
        if not (takes_any := any(p.kind is p.VAR_POSITIONAL for p in parameters.values())):
            ordered = ordered[: max(0, len(parameters) - len(named) - takes_all - 1 - len(batch.targets))]
        # Labels come last, so `get_loss(output, y)` and `get_loss(output, x, y)` both work.
        free = [name for name in list(parameters)[1 + len(ordered) :] if name not in named]
        labels = () if named else batch.targets[: None if takes_any else len(free)]
        named |= dict(zip(free, batch.targets if named else (), strict=False))
        with user_code("get_loss()"):
            return get_loss(output, *ordered, *labels, **named)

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


def _initialise_lazy_layers(subject: Subject) -> None:
    if subject.batches and any(map(nn.parameter.is_lazy, subject.model.parameters())):
        with user_code(f"calling {subject.name}", subject.input_advice), torch.no_grad():
            modes = {part: part.training for part in subject.model.modules()}
            subject.call(subject.model.eval(), subject.batches[0])
            for part, was_training in modes.items():  # parents come first, so each part ends in its own mode
                part.train(was_training)
