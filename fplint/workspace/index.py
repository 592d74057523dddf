"""Keeps the outline of every source file and config of a project."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from fplint.lint.project import configs
from fplint.lint.project.evidence import EvidenceFinder
from fplint.lint.project.graph import ReferenceGraph, Summary, summary
from fplint.lint.project.names import Names
from fplint.lint.project.outline import Outline
from fplint.lint.project.uses import outline_python
from fplint.lint.source import is_test, without_gc
from fplint.workspace.discovery import project_files
from fplint.workspace.notices import Uncheckable
from fplint.workspace.settings import SettingsFinder
from fplint.workspace.sources import MAX_SOURCE_BYTES, decode, read

MAX_CONFIG_BYTES = 200_000
MAX_CONFIGS = 5_000
MAX_SOURCES = 20_000

_TEST_FOLDERS = frozenset({"test", "tests"})
_MAY_BE_EVIDENCE = re.compile(rb"(?:float|f|fp)16|16-|half|autocast|(?<![a-z])amp|(?<!matmul_)precision")


class IndexEntry(NamedTuple):
    digest: str  # of the file's contents
    words: str  # these two are its `Summary`
    has_evidence: bool
    may_bring_half: bool  # to a model or to a function of another file
    outline: str  # as JSON, which is opened only if it is needed


def entry_for(file: tuple[str, bytes]) -> IndexEntry:
    """Returns an empty outline for a file that cannot be decoded or parsed."""
    name, data = file
    try:
        if name.endswith(".py"):
            with without_gc():
                outline = outline_python(decode(Path(name), data).text)
        else:
            outline = configs.outline_config(name, data.decode("utf-8-sig", errors="replace"))
    except Uncheckable:
        outline = Outline()
    may_bring_half = bool(outline.settings) or any(use.dtypes for use in outline.uses)
    may_bring_half |= any(each.mentions_half and each.references for each in outline.definitions.values())
    return IndexEntry(_digest(data), *summary(outline), may_bring_half, json.dumps(outline, separators=(",", ":")))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


class Index:
    """An index sees the files as they are when it first needs them. It reuses `entries`, and updates them."""

    def __init__(
        self,
        root: Path,
        finder: SettingsFinder,
        entries: dict[str, IndexEntry],
        unsaved: Mapping[str, bytes],
        outline_all: Callable[[list[tuple[str, bytes]]], Iterable[tuple[str, IndexEntry]]],
        module: Callable[[str, str], str | None],
    ) -> None:
        self.entries = entries
        self.is_changed = False
        self._root, self._finder, self._unsaved = root, finder, unsaved
        self._outline_all, self._module = outline_all, module

    @cached_property
    def may_have_evidence(self) -> bool:
        """Returns whether any file may bring half precision. Only those that mention it are outlined, for speed."""
        names, stale = self._listing
        self._update([name for name, data in stale.items() if _MAY_BE_EVIDENCE.search(data.lower())])
        return any(self.entries[name].may_bring_half for name in names if name not in stale)

    @cached_property
    def evidence_finder(self) -> EvidenceFinder:
        return EvidenceFinder(self.graph)

    @cached_property
    def graph(self) -> ReferenceGraph:
        names, stale = self._listing
        self._update(list(stale))
        summaries = {name: Summary(self.entries[name].words, self.entries[name].has_evidence) for name in names}
        return ReferenceGraph(summaries, Names(self._module, cache(self._outline)))

    def _outline(self, name: str) -> Outline:
        return Outline.from_json(json.loads(self.entries[name].outline)) if name in self.entries else Outline()

    def _update(self, names: list[str]) -> None:
        _, stale = self._listing
        self.entries.update(self._outline_all([(name, stale.pop(name)) for name in names]))
        self.is_changed |= bool(names)

    @cached_property
    def _listing(self) -> tuple[list[str], dict[str, bytes]]:
        """Returns the files, and the contents of those that have no entry or an outdated one."""
        names, stale = [], {}
        for name, data in self._contents():
            names.append(name)
            if name not in self.entries or self.entries[name].digest != _digest(data):
                stale[name] = data
        for name in self.entries.keys() - set(names):
            del self.entries[name]
        return sorted(names), stale

    def _contents(self) -> Iterator[tuple[str, bytes]]:
        left = {True: MAX_SOURCES, False: MAX_CONFIGS}  # by `is_source`
        for path in project_files(self._root, self._finder, (".py", *configs.SUFFIXES), _TEST_FOLDERS):
            name, is_source = str(path), path.suffix == ".py"
            if left[is_source] and not is_test(path):
                try:
                    limit = MAX_SOURCE_BYTES if is_source else MAX_CONFIG_BYTES
                    yield name, self._unsaved[name] if name in self._unsaved else read(path, limit)
                except Uncheckable:
                    continue
                left[is_source] -= 1
        for name, data in self._unsaved.items():  # the files that are not on disk at all
            if name.endswith(".py") and not is_test(Path(name)) and not os.path.lexists(name):
                yield name, data
