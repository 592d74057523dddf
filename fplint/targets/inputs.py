"""Make batches from `--input`, from `--inputs` and from a file's `get_inputs()`."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from fplint.domain.errors import FplintError
from fplint.profiler.subject import Batch
from fplint.profiler.usercode import user_code
from fplint.targets.request import Request

_MOST_BATCHES = 8
RANDOM_INPUTS = "The inputs are random, which can hide overflow. Give real ones with --inputs FILE."

_HELP = "Give other inputs with --input, such as 8x3x224x224 or 2x128:int64:50257 for token ids, or --inputs FILE."
_MOST_ELEMENTS = 2**30
_SPEC = re.compile(
    r"(?:(?P<name>[A-Za-z_]\w*)=)?"
    r"(?:[nN]one|(?P<shape>\d{1,18}(?:x\d{1,18})*)(?::(?P<dtype>\w+)(?::(?:(?P<low>\d{1,18})\.\.)?(?P<high>\d{1,18}))?)?)"
)
_SHORT_DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64", "int": "int64"}
_DTYPES = ("float32", "float64", "float16", "bfloat16", "complex64", "int64", "int32", "int16", "int8", "uint8", "bool")


@dataclass(frozen=True)
class Inputs:
    batches: tuple[Batch, ...]
    warnings: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    help: str = _HELP  # how to give others, if the model fails on these


def given_inputs(request: Request) -> Inputs | None:
    """Return the inputs on the command line, if there are any."""
    if request.input_specs and request.inputs_file:
        raise FplintError("give --input or --inputs, not both")
    if request.inputs_file:
        return Inputs((_from_file(request.inputs_file),))
    return Inputs((from_specs(request.input_specs),), (RANDOM_INPUTS,)) if request.input_specs else None


def from_specs(specs: Iterable[str]) -> Batch:
    """Make random tensors for `8x3x224x224`, `2x128:int64:50257`, `2:int64:5..9`, `mask=2x128:bool`, `none`."""
    generator = torch.Generator().manual_seed(0)
    args, kwargs = [], {}
    for spec in specs:
        match = _SPEC.fullmatch(spec.strip())
        if match is None:
            raise FplintError(
                f"cannot read --input {spec!r}: write [NAME=]SHAPE[:DTYPE[:LIMIT]], such as 8x3x224x224, "
                "or 2x128:int64:50257 for token ids below 50257"
            )
        if match["name"] in kwargs:
            raise FplintError(f"--input gives {match['name']} twice")
        value = _random(match, generator) if match["shape"] else None
        if match["name"]:
            kwargs[match["name"]] = value
        else:
            args.append(value)
    return Batch(tuple(args), kwargs)


def _random(spec: re.Match[str], generator: torch.Generator) -> torch.Tensor:
    shape = [int(size) for size in spec["shape"].split("x")]
    if not 0 < math.prod(shape) <= _MOST_ELEMENTS:
        raise FplintError(f"--input {spec[0]} has {math.prod(shape):,} elements: give from 1 to {_MOST_ELEMENTS:,}")
    name = spec["dtype"] or "float32"
    dtype = getattr(torch, _SHORT_DTYPES.get(name, name), None)
    if not isinstance(dtype, torch.dtype) or dtype not in [getattr(torch, known) for known in _DTYPES]:
        raise FplintError(f"--input {spec[0]} has an unknown dtype: choose from {', '.join(_DTYPES)}")
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        if spec["high"]:
            raise FplintError(f"--input {spec[0]}: only an integer dtype takes a limit")
        if dtype == torch.bool:
            return torch.ones(shape, dtype=dtype)
        return torch.randn(shape, generator=generator, dtype=dtype)
    low, high = int(spec["low"] or 0), int(spec["high"] or 0)
    if not low < high <= torch.iinfo(dtype).max + 1:
        raise FplintError(
            f"--input {spec[0]} needs a limit that fits {name} for its random integers, such as the size of the "
            f"vocabulary: {spec['shape']}:{name}:100 gives 0 to 99"
        )
    return torch.randint(low, high, shape, generator=generator, dtype=dtype)


def _from_file(path: Path) -> Batch:
    from fplint.ops.files import load_tensors  # it needs safetensors

    value = load_tensors(path)
    if isinstance(value, Mapping) and list(value) == [f"arr_{index}" for index in range(len(value))]:
        value = tuple(value.values())  # What np.savez calls its positional arguments.
    batch = _as_batch(value, str(path))
    if not batch.tensors():
        raise FplintError(f"{path} holds no tensor")
    return batch


def from_function(get_inputs: Callable[[], Any], most: int | None, called: str = "get_inputs()") -> Inputs:
    most = most or _MOST_BATCHES
    with user_code(called):
        value = get_inputs()
        values = list(islice(value, most + 1)) if isinstance(value, Iterator | DataLoader) else [value]
    if not values:
        raise FplintError(f"{called} yields no batch")
    note = f"Only the first {most} batches of {called} are used: --max-batches raises that."
    return Inputs(
        tuple(_as_batch(value, called) for value in values[:most]),
        assumptions=(note,) if len(values) > most else (),
        help="Change get_inputs(), or replace its inputs with --input or --inputs.",
    )


def _as_batch(value: Any, source: str) -> Batch:
    if isinstance(value, torch.Tensor):
        return Batch((value,))
    if isinstance(value, list | tuple):
        return Batch(tuple(value))
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return Batch((), dict(value))
    raise FplintError(
        f"{source} gives {'None' if value is None else 'a ' + type(value).__name__}: it must give a tensor, "
        "a list or tuple of positional arguments, or a dict of keyword arguments"
    )


def matched_to(function: Callable[..., Any], batch: Batch) -> Batch:
    """Pass a file's only tensor as the first argument, whatever name the file had to give it."""
    if batch.args or len(batch.kwargs) != 1:
        return batch
    try:
        inspect.signature(function).bind(**batch.kwargs)
    except (TypeError, ValueError):
        return Batch(tuple(batch.kwargs.values()))
    return batch
