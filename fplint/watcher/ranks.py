"""Merge all ranks' findings. They meet in torchrun's store, since a collective would wait for a dead rank."""

import os
import pickle
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from importlib import import_module
from itertools import count
from typing import Any

from fplint.domain.watching import Failure, WatchedRun

_PATIENCE = 20.0  # seconds that a dying rank waits for another to explain its NaN
_WATCHES = count()


class RankReports:
    def __init__(self) -> None:
        self._number, self._settings = next(_WATCHES), dict(os.environ)
        self.size = int(self._settings.get("WORLD_SIZE", 1)) if "TORCHELASTIC_RUN_ID" in self._settings else 1
        self.rank = int(self._settings["RANK"]) if self.size > 1 else None

    def labelled(self, run: WatchedRun) -> WatchedRun:
        hazards = tuple(replace(each, rank=self.rank) for each in run.hazards)
        return replace(run, hazards=hazards, failure=run.failure and replace(run.failure, rank=self.rank))

    def share(self, run: WatchedRun) -> None:
        if self._store:
            with suppress(RuntimeError):
                self._store.set(f"run/{self.rank}", pickle.dumps(run))

    def report(self, run: WatchedRun, *, is_dying: bool) -> WatchedRun | None:
        """Return all ranks' findings if this rank is to report them.

        That is the last to finish, unless one has explained a failure or has raised: torchrun may then kill the rest.
        """
        if not self._store:
            return run
        self.share(run)
        try:
            is_last = self._store.add("finished", 1) % self.size == 0
            deadline = time.monotonic() + (_PATIENCE if is_dying and run.failure and not is_last else 0)
            while not _is_explained((merged := self._merged()).failure) and time.monotonic() < deadline:
                time.sleep(0.2)
            if not (is_last or is_dying or _is_explained(run.failure)):
                return None
            # A later rank reports again only if it has more to say.
            news = f"reported/{len(merged.hazards)}/{merged.failure and merged.failure.cause}/{bool(merged.failure)}"
            if self._store.add(news, 1) == 1:
                return merged
            if is_dying:
                time.sleep(1)  # or the reporting rank is killed as it writes
            return None
        except RuntimeError:  # the store has gone
            return run

    def _merged(self) -> WatchedRun:
        keys = [key for rank in range(self.size) if self._store.check([key := f"run/{rank}"])]
        runs: list[WatchedRun] = [pickle.loads(self._store.get(key)) for key in keys]
        failures = sorted((run.failure for run in runs if run.failure), key=lambda each: (each.step, not each.cause))
        hazards = sorted((each for run in runs for each in run.hazards), key=lambda each: each.step)
        once = {(each.code, each.file, each.line): each for each in reversed(hazards)}
        return replace(
            max(runs, key=lambda run: run.steps),
            hazards=tuple(each for each in hazards if each in once.values()),
            failure=next(iter(failures), None),
            notes=tuple(dict.fromkeys(note for run in runs for note in run.notes)),
        )

    @cached_property
    def _store(self) -> Any:
        if self.rank is None or self._settings.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return None
        distributed: Any = import_module("torch.distributed")

        with suppress(RuntimeError):
            host, port = self._settings["MASTER_ADDR"], int(self._settings["MASTER_PORT"])
            attempt = self._settings.get("TORCHELASTIC_RESTART_COUNT")
            store = distributed.TCPStore(host, port, is_master=False, timeout=timedelta(seconds=_PATIENCE))
            return distributed.PrefixStore(f"fplint/{attempt}/{self._number}", store)
        return None


def _is_explained(failure: Failure | None) -> bool:
    return failure is not None and failure.cause is not None
