"""Finding tensors in what users hand over."""

import argparse
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fplint.domain.errors import FplintError


def as_tensor(value: Any) -> Tensor:
    """A tensor from a tensor, a NumPy value (those of ml_dtypes too), a number or a list of numbers."""
    if isinstance(value, Tensor):
        return value
    if not hasattr(value, "__array__"):
        return torch.tensor(value, dtype=torch.float64)
    array = value.__array__()
    array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype.name.startswith(("bfloat", "float8")):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def dense(value: Any) -> Any:
    """Anything numeric as a plain CPU tensor, and anything else as it is."""
    if isinstance(value, int) and abs(value) < 1 << 63:
        return torch.tensor(value)
    if not isinstance(value, float | Tensor) and not hasattr(value, "__array__"):
        return value
    x = as_tensor(value).detach()
    if x.is_meta or x.is_nested:
        raise FplintError(f"cannot compare a {'meta' if x.is_meta else 'nested'} tensor: use ordinary tensors")
    return (x.dequantize() if x.is_quantized else x.to_dense()).resolve_conj().cpu()


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Everything inside nested dicts, lists and dataclasses, under names such as `model.layers[0]`."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if isinstance(value, list) and value and all(type(item) is float for item in value):
        yield name, as_tensor(value)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{name}.{key}" if name and isinstance(key, str) else name + _label(key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from leaves(item, f"{name}[{index}]")
    else:
        yield name, value


def _label(key: Any) -> str:
    return key if isinstance(key, str) else f"[{key}]"
