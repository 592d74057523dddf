"""Save a failed step as a script that runs it again, which `fplint profile` can open."""

import marshal
import sys
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from types import CodeType, SimpleNamespace

import cloudpickle  # type: ignore[import-untyped]
import torch
from torch import Tensor, nn

from fplint.domain.watching import Failure
from fplint.ops.containers import map_leaves
from fplint.ops.wrappers import unwrap
from fplint.watcher.finiteness import Pass
from fplint.watcher.tape import Recording, Slot

_SCRIPT, _STEP, _WEIGHTS, _INPUTS = "step.py", "step.pt", "weights.pt", "inputs.pt"
_SOURCE = """\
# Step {step} of a run, as it failed. Run this file, or give its folder to `fplint profile`.
import sys
from pathlib import Path

import torch

if __name__ == "__main__":
    sys.path.append({folder!a})
    step = torch.load(Path(__file__).with_name("step.pt"), weights_only=False)
    scaler = torch.amp.GradScaler(step.device, enabled={is_scaled})
    optimizer = torch.optim.{optimizer}(torch.nn.ModuleList(step.recording.modules).parameters(), lr={rate})
    loss = step.run()
    print(loss)
    scaler.scale(loss.sum() if loss.dim() else loss).backward()
    scaler.step(optimizer)
"""


@dataclass(frozen=True)
class SavedStep:
    """Holds the models with their weights, the batch, the calls that make the loss, and the random state."""

    recording: Recording
    wanted: Slot
    device: str

    def run(self) -> Tensor:
        return self.recording.run(self.wanted, dict(self.recording.given))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Stores the script's own classes by value, as cloudpickle does, and keeps the names of their files."""

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def save(
    failure: Failure, each: Pass, folder: Path, stepped: tuple[type, object] | None, *, is_scaled: bool
) -> Failure:
    """Return the failure with where its step was saved, or with a note on why it was not."""
    if each.recording is None or each.result.slot is None:
        return replace(failure, notes=(*failure.notes, "The step was not saved, since it cannot be replayed."))
    entries = [entry._replace(function=_unwrapped(entry.function)) for entry in each.recording.entries]
    step = SavedStep(replace(each.recording, entries=entries), each.result.slot, each.result.value.device.type)
    kind, rate = stepped or (None, None)
    name = "AdamW"
    if kind and kind.__module__.startswith("torch.optim") and kind is not torch.optim.LBFGS:
        name = kind.__name__
    rate = rate if isinstance(rate, float) else 1e-4
    try:
        place = _unused(folder, failure.step)
        try:
            torch.save(step, place / _STEP, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_Pickler))
        except Exception as error:  # a model can hold anything
            (place / _STEP).unlink(missing_ok=True)
            _save_tensors(step.recording, place)
            note = (
                f"The model cannot be pickled ({error}), so only its weights and inputs were saved: profile it with "
                f"`--weights {place / _WEIGHTS} --inputs {place / _INPUTS}`."
            )
            return replace(failure, notes=(*failure.notes, note))
        (place / _SCRIPT).write_text(
            _SOURCE.format(step=failure.step, folder=sys.path[0], is_scaled=is_scaled, optimizer=name, rate=rate)
        )
    except Exception as error:  # such as a full disk, which must not hide the failure
        return replace(failure, notes=(*failure.notes, f"The step could not be saved in {folder}: {error}"))
    return replace(failure, saved=str(place))


def _unwrapped(function: object) -> object:
    return unwrap(function) if isinstance(function, nn.Module) else function


def _unused(folder: Path, step: int) -> Path:
    """Return the folder or, if that would replace a file or another rank's step, a new one inside it."""
    folder.mkdir(parents=True, exist_ok=True)
    for place in (folder / f"step-{step}-{number}" if number else folder for number in count()):
        if not any((place / name).exists() for name in (_SCRIPT, _STEP, _WEIGHTS, _INPUTS)):
            try:
                place.mkdir(exist_ok=True)
                (place / _STEP).touch(exist_ok=False)
            except FileExistsError:
                continue
            return place
    raise AssertionError


def _save_tensors(recording: Recording, folder: Path) -> None:
    first = recording.entries[0]
    args, kwargs = map_leaves(Slot, lambda slot: recording.given[slot].detach(), first.arguments)
    torch.save(first.function.state_dict(), folder / _WEIGHTS)
    torch.save(kwargs if kwargs and not args else [*args, *kwargs.values()], folder / _INPUTS)
