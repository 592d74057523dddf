"""Make tensors of the numbers and arrays that users hand over."""

from typing import Any

import torch
from torch import Tensor

from fplint.domain.errors import FplintError


def as_tensor(value: Any) -> Tensor:
    """Make a tensor from a tensor, a NumPy value (those of ml_dtypes too), a number or a list of numbers."""
    if isinstance(value, Tensor):
        return value
    if not hasattr(value, "__array__"):
        return torch.tensor(value, dtype=torch.float64)
    array = value.__array__()
    try:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
        if array.dtype.name.startswith(("bfloat", "float8")):
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
        return torch.from_numpy(array)
    except (TypeError, AttributeError) as error:
        raise FplintError(
            f"torch has no dtype for an array of {array.dtype}: convert it first, as with .astype('float64')"
        ) from error


def dense(value: Any) -> Any:
    """Return anything numeric as a plain CPU tensor, NumPy's strings as Python's, and anything else as it is."""
    if getattr(getattr(value, "dtype", None), "kind", None) in ("U", "S"):
        return value.tolist()
    if isinstance(value, int) and abs(value) < 1 << 63:
        return torch.tensor(value)
    if not isinstance(value, float | Tensor) and not hasattr(value, "__array__"):
        return value
    x = as_tensor(value).detach()
    if x.is_meta or x.is_nested:
        raise FplintError(f"cannot compare a {'meta' if x.is_meta else 'nested'} tensor: use ordinary tensors")
    return (x.dequantize() if x.is_quantized else x.to_dense()).resolve_conj().cpu()
