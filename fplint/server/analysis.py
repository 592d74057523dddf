"""Linting an editor's unsaved text under the settings that are on disk right now."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fplint.domain.errors import FplintError
from fplint.domain.findings import Finding
from fplint.workspace.baseline import Entry
from fplint.workspace.checking import Job, Outcome
from fplint.workspace.discovery import is_excluded
from fplint.workspace.imports import INSTALLED, Imports
from fplint.workspace.rules import default_codes
from fplint.workspace.run import FileResult, Run
from fplint.workspace.settings import SettingsFinder
from fplint.workspace.workers import Workers


@dataclass(frozen=True)
class Policy:
    """What the settings and the baseline say about one file."""

    codes: frozenset[str]
    known: tuple[Entry, ...] = ()


@dataclass(frozen=True)
class Analysis:
    text: str
    policy: Policy
    result: FileResult

    @property
    def findings(self) -> list[Finding]:
        return [located.finding for located in self.result.new]

    def imports_changed(self) -> bool:
        return not Imports(self.result.job.path).agree_with(self.result.outcome.lookups)


class Analyst:
    """Lints in one worker process, so that the server answers meanwhile and outlives a crash of the parser."""

    def __init__(self, complain: Callable[[str], None]) -> None:
        self._complain = complain
        self._workers = Workers(1, fork=False)
        self._thread = ThreadPoolExecutor(1)
        self._policies: dict[Path, Policy] = {}
        self._problems: dict[Path, str] = {}

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._workers.close()

    def policy(self, path: Path) -> Policy:
        """While the settings are broken, as they are when half typed, the last good ones hold."""
        run = self._run()
        try:
            job, known = run.job(path)
            foreign = not set(path.parts).isdisjoint(INSTALLED) or is_excluded(path, run.finder)
            self._policies[path] = Policy(frozenset() if foreign else job.codes, known)
            self._problems.pop(path, None)
        except FplintError as error:
            if str(error) not in self._problems.values():
                self._complain(str(error))
            self._problems[path] = str(error)
        return self._policies.get(path) or Policy(default_codes())

    async def analyse(self, path: Path, text: str) -> Analysis:
        policy = self.policy(path)
        # A lone surrogate cannot be encoded; "?" takes its one column.
        job = Job(path, str(path), text.removeprefix("\ufeff").encode(errors="replace"), policy.codes, "utf-8")
        if not policy.codes:
            return Analysis(text, policy, FileResult(job, (), Outcome(())))
        result = await asyncio.wrap_future(self._thread.submit(self._run().check_text, job, policy.known))
        return Analysis(text, policy, result)

    async def fixed_text(self, analysis: Analysis) -> str | None:
        """The text after every safe fix, or None if there is none."""
        fixed = await asyncio.wrap_future(self._thread.submit(self._run().fix, [analysis.result], unsafe=False))
        return fixed[0].after.job.data.decode() if fixed else None

    def _run(self) -> Run:
        return Run(SettingsFinder(), self._workers, self._complain)
