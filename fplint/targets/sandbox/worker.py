"""The process that runs the user's code. Its one argument is the folder that holds its job."""

import multiprocessing
import os
import pickle
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from fplint.domain.errors import FplintError, shortage
from fplint.targets.sandbox.notes import about_failure
from fplint.targets.sandbox.startup import enter

JOB, RESULT = "job.pickle", "result.pickle"
NO_ROOM = 74  # the exit status when the result cannot be written: sysexits.h's EX_IOERR


def main(scratch: Path) -> NoReturn:
    streams, pid = (sys.stdout, sys.stderr), os.getpid()
    os.dup2(2, 1)  # standard output is for the report alone
    sys.stdout = sys.stderr
    status = 0
    with (scratch / JOB).open("rb") as job, (scratch / RESULT).open("wb") as result:
        enter(pickle.load(job))
        try:
            outcome = pickle.load(job)()
        except FplintError as error:
            outcome = FplintError("\n".join(filter(None, (str(error), about_failure(error.__cause__)))))
        except (KeyboardInterrupt, ModuleNotFoundError) as error:
            outcome = error
        except BaseException as error:
            outcome = FplintError(shortage(error) or "the profile failed with the error above")
            if not shortage(error):
                traceback.print_exc(file=streams[1])
        if os.getpid() == pid:  # a process that the user's code forked can end up here too
            try:
                with result:
                    pickle.dump(outcome, result)
            except OSError:
                status = NO_ROOM
    for child in multiprocessing.active_children():
        child.kill()
    for stream in streams:
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)  # The script was stopped halfway: its threads and exit hooks may never finish.
