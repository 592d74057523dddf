"""Lints an editor's unsaved text under the settings that are on disk right now."""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fplint.domain.errors import FplintError
from fplint.domain.files import is_notebook
from fplint.domain.findings import Finding
from fplint.domain.hazards import HAZARDS
from fplint.domain.measurements import Hint, Measurements
from fplint.server.following import follow
from fplint.workspace.baseline import BaselineEntry
from fplint.workspace.checking import CheckResult, Job
from fplint.workspace.discovery import is_excluded
from fplint.workspace.imports import INSTALLED
from fplint.workspace.index import IndexEntry
from fplint.workspace.measurements import Store
from fplint.workspace.noqa import Suppressions
from fplint.workspace.rules import default_codes
from fplint.workspace.run import FileResult, Run
from fplint.workspace.settings import SettingsFinder
from fplint.workspace.text import split_lines
from fplint.workspace.workers import Workers


@dataclass(frozen=True)
class FileSettings:
    """This is what the settings and the baseline say about one file."""

    codes: frozenset[str]
    known: tuple[BaselineEntry, ...] = ()
    assume: tuple[str, ...] = ()


@dataclass(frozen=True)
class Analysis:
    texts: Mapping[str, str]  # by URI: a file's one text, or a notebook's code cells in order
    settings: FileSettings
    runs: Sequence[Measurements]
    result: FileResult
    measured: Sequence[Finding]
    hints: Sequence[Hint]

    @property
    def findings(self) -> list[Finding]:
        return [*(located.finding for located in self.result.new), *self.measured]

    @property
    def depends_on_other_files(self) -> bool:
        return bool(self.result.outcome.lookups)


class BackgroundLinter:
    """The linter runs in one worker process, so that the server stays responsive and outlives a parser's crash."""

    def __init__(self, complain: Callable[[str], None]) -> None:
        self._complain = complain
        self._workers = Workers(1, fork=False)
        self._thread = ThreadPoolExecutor(1)
        self._store = Store()
        self._last_good: dict[Path, FileSettings] = {}
        self._outlines: dict[Path, dict[str, IndexEntry]] = {}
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
            codes = job.codes.intersection(HAZARDS) if is_skipped else job.codes  # what was measured still shows
            self._last_good[path] = FileSettings(codes, known, job.assume)
            self._problems.pop(path, None)
        except FplintError as error:
            if str(error) not in self._problems.values():
                self._complain(str(error))
            self._problems[path] = str(error)
        return self._last_good.get(path) or FileSettings(default_codes())

    def is_outdated(self, analysis: Analysis) -> bool:
        """Returns whether the file's settings have changed since, or a run has measured it."""
        path = analysis.result.job.path
        return analysis.settings != self.settings(path) or analysis.runs != self._store.about(path)

    async def analyse(self, path: Path, texts: Mapping[str, str]) -> Analysis:
        settings, runs = self.settings(path), self._store.about(path)
        return await asyncio.wrap_future(self._thread.submit(self._analyse, path, texts, settings, runs))

    def _analyse(
        self, path: Path, texts: Mapping[str, str], settings: FileSettings, runs: Sequence[Measurements]
    ) -> Analysis:
        sources = [text.removeprefix("\ufeff") for text in texts.values()]
        text = _as_notebook(sources) if is_notebook(path) else sources[0]
        # A lone surrogate cannot be encoded; "?" takes its one column.
        job = Job(path, str(path), text.encode(errors="replace"), settings.codes, "utf-8", settings.assume)
        is_linted = settings.codes.difference(HAZARDS)
        result = self._run().check_text(job, settings.known) if is_linted else FileResult(job, (), CheckResult(()))
        measured, hints = follow(runs, path, text)
        suppressions = Suppressions(split_lines(text))
        measured = [found for found in measured if found.code in settings.codes and not suppressions.silence(found)]
        return Analysis(texts, settings, runs, result, measured, hints)

    async def fixed(self, analysis: Analysis) -> bytes | None:
        """Returns the file's contents after every safe fix, or None if there is none."""
        fixed = await asyncio.wrap_future(self._thread.submit(self._run().fix, [analysis.result], unsafe=False))
        return fixed[0].after.job.data if fixed else None

    def _run(self) -> Run:
        return Run(SettingsFinder(), self._workers, self._complain, outlines=self._outlines)


def _as_notebook(sources: Sequence[str]) -> str:
    """Returns code cells as the contents of a file, so that they are read just as `fplint check` reads them."""
    return json.dumps({"cells": [{"cell_type": "code", "source": source} for source in sources]}, ensure_ascii=False)
