"""The process that runs the user's code. Its one argument is the folder that holds its job."""

import multiprocessing
import os
import pickle
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from fplint.domain.errors import FplintError
from fplint.targets.sandbox.notes import about_failure
from fplint.targets.sandbox.startup import enter

JOB, RESULT = "job.pickle", "result.pickle"


def main(scratch: Path) -> NoReturn:
    streams, pid = (sys.stdout, sys.stderr), os.getpid()
    os.dup2(2, 1)  # standard output is for the report alone
    sys.stdout = sys.stderr
    with (scratch / JOB).open("rb") as job, (scratch / RESULT).open("wb") as result:
        enter(pickle.load(job))
        try:
            outcome = pickle.load(job)()
        except FplintError as error:
            outcome = FplintError("\n".join(filter(None, (str(error), about_failure(error.__cause__)))))
        except (KeyboardInterrupt, ModuleNotFoundError) as error:
            outcome = error
        except BaseException:
            traceback.print_exc(file=streams[1])
            outcome = FplintError("the profile failed with the error above")
        if os.getpid() == pid:  # a process that the user's code forked can end up here too
            pickle.dump(outcome, result)
    for child in multiprocessing.active_children():
        child.kill()
    for stream in streams:
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(0)  # The script was stopped halfway: its threads and exit hooks may never finish.
