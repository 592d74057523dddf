"""The process that runs the user's code. Its one argument is the folder that holds its job."""

import os
import pickle
import subprocess
import sys
import traceback
import weakref
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

from fplint.domain.errors import FplintError
from fplint.targets.sandbox.startup import enter

JOB, RESULT = "job.pickle", "result.pickle"


def main(scratch: Path) -> NoReturn:
    streams, pid = (sys.stdout, sys.stderr), os.getpid()
    os.dup2(2, 1)  # standard output is for the report alone
    sys.stdout = sys.stderr
    with (scratch / JOB).open("rb") as job, (scratch / RESULT).open("wb") as result:
        enter(pickle.load(job))
        children = _track_children()
        try:
            outcome = pickle.load(job)()
        except FplintError as error:
            outcome = FplintError(str(error))
        except (KeyboardInterrupt, ModuleNotFoundError) as error:
            outcome = error
        except BaseException:
            traceback.print_exc(file=streams[1])
            outcome = FplintError("the profile failed with the error above")
        if os.getpid() == pid:  # a process that the user's code forked can end up here too
            pickle.dump(outcome, result)
    forked = sys.modules["multiprocessing"].active_children() if "multiprocessing" in sys.modules else []
    for child in (*children, *forked) if os.getpid() == pid else ():
        with suppress(OSError):
            child.kill()
    for stream in streams:
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(0)  # The script was stopped halfway: its threads and exit hooks may never finish.


def _track_children() -> weakref.WeakSet[Any]:
    """Collect the processes that the user's code starts, such as a dashboard, which must not outlive the profile."""
    children: weakref.WeakSet[Any] = weakref.WeakSet()
    start = subprocess.Popen.__init__

    @wraps(start)
    def tracked(child: Any, /, *args: Any, **kwargs: Any) -> None:
        start(child, *args, **kwargs)
        children.add(child)

    subprocess.Popen.__init__ = tracked  # type: ignore[method-assign,assignment]
    return children
