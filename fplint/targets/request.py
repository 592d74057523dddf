"""A request is what the command line asks to have loaded."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from fplint.domain.errors import FplintError

_HUB_ONLY = "applies only to a Transformers model (hf:owner/model)"
_OPTIONS = {
    "input_specs": ("--input", "does not apply to a script that makes its own batches"),
    "inputs_file": ("--inputs", "does not apply to a script that makes its own batches"),
    "texts": ("--text", _HUB_ONLY),
    "images": ("--image", _HUB_ONLY),
    "audio": ("--audio", _HUB_ONLY),
    "trust_remote_code": ("--trust-remote-code", _HUB_ONLY),
    "model": ("--model", "picks among the models that a script calls; elsewhere, name the model as FILE:NAME"),
    "script_args": ("what follows --", "is passed to a script, and this target is not run as one"),
}


def file_of(target: str) -> str:
    """Return `model.py` for `model.py:Net`, and any other target as it is."""
    return target.partition(".py:")[0] + ".py" if ".py:" in target else target


@dataclass(frozen=True)
class Request:
    target: str
    input_specs: tuple[str, ...] = ()
    inputs_file: Path | None = None
    weights: Path | None = None
    texts: tuple[str, ...] = ()
    images: tuple[Path, ...] = ()
    audio: tuple[Path, ...] = ()
    trust_remote_code: bool = False
    model: str | None = None
    script_args: tuple[str, ...] = ()
    train: bool = False
    max_batches: int | None = None

    # These are not options. A side of a comparison sets them.
    as_written = False  # keep torch.compile and TorchScript
    infers_inputs = True  # if False, a target that offers no inputs gets no batches

    def allow_only(self, *fields: str) -> None:
        """Refuse any other option that was given, since this kind of target would ignore it."""
        for field, (option, reason) in _OPTIONS.items():
            if getattr(self, field) and field not in fields:
                raise FplintError(f"{option} {reason}")

    @property
    def has_inputs(self) -> bool:
        return bool(self.input_specs or self.inputs_file)

    def command(self, target: str, input_specs: tuple[str, ...] = ()) -> str:
        """Return a command to suggest: this one with another target, and with `input_specs` if it has no inputs."""
        words = ["fplint", "profile", target]
        for spec in self.input_specs if self.has_inputs else input_specs:
            words += ["--input", spec]
        for option, path in (("--inputs", self.inputs_file), ("--weights", self.weights)):
            if path:
                words += [option, str(path)]
        if self.train:
            words.append("--train")
        return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """Quote the word for a shell, and keep it readable where it holds a Python string."""
    return f'"{word}"' if "'" in word and not set(word) & set('"$`\\!') else shlex.quote(word)
