"""Run a script for real, as `python` would. This imports no torch, so the script can still set it up."""

import builtins
import os
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from fplint.domain.errors import FplintError


def read_script(script: Path) -> bytes:
    try:
        return script.read_bytes()
    except OSError as error:
        raise FplintError(f"cannot run {script}: {error.strerror}") from error


def run_script(script: str, source: bytes, arguments: Sequence[str]) -> BaseException | None:
    """Run it as `__main__`, and return what it raised. The traceback of an error is printed."""
    path = str(Path(script).absolute())
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(
        __file__=path, __cached__=None, __builtins__=builtins, __loader__=SourceFileLoader("__main__", path)
    )
    sys.argv[:] = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(os.path.realpath(path)).parent)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except SystemExit as error:
        return error
    except BaseException as error:
        error.__traceback__ = _without_fplint(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        return error
    return None


def _without_fplint(entry: TracebackType | None) -> TracebackType | None:
    entries = []
    while entry:
        if not entry.tb_frame.f_globals.get("__name__", "").startswith("fplint."):
            entries.append(entry)
        entry = entry.tb_next
    for each in reversed(entries):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return entry
