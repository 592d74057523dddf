"""Lints an editor's unsaved text under the settings that are on disk right now."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fplint.domain.errors import FplintError
from fplint.domain.findings import Finding
from fplint.workspace.baseline import BaselineEntry
from fplint.workspace.checking import CheckResult, Job
from fplint.workspace.discovery import is_excluded
from fplint.workspace.imports import INSTALLED
from fplint.workspace.index import Entry
from fplint.workspace.rules import default_codes
from fplint.workspace.run import FileResult, Run
from fplint.workspace.settings import SettingsFinder
from fplint.workspace.workers import Workers


@dataclass(frozen=True)
class FileSettings:
    """This is what the settings and the baseline say about one file."""

    codes: frozenset[str]
    known: tuple[BaselineEntry, ...] = ()
    assume: tuple[str, ...] = ()


@dataclass(frozen=True)
class Analysis:
    text: str
    settings: FileSettings
    result: FileResult

    @property
    def findings(self) -> list[Finding]:
        return [located.finding for located in self.result.new]

    @property
    def depends_on_other_files(self) -> bool:
        return bool(self.result.outcome.lookups)


class BackgroundLinter:
    """It lints in one worker process, so that the server answers meanwhile and outlives a crash of the parser."""

    def __init__(self, complain: Callable[[str], None]) -> None:
        self._complain = complain
        self._workers = Workers(1, fork=False)
        self._thread = ThreadPoolExecutor(1)
        self._last_good: dict[Path, FileSettings] = {}
        self._outlines: dict[Path, dict[str, Entry]] = {}
        self._problems: dict[Path, str] = {}

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._workers.close()

    def settings(self, path: Path) -> FileSettings:
        """Returns the file's settings. While they are broken, as when half typed, the last good ones hold."""
        run = self._run()
        try:
            job, known = run.job(path)
            is_skipped = not set(path.parts).isdisjoint(INSTALLED) or is_excluded(path, run.finder)
            self._last_good[path] = FileSettings(frozenset() if is_skipped else job.codes, known, job.assume)
            self._problems.pop(path, None)
        except FplintError as error:
            if str(error) not in self._problems.values():
                self._complain(str(error))
            self._problems[path] = str(error)
        return self._last_good.get(path) or FileSettings(default_codes())

    async def analyse(self, path: Path, text: str) -> Analysis:
        settings = self.settings(path)
        # A lone surrogate cannot be encoded; "?" takes its one column.
        data = text.removeprefix("\ufeff").encode(errors="replace")
        job = Job(path, str(path), data, settings.codes, "utf-8", settings.assume)
        if not settings.codes:
            return Analysis(text, settings, FileResult(job, (), CheckResult(())))
        result = await asyncio.wrap_future(self._thread.submit(self._run().check_text, job, settings.known))
        return Analysis(text, settings, result)

    async def fixed_text(self, analysis: Analysis) -> str | None:
        """Returns the text after every safe fix, or None if there is none."""
        fixed = await asyncio.wrap_future(self._thread.submit(self._run().fix, [analysis.result], unsafe=False))
        return fixed[0].after.job.data.decode() if fixed else None

    def _run(self) -> Run:
        return Run(SettingsFinder(), self._workers, self._complain, outlines=self._outlines)
