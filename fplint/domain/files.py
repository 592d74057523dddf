"""Name files, unify their line ends, and write a result to one without harming what is there."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path, PurePath

from fplint.domain.errors import FplintError

_PYTHON_SUFFIXES = (".py", ".pyi", ".pyw", ".ipynb")


def check_output(option: str, path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work, an output that cannot be written or that would replace source code or an input."""
    if not os.path.isdir(path.parent):  # noqa: PTH112
        raise FplintError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.path.isfile(path):  # noqa: PTH113
        return
    if any(name.suffix.lower() in _PYTHON_SUFFIXES for name in (path, path.resolve())):
        raise FplintError(f"{option} would replace the Python file {path}: name another file")
    if any(os.path.isfile(given) and path.samefile(given) for given in inputs):  # noqa: PTH113
        raise FplintError(f"{option} would replace {path}, which this command reads: name another file")


def is_notebook(path: PurePath) -> bool:
    return path.suffix.lower() == ".ipynb"


def with_line_feeds(text: str) -> str:
    """Return the text with `\\n` as its only line end. Rows and columns stay the same."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def display_path(path: Path) -> str:
    """Return the path relative to the working directory if it lies below it."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def is_stream(path: Path) -> bool:
    """Return whether the path is a pipe or a device, or a name such as /dev/stdout for a file that is already open."""
    folder = Path(os.path.realpath(path.parent))
    names_descriptor = folder in (Path("/dev"), Path("/dev/fd"), Path(f"/proc/{os.getpid()}/fd"))
    return os.path.exists(path) and (names_descriptor or not (path.is_file() or path.is_dir()))  # noqa: PTH110


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file's contents, so that a crash, a full disk or a second run never leaves half of them.

    The file keeps its mode, and a symbolic link stays a link. A pipe or a device is written to.
    """
    try:
        if is_stream(path):
            with path.open("ab") as stream:
                stream.write(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise FplintError(f"cannot write {path}: {error.strerror}") from error


def _replace(target: Path, data: bytes) -> None:
    scratch = target.with_name(f".fplint-{os.urandom(6).hex()}.tmp")
    try:
        with scratch.open("xb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
