"""Running the user's code so that a failure shows their frames, not fplint's or torch's."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fplint.domain.errors import FplintError, shortage
from fplint.ops.sites import code_owner

_MOST_FRAMES = 8
_ABOUT_INPUTS = re.compile(
    r"shape|size|dimension|\bdims?\b|dtype|\btype\b|channels|out of (range|bounds)|argument|to unpack|indices|length",
    re.IGNORECASE,
)


class UserCodeError(FplintError):
    """The user's code raised. Its exception is the `__cause__`."""

    @property
    def reason(self) -> str:
        """The first line of that exception's message."""
        return str(self.__cause__).strip().partition("\n")[0] or type(self.__cause__).__name__

    @property
    def is_shortage(self) -> bool:
        """Whether memory or disk space ran out, which must not count against a recipe."""
        return bool(shortage(self.__cause__))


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
    lines = [f"{doing} failed:", *_frames(error), _summary(error), _advice(error, input_help)]
    return "\n".join(filter(None, lines))


def our_limit(doing: str, error: BaseException) -> str:
    """Word the failure of something that only fplint does, in code that runs well without it."""
    reason = re.split(r"(?<=[a-z>])\.\s?(?=[A-Z])|\n", str(error).strip())[0] or type(error).__name__
    if found := re.search(r"HigherOrderOperator (\w+)", reason):
        reason = f"it cannot look inside torch's `{found[1]}`"
    frames = [each for each in traceback.extract_tb(error.__traceback__) if code_owner(each.filename) != "machinery"]
    where = f" It got as far as {Path(frames[-1].filename).name}:{frames[-1].lineno}." if frames else ""
    return (
        f"fplint cannot {doing}: {reason}.{where}\nThe model itself runs, so this is a limit of fplint's. "
        "Profile the modules before and after that op on their own, or write the op with plain tensor ops."
    )


def _frames(error: BaseException) -> list[str]:
    frames = traceback.extract_tb(error.__traceback__)
    shown = [frame for frame in frames if code_owner(frame.filename) == "user"]
    shown = shown or [frame for frame in frames if code_owner(frame.filename) == "library"]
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
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"Relative paths start at {Path.cwd()}: run fplint from the folder that you run this code from."
    return shortage(error) or (input_help if _ABOUT_INPUTS.search(str(error)) else "")
