"""Load `--weights`: a state dict, alone or inside a training checkpoint."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fplint.domain.errors import FplintError
from fplint.domain.wording import some
from fplint.profiler.usercode import user_code

NARROW_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}

_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")


def load_weights(model: nn.Module, path: Path, train: bool = False) -> tuple[str, ...]:
    """Fill the model from the file, and return what the report should say about it."""
    from fplint.ops.files import load_tensors  # it needs safetensors

    own = model.state_dict(keep_vars=True)
    names = {_WRAPPERS.sub("", name): name for name in own}
    contents = load_tensors(path)
    options = [(where, *_renamed(state, names)) for where, state in _state_dicts(contents, "")]
    if not options:
        raise FplintError(f"{path} holds no state dict: save one with torch.save(model.state_dict(), path)")
    where, state, unused = max(options, key=lambda option: (_fitting(option[1], own), "ema" not in option[0].lower()))
    _check(path, own, state, unused)

    notes = [f"The weights are {where!r} of {path}."] if where else []
    narrow = {NARROW_NAMES.get(tensor.dtype) for tensor in state.values()} - {None}
    if narrow:
        notes.append(widened(str(path), min(map(str, narrow))))
    if unused:
        notes.append(f"The model has no use for {len(unused)} of the tensors in {path}: {some(unused, 6)}.")
    if train and (groups := next(_optimizer_groups(contents), None)):
        rate = max((float(group.get("lr") or 0) for group in groups if isinstance(group, Mapping)), default=0.0)
        notes.append(
            f"The optimizer's state in {path} is not loaded: its moments start at zero, and the rate is not the "
            f"checkpoint's{f' unless you add --lr {rate:.3g}' if rate else ''}."
        )
    with user_code(f"loading {path}"):
        model.load_state_dict(state, strict=False)
    return tuple(notes)


def widened(source: str, format_name: str) -> str:
    return f"{source} stores {format_name} weights. They were widened to FP32, so their own rounding is not counted."


def _state_dicts(value: Any, where: str) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """Yield each dict of named tensors, with the keys that lead to it."""
    if not isinstance(value, Mapping | list | tuple):
        return
    items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
    if tensors := {key: item for key, item in items if isinstance(key, str) and isinstance(item, torch.Tensor)}:
        yield where, tensors
    for key, item in items:
        yield from _state_dicts(item, f"{where}/{key}".removeprefix("/"))


def _optimizer_groups(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping) and "param_groups" in value and "state" in value:
        yield value["param_groups"]
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _optimizer_groups(item)


def _renamed(state: dict[str, torch.Tensor], names: dict[str, str]) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Return the tensors under the model's names, and the other keys. Lightning, for one, prefixes them all."""
    state = {_WRAPPERS.sub("", key): tensor for key, tensor in state.items()}
    prefixes = Counter({"": sum(key in names for key in state)})
    prefixes.update(key[: dot.end()] for key in state for dot in re.finditer(r"\.", key) if key[dot.end() :] in names)
    prefix = prefixes.most_common(1)[0][0]
    used = {prefix + plain: name for plain, name in names.items() if prefix + plain in state}
    return {name: state[key] for key, name in used.items()}, [key for key in state if key not in used]


def _fitting(state: dict[str, torch.Tensor], own: dict[str, Any]) -> int:
    return sum(_fits(tensor, own[name]) for name, tensor in state.items())


def _fits(tensor: torch.Tensor, own: torch.Tensor) -> bool:
    return nn.parameter.is_lazy(own) or tensor.shape == own.shape


def _check(path: Path, own: dict[str, Any], state: dict[str, torch.Tensor], unused: list[str]) -> None:
    filled = {id(own[name]) for name in state}  # Tied weights are often stored once.
    missing = [
        name
        for name, tensor in own.items()
        if isinstance(tensor, torch.Tensor) and id(tensor) not in filled and not name.endswith("num_batches_tracked")
    ]
    misfits = [
        f"{name} is {list(tensor.shape)} there and {list(own[name].shape)} in the model"
        for name, tensor in state.items()
        if not _fits(tensor, own[name])
    ]
    if not missing and not misfits:
        return
    lines = [f"{path} does not fit this model:"]
    for label, names in (("missing keys", missing), ("other shapes", misfits), ("keys that the model lacks", unused)):
        if names:
            lines.append(f"  {label} ({len(names)}): {some(names, 6)}")
    raise FplintError("\n".join([*lines, "Build the model as it was trained, as in 'model.py:Net(width=512)'."]))
