"""Make a subject from what a Python file or module defines, as opposed to what it does when run."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fplint.domain.errors import FplintError
from fplint.ops.sites import code_owner
from fplint.profiler.subject import Subject
from fplint.profiler.usercode import user_code
from fplint.targets.definitions.building import Builder, Built
from fplint.targets.definitions.inference import NoGuess, infer_specs
from fplint.targets.input_dtypes import with_inputs_fitted
from fplint.targets.inputs import RANDOM_INPUTS, Inputs, from_function, from_specs, given_inputs, matched_to
from fplint.targets.labels import with_labels_apart
from fplint.targets.randomness import RandomTracker
from fplint.targets.signatures import function_of, required, signature_of
from fplint.targets.subjects import subject_of
from fplint.targets.training import training_of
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
    function = function_of(subject.model) if isinstance(built.model, nn.Module) else built.model
    if getattr(function, "__func__", None) is nn.Module.forward:
        raise _without_forward(builder, built, subject.model)
    if inputs is None and hasattr(module, "get_inputs"):
        inputs = from_function(module.get_inputs, request.max_batches)
        if draws.are_random([batch.tensors() for batch in inputs.batches]):
            inputs = replace(inputs, warnings=(RANDOM_INPUTS,))
    if inputs is None:
        inputs = _inferred_inputs(builder, built, subject, function) if request.infers_inputs else Inputs(())
    batches = tuple(matched_to(function, batch) if request.inputs_file else batch for batch in inputs.batches)
    subject = with_labels_apart(replace(subject, batches=batches, input_help=inputs.help))
    notes = load_weights(subject.model, request.weights, request.train) if request.weights else ()
    subject = with_inputs_fitted(subject, request)
    _initialise_lazy_layers(subject)
    get_loss, get_optimizer = getattr(module, "get_loss", None), getattr(module, "get_optimizer", None)
    is_trained = request.weights or draws.saw_training
    about_weights = () if is_trained else draws.weight_warnings(subject.model)
    return replace(
        subject,
        training=training_of(get_loss, get_optimizer, subject.model) if request.train else None,
        warnings=(*about_weights, *inputs.warnings),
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


def _initialise_lazy_layers(subject: Subject) -> None:
    if subject.batches and any(map(nn.parameter.is_lazy, subject.model.parameters())):
        with user_code(f"calling {subject.name}", subject.input_advice), torch.no_grad():
            modes = {part: part.training for part in subject.model.modules()}
            subject.call(subject.model.eval(), subject.batches[0])
            for part, was_training in modes.items():  # parents come first, so each part ends in its own mode
                part.train(was_training)
