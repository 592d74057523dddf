"""Runs jobs in child processes, because libcst's parser can take its process down."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Self, TypeVar

from fplint.domain.errors import FplintError
from fplint.workspace.checking import MAX_CPU_SECONDS
from fplint.workspace.neighbours import Ask, Question

J = TypeVar("J")
T = TypeVar("T")


class Workers:
    """Unlike the standard pools, this one knows which job killed a process, and goes on without it."""

    def __init__(self, count: int, *, fork: bool = True) -> None:
        """Forking saves importing the linter again, but is not safe in a process that has threads."""
        method = "fork" if fork and "fork" in multiprocessing.get_all_start_methods() else "spawn"
        if method == "spawn":
            os.environ["PYTHONSAFEPATH"] = "1"  # or a new Python would import, say, the project's own random.py
        self._context: Any = multiprocessing.get_context(method)
        self._count, self._fork = count, fork
        self._processes: dict[Connection, BaseProcess] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def another(self) -> "Workers":
        return Workers(self._count, fork=self._fork)

    def close(self) -> None:
        for connection in list(self._processes):
            self._stop(connection)

    def run(
        self, tasks: Iterable[tuple[Callable[[J, Ask], T], J]], answer: Ask = lambda question: None
    ) -> Iterator[tuple[J, T | None]]:
        """Yields each job with its result as they finish, or with None if it crashed. A job may ask `answer`."""
        for connection, process in list(self._processes.items()):
            if not process.is_alive():  # killed while idle, which is not the next job's fault
                self._stop(connection)
        waiting = iter(tasks)
        busy: dict[Connection, J] = {}
        while True:
            while len(busy) < self._count and (task := next(waiting, None)):
                idle = self._processes.keys() - busy.keys()
                connection = idle.pop() if idle else self._start()
                busy[connection] = task[1]
                with suppress(OSError):  # a dead worker shows when its answer is read
                    connection.send(task)
            if not busy:
                return
            ready = wait(list(busy))
            for connection in [connection for connection in busy if connection in ready]:
                try:
                    question, result = connection.recv()
                except (EOFError, OSError):
                    self._stop(connection)
                    question = result = None
                if question is None:
                    yield busy.pop(connection), result
                    continue
                reply = answer(question)
                with suppress(OSError):
                    connection.send(reply)

    def _start(self) -> Connection:
        try:
            ours, theirs = self._context.Pipe()
            process = self._context.Process(target=_serve, args=(theirs, ours), daemon=True)
            process.start()
        except OSError as error:
            raise FplintError(f"cannot start a worker process: {error.strerror}; try fewer --jobs") from error
        theirs.close()
        connection: Connection = ours
        self._processes[connection] = process
        return connection

    def _stop(self, connection: Connection) -> None:
        process = self._processes.pop(connection)
        process.kill()  # workers write no file, so this loses nothing
        process.join()
        connection.close()


def _serve(connection: Connection, parents_end: Connection) -> None:
    parents_end.close()  # or the pipe would stay open, and this process alive, after the parent is killed
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.disable()
    gc.freeze()  # the collector need not go through the linter's own modules again

    def ask(question: Question) -> Any:
        connection.send((question, None))
        return connection.recv()

    with suppress(EOFError, OSError):
        while True:
            function, job = connection.recv()
            if sys.platform != "win32":  # the signal ends the process, even in the middle of native code
                signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
            connection.send((None, function(job, ask)))
