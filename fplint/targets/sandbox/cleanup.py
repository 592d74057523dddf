"""The process that clears up after a sandbox. It is separate so that it still does when fplint is killed.

Its arguments are the scratch folder, and the folders that fplint made in case the code would use them. It works when
its standard input closes. The last line there is the worker's process id, or empty once the worker has ended.
The commands that the worker starts are in its process group.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress

_TRIES = 5


def main(scratch: str, *made: str) -> None:
    for name in ("SIGHUP", "SIGINT", "SIGTERM"):
        signal.signal(getattr(signal, name, signal.SIGTERM), signal.SIG_IGN)
    lines = sys.stdin.read().splitlines()
    if lines and lines[-1]:
        with suppress(OSError):
            os.kill(int(lines[-1]), getattr(signal, "SIGKILL", signal.SIGTERM))
    if os.name == "posix":  # first, or a shell that is still running would find the real `rm`
        os.killpg(0, signal.SIGTERM)
    for folder in reversed(made):
        with suppress(OSError):
            os.rmdir(folder)
    for attempt in range(_TRIES):  # a dying process may still be writing
        shutil.rmtree(scratch, ignore_errors=True)
        if not os.path.exists(scratch):
            return
        for parent, folders, _ in os.walk(scratch):
            for path in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(path):
                    with suppress(OSError):
                        os.chmod(path, 0o700)
        time.sleep(0.1 * attempt)


if __name__ == "__main__":
    main(*sys.argv[1:])
    if os.name == "posix":
        os.killpg(0, signal.SIGKILL)
