"""Answers the workers' questions about a project, and tells whether earlier answers still hold."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fplint.lint.project.callers import callers
from fplint.lint.project.neighbours import Symbol
from fplint.workspace.cache import Cache
from fplint.workspace.index import Index, IndexEntry, entry_for
from fplint.workspace.neighbours import Files, Lookups, Question, Topic, digest
from fplint.workspace.settings import SettingsFinder
from fplint.workspace.workers import Workers

_FEW_FILES = 20  # with fewer, scanning the whole project or starting more processes costs more than it saves


class ProjectAnswers:
    """These answers are for one pass over some files, during which the project is taken not to change."""

    def __init__(
        self,
        finder: SettingsFinder,
        workers: Workers,
        cache: Cache | None,
        entries: dict[Path, dict[str, IndexEntry]],
        file_count: int,
        unsaved: Mapping[str, bytes],
    ) -> None:
        self._finder, self._workers, self._cache, self._entries = finder, workers, cache, entries
        self._file_count, self._unsaved = file_count, unsaved
        self._files = Files()
        self._indexes: dict[Path, Index] = {}
        self._known: dict[Question, Any] = {}
        self._digests: dict[Question, str] = {}

    def __call__(self, question: Question) -> Any:
        topic, file, *rest = question
        if topic == Topic.MODULE:
            return self._files.module(file, *rest)
        if topic == Topic.TEXT:
            return self._files.text(file)
        root = self._files.imports(file).root
        if topic == Topic.MAY_HAVE_EVIDENCE:
            return self._file_count < _FEW_FILES or self._index(root).may_have_evidence
        if question not in self._known:
            index, symbol = self._index(root), Symbol(*rest)
            if topic == Topic.EVIDENCE:
                self._known[question] = index.evidence_finder.evidence(symbol)
            else:
                self._known[question] = callers(index.graph, index.evidence_finder, symbol)
        return self._known[question]

    def agree_with(self, lookups: Lookups) -> bool:
        for question, answer in lookups:
            if question not in self._digests:
                self._digests[question] = digest(self(question))
            if self._digests[question] != answer:
                return False
        return True

    def save(self) -> None:
        for root, index in self._indexes.items():
            if self._cache and index.is_changed:
                self._cache.put_index(root, json.dumps(index.entries).encode())

    def _index(self, root: Path) -> Index:
        if root not in self._entries:
            stored = json.loads((self._cache and self._cache.get_index(root)) or "{}")
            self._entries[root] = {name: IndexEntry(*fields) for name, fields in stored.items()}
        if root not in self._indexes:
            entries, module = self._entries[root], self._files.module
            self._indexes[root] = Index(root, self._finder, entries, self._unsaved, self._outline_all, module)
        return self._indexes[root]

    def _outline_all(self, files: list[tuple[str, bytes]]) -> Iterator[tuple[str, IndexEntry]]:
        if len(files) < _FEW_FILES:
            yield from ((file[0], entry_for(file)) for file in files)
            return
        with self._workers.another() as workers:  # the run's own workers are waiting for this answer
            for (name, _), entry in workers.run((_outline, file) for file in files):
                yield name, entry or entry_for((name, b""))


def _outline(file: tuple[str, bytes], _ask: object) -> IndexEntry:
    return entry_for(file)
