"""Running a function in a sandboxed worker process, and reporting how that went."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar, cast

from fplint.domain.errors import NO_DISK, FplintError
from fplint.targets.sandbox import cleanup, folders, landlock, notes
from fplint.targets.sandbox.settings import Settings
from fplint.targets.sandbox.view import View
from fplint.targets.sandbox.worker import JOB, NO_ROOM, RESULT

T = TypeVar("T")

_WORKER = (
    "import sys, pathlib; _, scratch, *sys.path = sys.argv; "
    "from fplint.targets.sandbox.worker import main; main(pathlib.Path(scratch))"
)
_SECONDS_TO_STOP = 1
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


def run_sandboxed(
    job: Callable[[], T], *, writable: Sequence[Path] = (), allow_processes: bool = False, code: Sequence[Path] = ()
) -> tuple[T, list[str]]:
    """Return the job's result, and notes for the user about what was held back or thrown away.

    The job and its result are pickled. A cache that holds the current folder or any of `code` is not made writable.
    """
    compilers = folders.compiler_caches()
    own = [Path(os.path.realpath(path)) for path in (Path(), *code)]
    caches = [
        Path(os.path.realpath(cache)) for cache in (*folders.download_caches(), *filter(None, compilers.values()))
    ]
    real = [cache for cache in caches if not any(path.is_relative_to(cache) for path in own)]
    real += [Path(os.path.realpath(folder)) for folder in writable]
    made = [os.path.realpath(folder) for folder in writable if not folder.exists()]
    with _scratch_folder(real) as (scratch, cleaner):
        for folder in writable:
            if not folder.is_dir():
                raise FplintError(f"--writable {folder} is not a folder, and fplint cannot make it")
        # Landlock is inherited and cannot be lifted, so no process could be allowed under it.
        use_landlock = not allow_processes and landlock.version() > 0
        settings = Settings(scratch, [str(folder) for folder in real], allow_processes, use_landlock, cleaner.pid, made)
        Path(scratch, JOB).write_bytes(pickle.dumps(settings) + pickle.dumps(job))
        variables = {name: settings.path("compilers", name) for name, cache in compilers.items() if cache is None}
        if _HUGE_PAGES.exists():  # on large tensors, faulting small pages in takes longer than the arithmetic
            variables["THP_MEM_ALLOC_ENABLE"] = os.environ.get("THP_MEM_ALLOC_ENABLE", "1")
        with _standard_error() as stderr:
            status = _run_worker(scratch, variables, cast(IO[bytes], cleaner.stdin), stderr)
        pickled = Path(scratch, RESULT).read_bytes() if Path(scratch, RESULT).exists() else b""
        outcome = pickle.loads(pickled) if pickled and status == 0 else _ended_early(status)
        said = [*notes.about_commands(settings), *notes.about_discarded_files(View(scratch, ()))]
    if isinstance(outcome, FplintError):
        raise FplintError("\n".join([str(outcome), *said]))
    if isinstance(outcome, BaseException):
        raise outcome
    return cast(T, outcome), said


@contextmanager
def _scratch_folder(real: Sequence[Path]) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Yield a new folder, and the process that will remove it.

    The missing folders of `real` are made, since Landlock can only allow one that exists.
    """
    missing = list(dict.fromkeys(path for folder in real for path in (*folder.parents[::-1], folder)))
    missing = [path for path in missing if not os.path.lexists(path)]
    scratch = os.path.realpath(tempfile.mkdtemp(prefix="fpl"))  # short, since a socket in it must fit 104 bytes
    command = [sys.executable, "-IS", cleanup.__file__, scratch, *map(str, missing)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, bufsize=0, process_group=0 if os.name == "posix" else None
    ) as process:
        for path in missing:
            with suppress(OSError):
                path.mkdir()
        yield scratch, process


@contextmanager
def _standard_error() -> Iterator[IO[str] | None]:
    """Yield a file for the worker if `sys.stderr` has been replaced, as by click's CliRunner, and pass its text on."""
    if sys.stderr is sys.__stderr__:
        yield None
        return
    with tempfile.TemporaryFile("w+", errors="backslashreplace") as file:
        yield file
        file.seek(0)
        sys.stderr.write(file.read())


def _run_worker(scratch: str, variables: dict[str, str], pids: IO[bytes], stderr: IO[str] | None) -> int:
    worker = subprocess.Popen(
        [sys.executable, "-BP", *(f"-W{option}" for option in sys.warnoptions), "-c", _WORKER, scratch, *sys.path],
        env=os.environ | variables,
        stderr=stderr,
        close_fds=False,  # for `--inputs <(...)`
    )
    try:
        pids.write(b"%d\n" % worker.pid)
        return worker.wait()
    except KeyboardInterrupt:
        with suppress(subprocess.TimeoutExpired):
            worker.wait(_SECONDS_TO_STOP)  # it had the Ctrl-C too, and is putting the terminal's cursor back
        raise
    finally:
        worker.kill()
        worker.wait()
        pids.write(b"\n")


def _ended_early(status: int) -> BaseException:
    if status == NO_ROOM:
        return FplintError(NO_DISK)
    if status >= 0:
        return FplintError(f"the process that ran your code exited with status {status} before the profile was done")
    if -status == signal.SIGINT:
        return KeyboardInterrupt()
    message = f"the process that ran your code was killed by {signal.Signals(-status).name}. "
    if -status == signal.SIGKILL:
        return FplintError(message + "That is usually the system, out of memory: try a smaller batch or model")
    return FplintError(message + notes.NATIVE_CODE)
