"""Load two targets into one process, and give them the same inputs."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fplint.compare.implementations.sides import Inputs, Side, holdings
from fplint.domain.errors import FplintError
from fplint.domain.formats import format_named
from fplint.numerics.rounding import dtype_of
from fplint.ops.state import seeded
from fplint.ops.wrappers import unwrap
from fplint.profiler.subject import Batch, Subject, call_forward
from fplint.profiler.usercode import user_code
from fplint.targets.loading import is_hub, process, subjects_of
from fplint.targets.request import Request, file_of
from fplint.targets.signatures import function_of, signature_of, takes_any_keyword
from fplint.targets.subjects import Function
from fplint.targets.training import call_loss

_NO_HUB_OPTIONS = {"texts": (), "images": (), "audio": (), "trust_remote_code": False}
_NO_SCRIPT_OPTIONS = {"model": None, "script_args": ()}


@dataclass(frozen=True)
class _SideRequest(Request):
    as_written: bool = True
    infers_inputs: bool = False


@dataclass(frozen=True)
class LoadedPair:
    pairs: list[tuple[Side, Side]]  # one for each batch
    notes: tuple[str, ...]


def side_of(label: str, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], loss: Any = None) -> Side:
    """Make a side of a module or any other callable. `loss` takes the output and the inputs."""
    if isinstance(function, type):
        raise FplintError(f"{label} is the class {function.__name__}: give an instance of it")
    inner = unwrap(function)
    name = getattr(inner, "__name__", type(inner).__name__)
    guard = partial(user_code, f"running {label} ({name})")
    model, captured = holdings(function)
    checked_loss = partial(_loss, partial(call_loss, loss)) if loss else None
    return Side(label, name, function, (args, kwargs), model, guard, captured, checked_loss)


def _loss(of_batch: Callable[[Any, Batch], Any], output: Any, inputs: Inputs) -> Tensor:
    loss = of_batch(output, Batch(*inputs))
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        raise FplintError(
            "the loss must be a floating-point tensor of one element: return its .mean(), without .item()"
        )
    return loss


@contextmanager
def load_pair(request: Request, other: str) -> Iterator[LoadedPair]:
    """Yield the request's target as A and the other as B. As with `load`, use a process that is thrown away."""
    requests = _requests(request, other)
    with process():
        subjects = [
            _subject(label, each, beside) for label, each, beside in zip("AB", requests, requests[::-1], strict=True)
        ]
        if not any(subject.batches for subject in subjects):
            subjects[0] = _subject("A", replace(requests[0], infers_inputs=True), requests[1])
        # Take a Transformers model's inputs if the user gave it samples. Its built-in ones are the last resort.
        is_given = any(getattr(request, option) for option in ("texts", "images", "audio"))
        source = max((0, 1), key=lambda i: (bool(subjects[i].batches), is_hub(requests[i].target) == is_given))
        notes = [f"{label}: {note}" for label, subject in zip("AB", subjects, strict=True) for note in _notes(subject)]
        notes.append(f"Both sides were given {'AB'[source]}'s inputs: {subjects[source].batches[0]}.")
        losses = [subject.training and subject.training.loss for subject in subjects]
        has_loss = all(losses) and not any(batch.targets for subject in subjects for batch in subject.batches)
        if request.train:
            notes.append(f"The gradients are those of {'get_loss()' if has_loss else 'a random sum of the outputs'}.")
        elif switched := [label for label, subject in zip("AB", subjects, strict=True) if _put_in_eval(subject.model)]:
            notes.append(
                f"{' and '.join(switched)} ran in eval() mode. With --train, each runs in the mode that it has."
            )
        sides = [
            [
                _side(label, each.target, subject, batch, loss if has_loss else None)
                for batch in subjects[source].batches
            ]
            for label, each, subject, loss in zip("AB", requests, subjects, losses, strict=True)
        ]
        yield LoadedPair(list(zip(*sides, strict=True)), tuple(notes))


def _requests(request: Request, other: str) -> list[_SideRequest]:
    """Return a request for each side, without the options that only the other side can use."""
    requests = []
    for target, beside in ((request.target, other), (other, request.target)):
        fields: dict[str, Any] = vars(request) | {"target": target}
        if is_hub(beside) and not is_hub(target):
            fields |= _NO_HUB_OPTIONS
        if beside.endswith(".py") and not target.endswith(".py"):
            fields |= _NO_SCRIPT_OPTIONS
        requests.append(_SideRequest(**fields))
    return requests


def _subject(label: str, request: Request, beside: Request) -> Subject:
    try:
        with seeded(), _own_modules(request.target, beside.target):
            subjects = subjects_of(request)
    except FplintError as error:
        place = request.target.partition(":")[0]
        message = str(error).replace(f"fplint profile {place}", f"{label}: {place}")  # in the commands that it suggests
        raise FplintError(f"cannot load {label} ({request.target}): {message}") from error.__cause__
    if len(subjects) > 1:
        names = ", ".join(subject.name for subject in subjects)
        raise FplintError(f"{label} ({request.target}) calls several models: pick one with --model ({names})")
    if (today := subjects[0].today) and today.weights:
        today.cast_model(subjects[0].model)
    return subjects[0]


@contextmanager
def _own_modules(target: str, beside: str) -> Iterator[None]:
    """Keep a side's modules from standing in for the other's, as with two checkouts of one project."""
    known, path = set(sys.modules), list(sys.path)
    yield
    ours, theirs = (Path(file_of(each)).absolute() for each in (target, beside))
    if ours.suffix != ".py" or theirs.suffix != ".py":
        return
    roots = [folder for folder in theirs.parents if not ours.parent.is_relative_to(folder)] or [theirs.parent]
    for name in set(sys.modules) - known:
        file, top = getattr(sys.modules[name], "__dict__", {}).get("__file__"), name.partition(".")[0]
        has_twin = any((root / top).is_dir() or (root / f"{top}.py").exists() for root in roots)
        if (has_twin and ours.parent != theirs.parent) or file == str(theirs) == str(ours):
            del sys.modules[name]
    sys.path[:] = [*(each for each in sys.path if each in path), *(each for each in sys.path if each not in path)]


def _notes(subject: Subject) -> list[str]:
    script = ["It is the model that the script calls, without any torch.compile."] if subject.current_recipe else []
    return [*subject.assumptions, *script]


def _put_in_eval(model: nn.Module) -> bool:
    """Put the model in eval mode, and return whether that changes a layer which behaves otherwise in training."""
    model = holdings(model.function)[0] if isinstance(model, Function) else model
    matters = any(
        part.training and (getattr(part, "p", 0) or hasattr(part, "running_mean")) for part in model.modules()
    )
    model.eval()
    return matters


def _side(label: str, target: str, subject: Subject, batch: Batch, loss: Any) -> Side:
    model = subject.model
    function = model.function if isinstance(model, Function) else model
    if subject.call is call_forward:
        batch = _adapted(function_of(function), batch)
    side = side_of(label, function, batch.args, batch.kwargs)
    call = function if subject.call is call_forward else lambda *args, **kw: subject.call(model, Batch(args, kw))
    if subject.today and subject.today.autocast:
        device = next((weight.device.type for weight in model.parameters()), "cpu")
        call = torch.autocast(device, dtype_of(format_named(subject.today.autocast)))(call)
    return replace(
        side,
        name=target,
        call=call,
        guard=partial(
            user_code, f"running {label} ({target})", f"It was given {batch}. Both sides get the same inputs."
        ),
        loss=loss and partial(_loss, loss),
    )


def _adapted(function: Callable[..., Any], batch: Batch) -> Batch:
    """Pass the keywords that the function lacks by position, or drop them if they would have no effect."""
    parameters = signature_of(function).parameters
    if not parameters or takes_any_keyword(function):
        return batch
    named = {key: value for key, value in batch.kwargs.items() if key in parameters}
    rest = [value for key, value in batch.kwargs.items() if key not in named and not _has_no_effect(key, value)]
    return Batch((*batch.args, *rest), named)


def _has_no_effect(key: str, value: Any) -> bool:
    if not isinstance(value, Tensor):
        return key == "use_cache"
    return (key == "attention_mask" and bool(value.all())) or (key == "token_type_ids" and not value.any())
