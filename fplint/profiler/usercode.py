"""Running the user's code so that a failure shows their frames, not fplint's or torch's."""

import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Literal

import torch

from fplint.domain.errors import FplintError
from fplint.targets.sandbox.notes import about_failure

_MOST_FRAMES = 8
_ABOUT_INPUTS = re.compile(
    r"shape|size|dimension|\bdims?\b|dtype|\btype\b|channels|out of (range|bounds)|argument|to unpack|indices|length",
    re.IGNORECASE,
)


class UserCodeError(FplintError):
    """The user's code raised. Its exception is the `__cause__`."""


@cache
def origin(filename: str) -> Literal["machinery", "library", "user"]:
    """Whose code a file holds. The machinery is fplint, torch and Python itself."""
    path = Path(filename)
    if filename.startswith(("<frozen", "<target>")) or any(path.is_relative_to(root) for root in _own_folders()):
        return "machinery"
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    return "machinery" if path.is_relative_to(sysconfig.get_path("stdlib")) else "user"


def _own_folders() -> tuple[Path, Path]:
    return Path(__file__).parents[1], Path(torch.__file__).parent


@contextmanager
def user_code(doing: str, input_help: str = "") -> Iterator[None]:
    """Report an exception as "<doing> failed". `input_help` is added where it looks like the inputs' fault."""
    try:
        yield
    except FplintError:
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(failure(doing, error, input_help)) from error


def failure(doing: str, error: BaseException, input_help: str = "") -> str:
    lines = [f"{doing} failed:", *_frames(error), _summary(error), _advice(error, input_help), about_failure(error)]
    return "\n".join(filter(None, lines))


def _frames(error: BaseException) -> list[str]:
    frames = traceback.extract_tb(error.__traceback__)
    shown = [frame for frame in frames if origin(frame.filename) == "user"]
    shown = shown or [frame for frame in frames if origin(frame.filename) == "library"]
    return [text.rstrip() for text in traceback.format_list(shown[-_MOST_FRAMES:])]


def _summary(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return (
            f"It exited: {error.code}" if isinstance(error.code, str) else f"It exited with status {error.code or 0}."
        )
    return "".join(traceback.format_exception_only(error)).rstrip()


def _advice(error: BaseException, input_help: str) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"Install {error.name} where fplint runs, or add its folder to PYTHONPATH."
    if isinstance(error, FileNotFoundError):
        return f"Relative paths start at {Path.cwd()}: run fplint from the folder that you run this code from."
    return input_help if _ABOUT_INPUTS.search(str(error)) else ""
