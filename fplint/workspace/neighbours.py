"""Carries the linter's questions about other files, and records the answers that a result depends on.

A worker reads the few files that it needs by itself. Questions about the whole project go to the parent process,
which builds one index for all workers, and only when the first such question comes.
"""

import hashlib
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import Any

from fplint.lint.project.neighbours import Caller, Evidence, Symbol
from fplint.workspace.imports import Imports
from fplint.workspace.notices import Uncheckable
from fplint.workspace.sources import decode, read

Question = tuple[str, ...]  # its `Topic`, and then its arguments
Ask = Callable[[Question], Any]
Lookups = tuple[tuple[Question, str], ...]  # each with a digest of its answer


class Topic(StrEnum):
    """A question is for one of the methods of `Neighbours`."""

    MODULE = "module"
    TEXT = "text"
    MAY_HAVE_EVIDENCE = "may have evidence"
    EVIDENCE = "evidence"
    CALLERS = "callers"


def digest(answer: object) -> str:
    return hashlib.sha256(repr(answer).encode()).hexdigest()[:24]


class Files:
    """This answers the questions that need no index."""

    def __init__(self) -> None:
        in_folder = cache(Imports)
        self.imports = cache(lambda file: in_folder(Path(file).parent))

    def module(self, importer: str, name: str) -> str | None:
        return self.imports(importer).find(name)

    def text(self, path: str) -> str | None:
        try:
            return decode(Path(path), read(Path(path))).text
        except Uncheckable:
            return None


class RecordingNeighbours:
    """These are the neighbours of a file that a worker checks. They remember each question and its answer."""

    def __init__(self, file: Path, ask: Ask) -> None:
        self._file = str(file)
        self._ask = ask
        self._files = Files()
        self._answers: dict[Question, Any] = {}

    @property
    def lookups(self) -> Lookups:
        """Returns the answers that must still hold for the result to be reused."""
        # `may_have_evidence` only saves work, so a result does not depend on its being True.
        answers = self._answers.items()
        return tuple((question, digest(answer)) for question, answer in answers if answer is not True)

    def _answer(self, question: Question, find: Callable[[], Any] | None = None) -> Any:
        if question not in self._answers:
            self._answers[question] = find() if find else self._ask(question)
        return self._answers[question]

    def imported_text(self, name: str) -> str | None:
        path = self.module(self._file, name)
        return path and self.text(path)

    def module(self, importer: str, name: str) -> str | None:
        path: str | None = self._answer((Topic.MODULE, importer, name), lambda: self._files.module(importer, name))
        return path

    def text(self, path: str) -> str | None:
        text: str | None = self._answer((Topic.TEXT, path), lambda: self._files.text(path))
        return text

    def may_have_evidence(self) -> bool:
        return bool(self._answer((Topic.MAY_HAVE_EVIDENCE, self._file)))

    def evidence(self, cls: Symbol) -> Sequence[Evidence]:
        return list(self._answer((Topic.EVIDENCE, self._file, *cls)))

    def callers(self, callee: Symbol) -> Sequence[Caller]:
        return list(self._answer((Topic.CALLERS, self._file, *callee)))
