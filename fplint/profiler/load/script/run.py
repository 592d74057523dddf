"""From a script to a subject for each model that it calls."""

import ast
import sys
from dataclasses import replace

from fplint.domain.errors import FplintError
from fplint.profiler.load.importing import make_importable, new_module
from fplint.profiler.load.patches import Patches, nothing
from fplint.profiler.load.randomness import Draws
from fplint.profiler.load.request import Request
from fplint.profiler.load.script.losses import recorded_loss
from fplint.profiler.load.script.sightings import Sighting
from fplint.profiler.load.script.surroundings import confine
from fplint.profiler.load.script.watch import Watcher
from fplint.profiler.load.source import Source
from fplint.profiler.load.weights import load_weights
from fplint.profiler.load.wrappers import method_call, subject_of
from fplint.profiler.subject import Batch, Subject, Training
from fplint.profiler.usercode import UserCodeError, user_code
from fplint.targets.sandbox.notes import about_failure


class NoModelCall(FplintError):
    """The script ended, or failed, before it called a model."""


def script_subjects(request: Request, source: Source, draws: Draws) -> tuple[Subject, ...]:
    watcher, notes = _run(request, source)
    called = watcher.models() if source.trains or request.model else _without_blocks(watcher.models())
    models = _picked(request, called)
    trained = [sighting for sighting in models if sighting.chosen()[0].reached_backward]
    if trained and (others := [_title(sighting) for sighting in models if sighting not in trained]):
        models, notes = trained, (*notes, f"Left out, since the script does not train them: {', '.join(others)}.")
    # A generator's input is rightly noise, and then its critic's is not.
    on_noise = all(draws.are_random(sighting.chosen()[0].batch.tensors()) for sighting in watcher.models())
    warnings = ("The script's inputs are random, which can hide overflow.",) * on_noise
    subjects = []
    for sighting in models:
        subject = _subject(sighting, watcher, train=request.train)
        loaded = load_weights(subject.model, request.weights) if request.weights else ()
        subjects.append(
            replace(
                subject,
                name=_title(sighting) if len(called) > 1 else subject.name,
                warnings=(*(() if request.weights else draws.weight_warnings(subject.model)), *warnings),
                assumptions=(*notes, *subject.assumptions, *loaded),
            )
        )
    return tuple(subjects)


def _run(request: Request, source: Source) -> tuple[Watcher, tuple[str, ...]]:
    path = source.path.absolute()
    module = new_module("__main__", path, make_importable(source))
    code = compile(source.tree, path, "exec", dont_inherit=True)
    with Patches() as patches:
        patches.set(sys, "argv", [str(source.path), *request.script_args])
        patches.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = module
        confine(patches, ast.unparse(source.tree))
        watcher = Watcher(request, patches, trains=source.trains)
        try:
            with user_code(f"running {source.path}"):
                watcher.run(lambda: exec(code, vars(module)))
        except UserCodeError as error:
            return watcher, _after_failure(error, watcher, source)
    if not watcher.models():
        raise NoModelCall(_no_call(source))
    return watcher, ()


def _after_failure(error: UserCodeError, watcher: Watcher, source: Source) -> tuple[str, ...]:
    """Calls that worked are worth a profile even if the script fails later, in its plotting or on a missing file."""
    cause = error.__cause__
    ended = isinstance(cause, SystemExit) and not cause.code
    if any(sighting.first_state for sighting in watcher.models()) and not watcher.failed_in_model:
        if ended or cause is None:
            return ()
        return tuple(
            filter(None, (f"{source.path} later failed, with {type(cause).__name__}: {cause}", about_failure(cause)))
        )
    if ended:
        raise NoModelCall(_no_call(source)) from cause
    hint = f"\nThe script's own arguments go after --, as in `fplint profile {source.path} -- --epochs 1`."
    kind = UserCodeError if watcher.models() else NoModelCall
    raise kind(f"{error}{hint * isinstance(cause, SystemExit)}") from cause


def _no_call(source: Source) -> str:
    return (
        f"{source.path} did not call a torch.nn.Module with weights. Pass the script's own arguments after --, "
        f"or name a model or a function of tensors as {source.path}:NAME"
    )


def _without_blocks(models: list[Sighting]) -> list[Sighting]:
    """A file's self-test often calls each of its classes in turn, or one class with many settings."""
    inner = {type(part) for outer in models for part in outer.model.modules() if type(part) is not type(outer.model)}
    own = [sighting for sighting in models if type(sighting.model).__module__ == "__main__"]
    whole = [sighting for sighting in models if sighting not in own or type(sighting.model) not in inner] or models
    first = {_title(sighting): sighting for sighting in reversed(whole)}
    return [sighting for sighting in whole if not sighting.names or first[_title(sighting)] is sighting]


def _picked(request: Request, models: list[Sighting]) -> list[Sighting]:
    choices = ", ".join(map(_title, models))
    picked = [sighting for sighting in models if not request.model or sighting.is_called(request.model)]
    if not picked:
        raise FplintError(f"the script calls no model named {request.model!r}. --model takes one of: {choices}")
    if request.weights and len(picked) > 1:
        raise FplintError(
            f"--weights needs one model, and the script calls several. Add --model with one of: {choices}"
        )
    return picked


def _title(sighting: Sighting) -> str:
    kind = type(sighting.model).__name__
    return f"{sighting.names[0]} ({kind})" if sighting.names else kind


def _subject(sighting: Sighting, watcher: Watcher, *, train: bool) -> Subject:
    calls, model = sighting.chosen(), sighting.model
    sighting.restore_state()
    _detach_from_framework(sighting)
    precision = max((call.precision for call in calls), key=lambda precision: precision.autocast is not None)
    subject = replace(
        subject_of(model),
        batches=tuple(call.batch for call in calls),
        current_recipe=precision.recipe,
        current_detail=precision.describe(scaler=watcher.scales_loss),
        input_help="The batches are the script's own: change them through its arguments, after --.",
    )
    if calls[0].method != "forward":
        subject = replace(subject, call=method_call(calls[0].method), name=f"{subject.name}.{calls[0].method}")
    return _with_training(subject, sighting, watcher) if train else subject


def _detach_from_framework(sighting: Sighting) -> None:
    own = vars(sighting.model)
    if own.pop("_original_forward", None):  # Accelerate's autocast, which is the recipe's to choose.
        own.pop("forward")
    for part in sighting.model.modules():
        if any(kind.__name__ == "LightningModule" for kind in type(part).__mro__):
            vars(part).update(log=nothing, log_dict=nothing)


def _without_step_total(batch: Batch) -> tuple[Batch, int]:
    """Transformers' Trainer accumulates by having the model divide by the number of labels in the whole step."""
    kwargs = dict(batch.kwargs)
    if "labels" not in kwargs or (total := kwargs.pop("num_items_in_batch", None)) is None:
        return batch, 1
    own = int((kwargs["labels"] >= 0).sum())
    return replace(batch, kwargs=kwargs), max(1, round(int(total) / max(own, 1)))


def _with_training(subject: Subject, sighting: Sighting, watcher: Watcher) -> Subject:
    found = watcher.optimizers.of(subject.model)
    batches, accumulation, notes = [], 1, found.assumptions
    for batch in subject.batches:
        batch, accumulation = _without_step_total(batch)
        if batch.targets and sighting.accumulates:
            loss, divisor = batch.targets[-1].without_accumulation()
            accumulation *= divisor
            batch = Batch(batch.args, batch.kwargs, (*batch.targets[:-1], loss))
        batches.append(batch)
    if not batches[0].targets and sighting.chosen()[0].reached_backward:
        notes += ("The script's loss could not be run again from the model's output alone.",)
    elif batches[0].targets:
        notes += batches[0].targets[-1].assumptions
    training = Training(recorded_loss if batches[0].targets else None, found.factory, found.peak_lr, accumulation)
    return replace(subject, batches=tuple(batches), training=training, assumptions=notes)
