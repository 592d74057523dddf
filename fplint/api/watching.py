"""Define `fplint.watch`, and how a watched run's findings reach the user. It imports torch only once it starts."""

import linecache
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fplint.domain.errors import FplintError
from fplint.domain.files import check_output, is_stream, write_atomically
from fplint.domain.hazards import FAILED_STEP
from fplint.domain.located import Located
from fplint.domain.watching import Failure, RunHazard, Sample, WatchedRun
from fplint.report import watch as reports
from fplint.report.findings.text import concise, full
from fplint.report.watch import words
from fplint.watcher.ranks import RankReports
from fplint.workspace.measurements import Recorder
from fplint.workspace.noqa import Suppressions
from fplint.workspace.settings import Selection, SettingsFinder

if TYPE_CHECKING:
    from fplint.watcher.watcher import Watcher

Callback = Callable[[dict[str, float]], object]


class Watch:
    """Holds what a watched run has shown so far. `fplint.watch` gives one."""

    _running: "Watch | None" = None

    def __init__(
        self,
        output_format: str,
        output: Path | None,
        save_step: Path | None,
        selection: Selection,
        home: Path,
        recorder: Recorder | None = None,
    ) -> None:
        if output_format not in reports.FORMATS:
            raise FplintError(f"unknown output format {output_format!r}: choose from {', '.join(reports.FORMATS)}")
        if save_step and save_step.exists() and not save_step.is_dir():
            raise FplintError(f"cannot save a step in {save_step}: it is a file")
        # The script may change the working directory.
        self._output, self._save_step = (path and path.absolute() for path in (output, save_step))
        self._format, self._settings, self._home = output_format, SettingsFinder(selection), home.absolute()
        self._settings.for_folder(self._home)
        self._ranks, self._process = RankReports(), os.getpid()
        self._recorder = recorder
        self._watcher: Watcher | None = None
        self._callbacks: list[Callback] = []
        self._said: set[object] = set()
        self._run = WatchedRun()

    @property
    def hazards(self) -> tuple[RunHazard, ...]:
        return self._so_far().hazards

    @property
    def failure(self) -> Failure | None:
        return self._so_far().failure

    def to_dict(self) -> dict[str, Any]:
        """Return what `--output-format json` writes."""
        return reports.as_dict(self._so_far())

    def _start(self) -> None:
        if Watch._running is None and os.getpid() == self._process:
            with _never_raising():
                from fplint.watcher.watcher import Watcher

                Watch._running, self._watcher = self, Watcher(self._on_finding, self._on_sample, self._save_step)
                self._watcher.start()

    def _finish(self, *, is_dying: bool) -> None:
        """Stop watching, and report. Whatever goes wrong here, the run ends as it would have."""
        if os.getpid() != self._process:
            return
        try:
            if self._watcher:
                self._watcher.finish()
        finally:
            self._run = self._watcher.so_far if self._watcher else self._run
            self._watcher = Watch._running = None
            with _never_raising():
                if run := self._ranks.report(self._so_far(), is_dying=is_dying):
                    self._report(run)

    def _so_far(self) -> WatchedRun:
        run = self._ranks.labelled(self._watcher.so_far if self._watcher else self._run)
        hazards = tuple(each for each in run.hazards if self._is_wanted(each.file, words.hazard_finding(each)))
        if run.failure and not self._is_wanted(run.failure.file, words.failure_finding(run.failure)):
            note = f"A failure was silenced, by noqa or as {FAILED_STEP.code}."
            run = replace(run, failure=None, notes=(*run.notes, note))
        return replace(run, hazards=hazards)

    def _is_wanted(self, file: str | None, located: Located) -> bool:
        path = self._home / (file or "")
        # A library's line is governed by the settings of the project that runs it.
        is_own = path.is_file() and "site-packages" not in path.parts
        settings = self._settings.for_folder(path.parent if is_own else self._home)
        is_selected = located.finding.code in settings.codes_for(path)
        return is_selected and not Suppressions(linecache.getlines(file or "")).silence(located.finding)

    def _on_finding(self, whole: WatchedRun) -> None:
        """Say each finding at once, and keep the file up to date, since the run may be killed."""
        with _never_raising():
            run = self._so_far()
            self._ranks.share(run)
            if self._ranks.rank is not None and run.failure and not run.failure.cause:  # it may be another rank's NaN
                run = replace(run, failure=None)
            if self._output or self._format in ("text", "concise"):
                self._say_once(concise(words.as_findings(run)).splitlines())
            self._say_once(words.notes(whole))
            if not self._ranks.rank or run.failure:
                self._keep(run)
                if self._output and not is_stream(self._output):
                    self._write(run)

    def _say_once(self, lines: Iterable[str]) -> None:
        for line in lines:
            if line not in self._said:
                self._said.add(line)
                _say(f"{line}\n")

    def _on_sample(self, sample: Sample) -> None:
        for callback in self._callbacks:
            callback({name: value for name, value in asdict(sample).items() if value is not None})

    def _write(self, run: WatchedRun) -> None:
        assert self._output
        report = click.unstyle(reports.rendered(run, self._format))
        write_atomically(self._output, report.encode(errors="backslashreplace"))

    def _keep(self, run: WatchedRun) -> None:
        """Record the findings for editors. A script that stopped before its first step has disproved none."""
        findings = words.as_findings(run)
        if self._recorder and (findings or run.steps):
            self._recorder.keep(findings)

    def _report(self, run: WatchedRun) -> None:
        self._keep(run)
        if self._output:
            self._write(run)
        elif self._format == "concise":
            self._say_once(reports.rendered(run, self._format).splitlines())
        else:
            _say(full(words.as_findings(run)) if self._format == "text" else reports.rendered(run, self._format))
        if self._output or self._format in ("text", "concise"):
            self._say_once(words.summary(run))


def _as_list(given: Any, kind: type) -> list[Any]:
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    if wrong := [each for each in items if not isinstance(each, kind)]:
        raise FplintError(f"watch takes a model and an optimizer: {type(wrong[0]).__name__} is no {kind.__name__}")
    return items


def _say(text: str) -> None:
    click.echo(text, nl=False, err=True, color=False if os.environ.get("NO_COLOR") else None)


@contextmanager
def _never_raising() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(Exception):
            _say(f"fplint: error: {error}\n")


@contextmanager
def watch(
    model: Any = None,
    optimizer: Any = None,
    *,
    callback: Callback | None = None,
    output: str | os.PathLike[str] | None = None,
    output_format: str = "text",
    save_step: str | os.PathLike[str] | None = None,
) -> Iterator[Watch]:
    """Watch the training in this block: warn of what rounding loses, and explain the first step that is not finite.

    `model` and `optimizer` may each be a list, and may be left out if they are made inside the block. `callback` is
    given the numbers of each step that is inspected, as a dict. The other options are those of `fplint run`.
    """
    from torch.nn import Module
    from torch.optim import Optimizer

    from fplint.ops.sites import calling_line

    models, optimizers = _as_list(model, Module), _as_list(optimizer, Optimizer)
    if output:
        check_output("output", Path(output))
    home, outer = Path(calling_line(own=True)[0] or "_").parent, Watch._running
    file, folder = (Path(each) if each else None for each in (output, save_step))
    own = outer or Watch(output_format, file, folder, Selection(), home)
    own._start()
    if own._watcher:
        own._watcher.add(models, optimizers)
    if callback:
        own._callbacks.append(callback)
    is_dying = True
    try:
        yield own
        is_dying = False
    finally:
        own._callbacks = [each for each in own._callbacks if each is not callback]
        if outer is None:
            own._finish(is_dying=is_dying)
