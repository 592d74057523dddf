"""Says which options and values ask for half precision, however a project spells them."""

import re
from typing import NamedTuple

from fplint.lint.project.neighbours import FlatSpan, Mode
from fplint.lint.symbolic.dtypes import BFLOAT16, FLOAT16, spelled_half

# Code that has none of these says nothing about half precision or loss scaling.
HALF_WORDS = ("float16", "fp16", "FP16", "bf16", "BF16", ".half", "utocast", "GradScaler")

_SWITCH = re.compile(
    r"(?:(?:use|enable|is|with|full|pure)_)?(fp16|bf16|bfloat16|half|amp|autocast|mixed_precision)"
    r"(?:_run|_training|_precision|_enabled?)?"
)
_MIXED = re.compile(r"(?<![a-z])amp(?![a-z])|autocast|mixed")
_CHOICE = re.compile(r"precision|dtype|amp|prec$|type$|weights|autocast")
_NOT_FOR_MODELS = re.compile(r"save|export|cache|reduce|comm|output|quant|bnb|onnx|grad|optim")


class Setting(NamedTuple):
    """An option is given, or offers, a value that means half precision."""

    key: str
    dtype: str
    mode: Mode | None  # None if the code that reads the option decides
    span: FlatSpan
    is_local: bool = False  # the code only tests for it, which says nothing of other files
    programs: tuple[str, ...] = ()  # the Python files that a launch script names in the same command
    is_of_script: bool = False  # its own option, which reaches only the code that it imports


def setting(key: str, value: object, span: FlatSpan) -> Setting | None:
    """Returns what `key = value` asks for, as in `precision: bf16-mixed` or `--fp16`."""
    key, text = key.lower().replace("-", "_").lstrip("_+").rpartition(".")[2], str(value).lower()
    if _NOT_FOR_MODELS.search(key):
        return None
    switch = _SWITCH.fullmatch(key)
    if switch and text in ("true", "yes", "on", "1"):
        dtype: str | None = BFLOAT16 if switch[1].startswith("b") else FLOAT16
    elif switch or _CHOICE.search(key):
        dtype = FLOAT16 if text in ("16", "amp") and "precision" in key else spelled_half(text)
    else:
        dtype = None
    if dtype is None:
        return None
    is_cast = text.endswith("-true") or text.startswith("pure") or key.startswith(("full_", "pure_"))
    if is_cast:
        return Setting(key, dtype, Mode.CAST, span)
    return Setting(key, dtype, Mode.AUTOCAST if _MIXED.search(f"{key} {text}") else None, span)
