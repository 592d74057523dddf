"""Decide what kind of thing TARGET is, and set up the process in which it is profiled."""

import ast
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from fplint.domain.errors import FplintError
from fplint.ops.state import seeded
from fplint.profiler.subject import Subject
from fplint.profiler.usercode import user_code
from fplint.targets.definitions import defined_subject
from fplint.targets.definitions.building import Builder, look_up
from fplint.targets.hub.model import hub_subject
from fplint.targets.hub.scores import SCORES
from fplint.targets.input_dtypes import with_inputs_fitted
from fplint.targets.process.cuda import cuda_on_cpu
from fplint.targets.process.importing import import_file
from fplint.targets.process.settings import settings_restored
from fplint.targets.randomness import RandomTracker
from fplint.targets.request import Request
from fplint.targets.script.run import NoModelCall, script_subjects
from fplint.targets.source import Source

_FILE = re.compile(r"(?P<place>.+?\.py)(?::(?P<name>.*))?", re.DOTALL)
_MODULE = re.compile(r"(?P<place>[^\W\d]\w*(?:\.\w+)*):(?P<name>.+)", re.DOTALL)
_INPUTS = ("input_specs", "inputs_file")


@contextmanager
def load(request: Request) -> Iterator[tuple[Subject, ...]]:
    """Yield the target's models. Profile them inside the block: their code may need what it sets up.

    The import path, the user's modules and the environment stay changed, so call this in a process that is thrown away.
    """
    with process():
        yield subjects_of(request)


@contextmanager
def process() -> Iterator[None]:
    """Set up the process in which targets are loaded and run."""
    sys.path.append(str(Path.cwd()))
    del sys.argv[1:]  # A file that parses arguments at import must not see fplint's.
    os.environ["USE_HUB_KERNELS"] = "NO"  # Transformers would download GPU kernels, which hide their matmuls.
    with torch.compiler.set_stance("force_eager"), seeded(), cuda_on_cpu():
        yield


def load_callable(spec: str) -> Callable[..., Any]:
    """Return the function that `FILE:NAME` or `package.module:name` names. Call this inside `load`."""
    place, name = _split(spec)
    if not name:
        raise FplintError(f"name the function in {place}, as {place}:NAME")
    with settings_restored():
        function = look_up(_import(place)[0], name, place)
    if not callable(function):
        raise FplintError(f"{spec} is a {type(function).__name__}, not a function")
    return function  # type: ignore[no-any-return]


def load_scorer(spec: str, target: str, subject: Subject) -> Callable[..., Any]:
    """Return the function that `--evaluate` names."""
    if spec in SCORES and is_hub(target):
        return SCORES[spec](subject)
    if not (_FILE.fullmatch(spec) or _MODULE.fullmatch(spec)):
        own = " or ".join(SCORES)
        raise FplintError(f"cannot find the score {spec!r}: give --evaluate FILE.py:NAME or, for an hf: model, {own}")
    return load_callable(spec)


def is_hub(target: str) -> bool:
    # Not Path.exists, which raises for a call that is longer than a file name may be.
    return target.startswith("hf:") or os.path.exists(Path(target, "config.json"))  # noqa: PTH110


def subjects_of(request: Request) -> tuple[Subject, ...]:
    if is_hub(request.target):
        request.allow_only(*_INPUTS, "texts", "images", "audio", "trust_remote_code")
        with settings_restored():
            subject = hub_subject(request, request.target.removeprefix("hf:"))
            return (with_inputs_fitted(subject, request),)
    place, name = _split(request.target)
    source = None if name else Source.read(Path(place))
    with RandomTracker() as draws:
        if source is None or not _runs_as_script(request, source):
            return _defined(request, place, name, draws)
        request.allow_only("model", "script_args")
        try:
            with settings_restored():
                return script_subjects(request, source, draws)
        except NoModelCall as error:
            return _instead_of_script(error, request, source, draws)


def _instead_of_script(
    error: NoModelCall, request: Request, source: Source, draws: RandomTracker
) -> tuple[Subject, ...]:
    """Fall back on a class of the file, whose last lines may only print one or import something that is missing."""
    place, cause = str(source.path), error.__cause__
    if source.trains or request.model or request.script_args or (cause and not source.model_class_names):
        commands = [f"  {request.command(f'{place}:{name}')}" for name in source.model_class_names]
        advice = ["Or profile a class of it, on random weights and inputs:"] if commands else []
        raise FplintError("\n".join([str(error), *advice, *commands])) from cause
    (subject,) = _defined(request, place, "", draws)
    if cause is None:
        return (subject,)
    note = f"Run as a script, {place} stopped before it called a model: {cause!r}."
    return (replace(subject, assumptions=(note, *subject.assumptions)),)


def _runs_as_script(request: Request, source: Source) -> bool:
    """Return whether to run the file. It is only imported if it offers a model, or has a class and inputs for it."""
    if source.offers_model and not (request.script_args or request.model):
        return False
    has_inputs = request.has_inputs or (source.binds("get_inputs") and not source.trains)
    return source.is_script and not (has_inputs and source.model_class_names and not request.script_args)


def _defined(request: Request, place: str, name: str, draws: RandomTracker) -> tuple[Subject, ...]:
    request.allow_only(*_INPUTS)
    with settings_restored():
        return (defined_subject(Builder(request, place, *_import(place)), name, draws),)


def _split(target: str) -> tuple[str, str]:
    """Return the file or module, and what follows the colon."""
    if match := _FILE.fullmatch(target) or _MODULE.fullmatch(target):
        return match["place"], (match["name"] or "").strip()
    path = Path(target)
    if os.path.isdir(path):  # noqa: PTH112
        advice = "It is a folder, and has no config.json as a Transformers model's has. Name a file in it"
    elif path.suffix in (".pt", ".pth", ".ckpt", ".bin", ".safetensors"):
        advice = f"Give the file that defines the model, and add --weights {target}"
    elif path.suffix == ".ipynb":
        advice = "In a notebook, call fplint.profile(model, *inputs)"
    elif re.fullmatch(r"[\w.-]+/[\w.-]+", target) and not path.parent.is_dir():
        advice = f"For a model on the Hugging Face Hub, write hf:{target}"
    else:
        advice = "Write file.py, file.py:name, package.module:name or hf:owner/model"
    raise FplintError(f"{target!r} is not a target. {advice}")


def _import(place: str) -> tuple[ModuleType, Source]:
    if place.endswith(".py"):
        source = Source.read(Path(place))
        return import_file(source), source
    with user_code(f"importing {place}"):
        module = importlib.import_module(place)
    path = Path(getattr(module, "__file__", None) or place)
    return module, Source.read(path) if path.suffix == ".py" else Source(path, ast.Module([], []))
