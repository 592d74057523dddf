"""Runs the linter over many files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from fplint.domain.errors import FplintError
from fplint.domain.files import display_path
from fplint.domain.located import Located
from fplint.workspace.answers import ProjectAnswers
from fplint.workspace.baseline import Baseline, BaselineEntry, new_findings
from fplint.workspace.cache import Cache
from fplint.workspace.checking import CheckResult, Job, check, crashed, unchecked
from fplint.workspace.fixing import applicable, fix_file
from fplint.workspace.index import IndexEntry
from fplint.workspace.neighbours import Ask
from fplint.workspace.notices import UNCHECKED, Uncheckable
from fplint.workspace.settings import SettingsFinder
from fplint.workspace.sources import read
from fplint.workspace.workers import Workers


@dataclass(frozen=True)
class FileResult:
    job: Job
    known: tuple[BaselineEntry, ...]  # the baseline's entries for the file
    outcome: CheckResult

    @property
    def new(self) -> list[Located]:
        return new_findings(self.outcome.findings, self.known)

    @property
    def codes_run(self) -> frozenset[str]:
        """Returns the codes whose findings are all here, so that a baseline's entries for them can be replaced."""
        return self.job.codes if self.outcome.checked else UNCHECKED


@dataclass(frozen=True)
class FixedFile:
    before: FileResult
    after: FileResult
    applied: int


@dataclass
class Run:
    finder: SettingsFinder
    workers: Workers
    complain: Callable[[str], None]  # about a problem that leaves part of the job undone
    cache: Cache | None = None
    baseline: Path | None = None  # in place of the settings' own
    use_baseline: bool = True
    outlines: dict[Path, dict[str, IndexEntry]] = field(
        default_factory=dict
    )  # of each project; a later run may reuse them
    _load_baseline: Callable[[Path], Baseline] = field(init=False, default_factory=lambda: cache(Baseline.load))

    def job(self, path: Path, data: bytes = b"") -> tuple[Job, tuple[BaselineEntry, ...]]:
        """Returns the job that checks a file under its settings, and the baseline's entries for it."""
        settings = self.finder.for_folder(path.parent)
        file = self.use_baseline and (self.baseline or settings.baseline)
        known = self._load_baseline(file).known_in(path) if file else ()
        return Job(path, display_path(path), data, settings.codes_for(path), assume=settings.assume), known

    def _answers(self, jobs: Sequence[Job]) -> ProjectAnswers:
        """Returns answers that read these jobs' contents in place of their files on disk."""
        unsaved = {str(job.path): job.data for job in jobs}
        return ProjectAnswers(self.finder, self.workers, self.cache, self.outlines, len(jobs), unsaved)

    def check_text(self, job: Job, known: tuple[BaselineEntry, ...]) -> FileResult:
        """Checks contents that are not on disk."""
        answers = self._answers([job])
        [(_, outcome)] = self.workers.run([(check, job)], answers)
        answers.save()
        return FileResult(job, known, outcome or crashed(job))

    def check_files(self, paths: Sequence[Path]) -> list[FileResult]:
        """Checks the files, and returns the results in the order given."""
        results: dict[Path, FileResult] = {}
        known: dict[Path, tuple[BaselineEntry, ...]] = {}
        answers = ProjectAnswers(self.finder, self.workers, self.cache, self.outlines, len(paths), {})

        def uncached() -> Iterator[tuple[Callable[[Job, Ask], CheckResult], Job]]:
            for path in paths:
                try:
                    job, known[path] = self.job(path)
                    job = replace(job, data=read(path))
                    outcome = self.cache and self.cache.get(job)
                except FplintError as error:
                    self.complain(str(error))
                    continue
                except Uncheckable as error:
                    outcome = unchecked(job, error.finding)
                if outcome and answers.agree_with(outcome.lookups):
                    results[path] = FileResult(job, known[path], outcome)
                else:
                    yield check, job

        for job, outcome in self.workers.run(uncached(), answers):
            if self.cache and outcome and outcome.checked:
                self.cache.put(job, outcome)
            results[job.path] = FileResult(job, known[job.path], outcome or crashed(job))
        answers.save()
        return [results[path] for path in paths if path in results]

    def fix(self, results: Iterable[FileResult], *, unsafe: bool) -> list[FixedFile]:
        """Returns the files that fixes would change. Nothing is written, so the order of jobs cannot matter."""
        fixable = {result.job.path: result for result in results if applicable(result.new, unsafe=unsafe)}
        tasks = ((partial(fix_file, unsafe=unsafe, known=result.known), result.job) for result in fixable.values())
        answers = self._answers([result.job for result in fixable.values()])
        repairs = {job.path: repaired for job, repaired in self.workers.run(tasks, answers)}
        fixed = []
        for path, before in fixable.items():
            repaired = repairs[path]
            if repaired is None or repaired.problem:
                problem = repaired.problem if repaired else "fixing it failed"
                self.complain(f"{before.job.name}: {problem}; this is a bug in fplint, please report it")
            if repaired and repaired.applied:
                after = FileResult(replace(before.job, data=repaired.data), before.known, repaired.outcome)
                fixed.append(FixedFile(before, after, repaired.applied))
        return fixed
