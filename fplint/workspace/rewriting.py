"""Replaces a file only if it still holds what was read from it."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fplint.domain.errors import FplintError
from fplint.domain.files import write_atomically


def rewrite(path: Path, old: bytes, new: bytes) -> None:
    with locked(path):
        try:
            status, current = path.stat(), path.read_bytes()
        except OSError as error:
            raise FplintError(f"cannot fix {path}: {error.strerror}") from error
        if current == new:  # another run made the same fixes
            return
        if current != old:
            raise FplintError(f"{path} changed while it was being checked, so it was not fixed: run fplint again")
        if not os.access(path, os.W_OK):  # replacing would succeed, against the owner's wish
            raise FplintError(f"cannot fix {path}: it is read-only")
        write_atomically(path, new)
        if sys.platform != "win32":
            with suppress(OSError):  # matters when root fixes a mounted checkout, and only root may do it
                os.chown(path, status.st_uid, status.st_gid)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other runs of fplint out of the file's folder, where the system has such locks."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                folder = os.open(Path(os.path.realpath(path)).parent, os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
        yield
