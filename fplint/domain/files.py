"""Writing a file so that a crash, a full disk or a second run never leaves half of it."""

import os
import shutil
from pathlib import Path

from fplint.domain.errors import FplintError


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file's contents. It keeps its mode, and a symbolic link stays a link."""
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".fplint-{os.urandom(6).hex()}.tmp")
    try:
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
    except OSError as error:
        raise FplintError(f"cannot write {path}: {error.strerror}") from error
