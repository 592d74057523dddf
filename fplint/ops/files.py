"""Reading tensor files without running any code that they hold."""

import argparse
import collections
import pathlib
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fplint.domain.errors import FplintError, shortage
from fplint.numerics.tensors import as_tensor
from fplint.ops.containers import map_leaves
from fplint.ops.unpickler import newer_protocols

# A pure path can be built on any system. Python 3.13 keeps these classes in `pathlib._local`.
_PATHS = {
    **dict.fromkeys(("PosixPath", "PurePosixPath"), pathlib.PurePosixPath),
    **dict.fromkeys(("WindowsPath", "PureWindowsPath"), pathlib.PureWindowsPath),
}


def load_tensors(path: Path) -> Any:
    """Return the tensor, or the nested dicts and lists of tensors and plain values, in a file, on the CPU."""
    read = _READERS.get(path.suffix.lower())
    if read is None:
        raise FplintError(f"cannot read {path}: a tensor file's name ends in one of {', '.join(_READERS)}")
    try:
        path.open("rb").close()
        with warnings.catch_warnings(action="ignore"):
            return map_leaves(np.ndarray | np.generic, _from_numpy, read(path))
    except OSError as error:
        raise FplintError(f"cannot read {path}: {error.strerror or error}") from error
    except FplintError:
        raise
    except Exception as error:  # A damaged file fails in many ways, each library in its own.
        if lacking := shortage(error):
            raise FplintError(f"cannot read {path}: {lacking}") from error
        cause = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise FplintError(f"cannot read {path}: it is damaged or not a {path.suffix} file ({cause})") from error


def _read_torch(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_harmless_globals()), newer_protocols():
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        if "ObjectDType" in str(error):
            raise _holds_code(path, "pickled Python objects") from error
        if wanted is None:
            raise FplintError(
                f"cannot read {path}: it is damaged, or holds more than tensors and plain values"
            ) from error
        raise _holds_code(path, f"a pickled {wanted[1]}") from error
    except RuntimeError as error:
        if "TorchScript" in str(error):
            raise _holds_code(path, "a TorchScript model") from error
        raise


def _read_numpy(path: Path) -> Any:
    try:
        if not zipfile.is_zipfile(path):
            with path.open("rb") as stream:
                return _typed(np.lib.format.read_array(stream, allow_pickle=False), path)
        with np.load(path, allow_pickle=False) as archive:
            return {name: _typed(archive[name], path) for name in archive.files}
    except ValueError as error:
        if "Object arrays" in str(error):
            raise _holds_code(path, "pickled Python objects") from error
        raise


def _typed(array: Any, path: Path) -> Any:
    if array.dtype.kind == "V":
        raise FplintError(
            f"cannot read {path}: it holds raw or structured data ({array.dtype}), as NumPy stores bfloat16 and FP8. "
            "Save it as float32, or with torch.save"
        )
    return array


def _holds_code(path: Path, what: str) -> FplintError:
    return FplintError(
        f"cannot read {path}: it holds {what}, and loading that could run code. "
        "Save tensors only, such as torch.save(model.state_dict(), path)"
    )


def _harmless_globals() -> list[Any]:
    """List what training checkpoints keep beside their tensors. Building these runs nothing from the file."""
    rebuilders: list[Any] = [np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]]
    from_buffer = np.empty(0).__reduce_ex__(5)[0]
    return [
        *((from_buffer, f"numpy.{core}.numeric._frombuffer") for core in ("core", "_core")),
        *((kind, f"{module}.{name}") for name, kind in _PATHS.items() for module in ("pathlib", "pathlib._local")),
        *((fn, f"numpy.{core}.multiarray.{fn.__name__}") for fn in rebuilders for core in ("core", "_core")),
        *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"},
        *(np.dtype, np.ndarray, argparse.Namespace, collections.defaultdict),
        *(dict, list, int, float),
    ]


def _from_numpy(value: Any) -> Any:
    return as_tensor(value) if value.dtype.kind in "biufc" else value.tolist()


_READERS: Mapping[str, Callable[[Path], Any]] = {
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt", ".tar"), _read_torch),
    **dict.fromkeys((".npy", ".npz"), _read_numpy),
    ".safetensors": safetensors.torch.load_file,
}
