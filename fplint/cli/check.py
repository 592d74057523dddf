"""Run `fplint check`."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from fplint.cli.output import emit, note
from fplint.domain.errors import FplintError
from fplint.domain.files import check_output
from fplint.domain.located import Located
from fplint.domain.wording import count
from fplint.report.findings.formats import FORMATS, STATISTICS, summary
from fplint.report.findings.text import diff
from fplint.workspace.baseline import record
from fplint.workspace.cache import Cache, default_folder
from fplint.workspace.discovery import absolute, discover, is_excluded
from fplint.workspace.rewriting import rewrite
from fplint.workspace.rules import catalogue
from fplint.workspace.run import FileResult, FixedFile, Run
from fplint.workspace.settings import Selection, SettingsFinder
from fplint.workspace.sources import MAX_NOTEBOOK_BYTES
from fplint.workspace.workers import Workers

_MAX_DEFAULT_JOBS = 16


@dataclass(frozen=True)
class _CheckOptions:
    paths: tuple[str, ...]
    select: tuple[str, ...] | None
    extend_select: tuple[str, ...] | None
    ignore: tuple[str, ...] | None
    assume: tuple[str, ...] | None
    fix: bool
    unsafe_fixes: bool
    diff: bool
    output_format: str
    statistics: bool
    baseline: Path | None
    write_baseline: Path | None
    stdin_filename: str | None
    force_exclude: bool
    jobs: int | None
    no_cache: bool

    @property
    def reads_stdin(self) -> bool:
        return "-" in self.paths or self.stdin_filename is not None


def _listed(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...] | None:
    return tuple(",".join(values).replace(",", " ").split()) if values else None


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--select", multiple=True, callback=_listed, metavar="CODES", help="Run only these: FP201,FP3 or ALL.")
@click.option("--extend-select", multiple=True, callback=_listed, metavar="CODES", help="Run these rules too.")
@click.option("--ignore", multiple=True, callback=_listed, metavar="CODES", help="Do not run these rules.")
@click.option(
    "--assume", multiple=True, callback=_listed, metavar="fp16,bf16", help="Take every model to run in these."
)
@click.option("--fix", is_flag=True, help="Apply the safe fixes.")
@click.option("--unsafe-fixes", is_flag=True, help="With --fix or --diff, also fixes that may change behaviour.")
@click.option("--diff", is_flag=True, help="Print what --fix would change, and write nothing.")
@click.option("--output-format", type=click.Choice(list(FORMATS)), default="full", show_default=True)
@click.option("--statistics", is_flag=True, help="Count the findings of each rule instead of listing them.")
@click.option("--baseline", type=absolute, metavar="FILE", help="Hide the findings that FILE records.")
@click.option("--write-baseline", type=absolute, metavar="FILE", help="Record today's findings in FILE.")
@click.option("--stdin-filename", metavar="PATH", help="Check standard input as if it were this file.")
@click.option("--force-exclude", is_flag=True, help="Apply `exclude` to the files named here too.")
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="Worker processes.  [default: one per core]")
@click.option("--no-cache", is_flag=True, help="Neither read nor write the cache.")
def command(**arguments: Any) -> None:
    """Find precision bugs in Python files and notebooks, without running them.

    PATH is a file, a folder or - for standard input; the default is the current folder. The exit status is
    0 with no findings, 1 with findings, and 2 if fplint could not do the job.
    """
    options = _CheckOptions(**arguments)
    _refuse_conflicts(options)
    if options.write_baseline:
        check_output("--write-baseline", options.write_baseline, map(Path, options.paths))
    atexit.register(gc.freeze)  # Python's last collection would take a tenth of a one-file run
    problems: list[str] = []

    def complain(problem: str) -> None:
        if problem not in problems:
            problems.append(problem)
            note(f"fplint: error: {problem}")

    finder = SettingsFinder(
        Selection(options.select, options.extend_select or (), options.ignore or (), options.assume)
    )
    with Workers(options.jobs or min(_cores(), _MAX_DEFAULT_JOBS)) as workers:
        cache = None if options.no_cache else Cache(default_folder())
        run = Run(finder, workers, complain, cache, options.baseline, use_baseline=not options.write_baseline)
        results = _check(run, options)
        fixed = run.fix(results, unsafe=options.unsafe_fixes) if options.fix or options.diff else []
    if options.fix and not options.diff:
        fixed = [file for file in fixed if options.reads_stdin or _save(file, run)]
        after = {file.after.job.path: file.after for file in fixed}
        results = [after.get(result.job.path, result) for result in results]
    findings = [located for result in results for located in result.new]
    if options.write_baseline:
        record(options.write_baseline, [(result.job.path, result.codes_run, result.new) for result in results])
        note(f"Recorded {count(len(findings), 'finding')} in {options.write_baseline}")
        findings = []
    elif results or not problems:
        _show(results, fixed, findings, options)
    if problems:
        sys.exit(2)
    sys.exit(1 if findings else 0)


def _refuse_conflicts(options: _CheckOptions) -> None:
    if options.reads_stdin and set(options.paths) - {"-"}:
        raise click.UsageError("give either paths or standard input, not both")
    if options.statistics and options.output_format not in STATISTICS:
        raise click.UsageError(f"--statistics needs one of these formats: {', '.join(STATISTICS)}")
    if options.diff and (options.statistics or options.output_format not in ("full", "concise")):
        raise click.UsageError("--diff prints a diff: leave out --statistics and --output-format")
    if options.write_baseline and (options.diff or options.reads_stdin):
        raise click.UsageError("--write-baseline records files on disk: leave out --diff and standard input")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _check(run: Run, options: _CheckOptions) -> list[FileResult]:
    if not options.reads_stdin:
        paths = discover(options.paths or ["."], run.finder, run.complain, force_exclude=options.force_exclude)
        return run.check_files(paths)
    path = absolute(options.stdin_filename or "-")
    job, known = run.job(path, sys.stdin.buffer.read(MAX_NOTEBOOK_BYTES + 1))
    excluded = options.force_exclude and is_excluded(path, run.finder)
    return [run.check_text(replace(job, codes=frozenset()) if excluded else job, known)]


def _save(file: FixedFile, run: Run) -> bool:
    try:
        rewrite(file.after.job.path, file.before.job.data, file.after.job.data)
    except FplintError as error:
        run.complain(str(error))
        return False
    return True


def _show(
    results: Sequence[FileResult], fixed: Sequence[FixedFile], findings: Sequence[Located], options: _CheckOptions
) -> None:
    if options.diff:
        emit(b"".join(diff(file.before.job.name, file.before.job.data, file.after.job.data) for file in fixed))
    else:
        filtering = options.fix and options.reads_stdin  # standard output then carries the source
        if filtering:
            emit(results[0].job.data)
        write = (STATISTICS if options.statistics else FORMATS)[options.output_format]
        emit(write(findings, catalogue()), err=filtering)
    hidden = sum(len(result.outcome.findings) for result in results) - len(findings)
    applied = sum(file.applied for file in fixed)
    note(summary(findings, files=len(results), hidden=hidden, applied=applied, written=not options.diff))
