"""Run a script, and make a subject of each model that it calls."""

import ast
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from fplint.domain.errors import FplintError
from fplint.ops.patches import Patches, nothing
from fplint.profiler.subject import Batch, Subject, Today, Training
from fplint.profiler.usercode import UserCodeError, user_code
from fplint.targets.process.importing import make_importable, new_module
from fplint.targets.randomness import RandomTracker
from fplint.targets.request import Request
from fplint.targets.sandbox.notes import about_failure
from fplint.targets.script.calls import CalledModel
from fplint.targets.script.confinement import confine
from fplint.targets.script.losses import replay_loss
from fplint.targets.script.tracer import ScriptTracer
from fplint.targets.source import Source
from fplint.targets.subjects import method_call, subject_of
from fplint.targets.weights import NARROW_NAMES, load_weights


class NoModelCall(FplintError):
    """The script ended, or failed, before it called a model."""


def script_subjects(request: Request, source: Source, draws: RandomTracker) -> tuple[Subject, ...]:
    tracer, notes = _run(request, source)
    seen = tracer.models() if source.trains or request.model else _without_parts(tracer.models())
    models = _picked(request, seen)
    trained = [called for called in models if called.chosen()[0].reached_backward]
    if trained and (others := [_title(called) for called in models if called not in trained]):
        models, notes = trained, (*notes, f"Left out, since the script does not train them: {', '.join(others)}.")
    # A generator's input is meant to be noise, so warn only if every model's is.
    on_noise = all(draws.are_random(called.chosen()[0].batch.tensors()) for called in tracer.models())
    warnings = ("The script's inputs are random, which can hide overflow.",) if on_noise else ()
    subjects = []
    for called in models:
        subject = _subject(called, tracer, train=request.train)
        loaded = load_weights(subject.model, request.weights, request.train) if request.weights else ()
        about_weights = () if request.weights else draws.weight_warnings(subject.model)
        subjects.append(
            replace(
                subject,
                name=_title(called) if len(seen) > 1 else subject.name,
                warnings=(*about_weights, *warnings),
                assumptions=(*notes, *subject.assumptions, *loaded),
            )
        )
    return tuple(subjects)


def _run(request: Request, source: Source) -> tuple[ScriptTracer, tuple[str, ...]]:
    path = source.path.absolute()
    module = new_module("__main__", path, make_importable(source))
    code = compile(source.tree, path, "exec", dont_inherit=True)
    with Patches() as patches:
        patches.set(sys, "argv", [str(source.path), *request.script_args])
        patches.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = module
        confine(patches, ast.unparse(source.tree))
        tracer = ScriptTracer(request, patches, trains=source.trains)
        try:
            with user_code(f"running {source.path}"):
                tracer.run(lambda: exec(code, vars(module)))
        except UserCodeError as error:
            return tracer, _after_failure(error, tracer, source)
    if not tracer.models():
        raise NoModelCall(_no_call(source))
    return tracer, ()


def _after_failure(error: UserCodeError, tracer: ScriptTracer, source: Source) -> tuple[str, ...]:
    """Return notes on a failure, or raise. Calls that worked are worth a profile even if the plotting, say, fails."""
    cause = error.__cause__
    ended = isinstance(cause, SystemExit) and not cause.code
    if any(called.first_state for called in tracer.models()) and not tracer.failed_in_model:
        if ended or cause is None:
            return ()
        if traceback.extract_tb(cause.__traceback__)[-1].filename == inspect.getfile(torch.amp.GradScaler):
            tracer.scaler_failure = str(cause)
        note = f"{source.path} later failed, with {type(cause).__name__}: {cause}"
        return tuple(filter(None, (note, about_failure(cause))))
    if ended:
        raise NoModelCall(_no_call(source)) from cause
    hint = f"\nThe script's own arguments go after --, as in `fplint profile {source.path} -- --epochs 1`."
    kind = UserCodeError if tracer.models() else NoModelCall
    raise kind(f"{error}{hint}" if isinstance(cause, SystemExit) else str(error)) from cause


def _no_call(source: Source) -> str:
    return (
        f"{source.path} did not call a torch.nn.Module with weights. Pass the script's own arguments after --, "
        f"or name a model or a function of tensors as {source.path}:NAME"
    )


def _without_parts(models: list[CalledModel]) -> list[CalledModel]:
    """Drop models of a class that is part of another, and repeats. A file's self-test often calls each of them."""
    inner = {type(part) for outer in models for part in outer.model.modules() if type(part) is not type(outer.model)}
    own = [called for called in models if type(called.model).__module__ == "__main__"]
    whole = [called for called in models if called not in own or type(called.model) not in inner] or models
    first = {_title(called): called for called in reversed(whole)}
    return [called for called in whole if not called.names or first[_title(called)] is called]


def _picked(request: Request, models: list[CalledModel]) -> list[CalledModel]:
    choices = ", ".join(map(_title, models))
    picked = [called for called in models if not request.model or called.has_name(request.model)]
    if not picked:
        raise FplintError(f"the script calls no model named {request.model!r}. --model takes one of: {choices}")
    if request.weights and len(picked) > 1:
        raise FplintError(
            f"--weights needs one model, and the script calls several. Add --model with one of: {choices}"
        )
    return picked


def _title(called: CalledModel) -> str:
    kind = type(called.model).__name__
    return f"{called.names[0]} ({kind})" if called.names else kind


def _subject(called: CalledModel, tracer: ScriptTracer, *, train: bool) -> Subject:
    calls, model = called.chosen(), called.model
    called.restore_state()
    _detach_from_framework(called)
    precision = max((call.precision for call in calls), key=lambda precision: precision.autocast is not None)
    subject = replace(
        subject_of(model),
        batches=tuple(call.batch for call in calls),
        current_recipe=precision.recipe,
        current_detail=precision.describe(scaler=tracer.scales_loss),
        today=Today(
            precision.flag,
            NARROW_NAMES.get(precision.autocast or torch.float32),
            tracer.scales_loss,
            has_masters=bool(tracer.optimizers.matrices()) and not tracer.is_optimised(model),
            failure=tracer.scaler_failure,
        ),
        input_help="The batches are the script's own: change them through its arguments, after --.",
    )
    if calls[0].method != "forward":
        subject = replace(subject, call=method_call(calls[0].method), name=f"{subject.name}.{calls[0].method}")
    if called.kept_losses:
        subject = replace(subject, call=partial(_with_kept_losses, subject.call, called.kept_losses))
    return _with_training(subject, called, tracer) if train else subject


def _with_kept_losses(
    call: Callable[[nn.Module, Batch], Any], names: Sequence[str], model: nn.Module, batch: Batch
) -> Any:
    return call(model, batch), *(attrgetter(name)(model) for name in names)


def _detach_from_framework(called: CalledModel) -> None:
    own = vars(called.model)
    if own.pop("_original_forward", None):  # Accelerate's autocast, which is the recipe's to choose.
        own.pop("forward")
    for part in called.model.modules():
        if any(kind.__name__ == "LightningModule" for kind in type(part).__mro__):
            vars(part).update(log=nothing, log_dict=nothing)


def _without_step_total(batch: Batch) -> tuple[Batch, int]:
    """Return the batch without Trainer's count of the labels in a whole step, and how many batches that step has."""
    kwargs = dict(batch.kwargs)
    if "labels" not in kwargs or (total := kwargs.pop("num_items_in_batch", None)) is None:
        return batch, 1
    own = int((kwargs["labels"] >= 0).sum())
    return replace(batch, kwargs=kwargs), max(1, round(int(total) / max(own, 1)))


def _with_training(subject: Subject, called: CalledModel, tracer: ScriptTracer) -> Subject:
    found = tracer.optimizers.of(subject.model)
    batches, accumulation, notes = [], 1, found.assumptions
    for batch in subject.batches:
        batch, accumulation = _without_step_total(batch)
        if batch.targets and called.accumulates:
            loss, divisor = batch.targets[-1].without_accumulation()
            accumulation *= divisor
            batch = Batch(batch.args, batch.kwargs, (*batch.targets[:-1], loss))
        batches.append(batch)
    loss = batches[0].targets[-1] if batches[0].targets else None
    if loss:
        notes += loss.assumptions
    elif called.chosen()[0].reached_backward:
        notes += ("The script's loss could not be run again from the model's output alone.",)
    is_outside = bool(loss and loss.is_outside_autocast)
    training = Training(replay_loss if loss else None, found.factory, found.peak_lr, accumulation, is_outside)
    return replace(subject, batches=tuple(batches), training=training, assumptions=notes)
