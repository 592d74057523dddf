"""Ties each use of half precision to the settings that choose its dtype, and to the classes that it reaches."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache, cached_property
from itertools import product
from pathlib import PurePath

from fplint.lint.project.graph import ReferenceGraph
from fplint.lint.project.names import EVERYTHING
from fplint.lint.project.neighbours import ANY_MODEL, Clue, Evidence, FlatSpan, Mode, Symbol
from fplint.lint.project.outline import ANY_OPTION, PART, Outline, Use
from fplint.lint.project.settings import Setting

_MAX_CALLER_DEPTH = 3
_MAX_IMPORT_DEPTH = 3
_VERBS = {
    Mode.CAST: "the model is cast",
    Mode.LOAD: "the model is loaded",
    Mode.AUTOCAST: "the model runs under autocast",
}


_Holder = tuple[Symbol, frozenset[Mode]]  # with the modes that pass from it to the class


def _clue(message: str, file: str, span: FlatSpan) -> Clue:
    first_row, first_column, last_row, last_column = span  # a list, if it was stored as JSON
    return Clue(message, file, (first_row, first_column, last_row, last_column))


class EvidenceFinder:
    def __init__(self, graph: ReferenceGraph) -> None:
        self._graph = graph
        self._settings_for = cache(self._find_settings)
        self._imported = cache(self._find_imported)
        self._step = cache(self._find_step)

    def evidence(self, cls: Symbol) -> list[Evidence]:
        """Returns the nearest evidence for each mode and dtype."""
        found: dict[tuple[Mode, str, bool], Evidence] = {}
        pending = [(cls, frozenset(Mode))]
        seen = set(pending)
        for holder in pending:
            own, holders = self._step(*holder)
            for each in own:
                found.setdefault(each.kind, each)
            if fresh := holders.keys() - seen:
                seen |= fresh
                pending += sorted(fresh, key=holders.__getitem__)
        return list(found.values())

    def _find_step(self, symbol: Symbol, modes: frozenset[Mode]) -> tuple[list[Evidence], dict[_Holder, int]]:
        """Returns the symbol's own evidence in these modes, and its holders with their order."""
        own: dict[tuple[Mode, str, bool], Evidence] = {}
        for each in self._attached.get(symbol, ()):
            if each.mode in modes:
                own.setdefault(each.kind, each)
        holders = ((each, modes - self._exempt.get((symbol, each.file), set())) for each in self._graph.holders(symbol))
        return list(own.values()), {holder: place for place, holder in enumerate(holders)}

    @cached_property
    def _outlines(self) -> dict[str, Outline]:
        return {file: self._graph.outline(file) for file, each in self._graph.summaries.items() if each.has_evidence}

    @cached_property
    def _attached(self) -> dict[Symbol, list[Evidence]]:
        """Returns the evidence for each class or function that a use names directly."""
        attached: defaultdict[Symbol, list[Evidence]] = defaultdict(list)
        for file, outline in self._outlines.items():
            for use in outline.uses:
                if evidence := self._evidence_of(file, use):
                    for model in {*self._graph.targets(file, use.models), *self._given(file, use), ANY_MODEL}:
                        attached[model] += evidence
        return attached

    @cached_property
    def _exempt(self) -> dict[tuple[Symbol, str], set[Mode]]:
        """Returns the modes that a part is kept out of, by the part and the file of the model that holds it."""
        exempt: defaultdict[tuple[Symbol, str], set[Mode]] = defaultdict(set)
        for file, outline in self._outlines.items():
            for use in (each for each in outline.uses if not each.dtypes and not each.options):
                wholes = self._graph.targets(file, (each.partition(PART)[0] for each in use.models if PART in each))
                homes = {each.file for each in wholes} or {file}
                for home, part in product(homes, self._graph.targets(file, use.models)):
                    if part.file != home:  # within a file, the interpreter tells the instances apart
                        exempt[part, home] |= {use.mode} if use.mode is Mode.AUTOCAST else {Mode.CAST, Mode.LOAD}
        return exempt

    def _given(self, file: str, use: Use) -> list[Symbol]:
        """Returns the models that the nearest callers give for the use's parameters."""
        level = {Symbol(file, use.within[0]): use.within} if use.parameters else {}
        for _ in range(_MAX_CALLER_DEPTH):
            found: list[Symbol] = []
            previous, level = level, {}
            for symbol, names in previous.items():
                for caller in self._graph.referrers(symbol):
                    outline = self._graph.outline(caller.file)
                    exact = [each for slot in use.parameters for each in outline.passed.get(slot, ()) if ":" in slot]
                    alike = [each for name in use.parameters for each in outline.built.get(name, ())]
                    passed = (each for name in names for each in outline.passed.get(name, ()))
                    found += self._graph.targets(caller.file, exact or alike or passed)
                    level[caller] = (caller.name,)
            if found:
                return found
        # A library's trainer, which only its users call, is there for the library's own models.
        is_public = use.parameters and not self._graph.referrers(Symbol(file, use.within[0]))
        if is_public and use.is_for_training and not use.models and use.mode is Mode.AUTOCAST:
            return [Symbol(str(PurePath(file).with_name("__init__.py")), EVERYTHING)]
        return []

    def _evidence_of(self, file: str, use: Use) -> list[Evidence]:
        found: dict[tuple[Mode, str], tuple[Clue, ...]] = {}
        for dtype in use.dtypes:
            message = f"{_VERBS[use.mode]} {'to' if use.mode is Mode.CAST else 'in'} {dtype}"
            found[use.mode, dtype] = (_clue(message, file, use.span),)
        for source, setting in self._settings_for(file, tuple(use.options), use.is_in_script):
            if use.is_pinned and source != file:
                continue
            mode = (setting.mode or use.mode) if use.is_framework else use.mode
            if setting.mode is None or (setting.mode is Mode.AUTOCAST) == (mode is Mode.AUTOCAST):
                clues = _clue(setting.dtype, source, setting.span), _clue(_VERBS[mode], file, use.span)
                found.setdefault((mode, setting.dtype), clues)
        return [Evidence(mode, dtype, use.is_for_training, clues) for (mode, dtype), clues in found.items()]

    def _find_settings(self, file: str, options: tuple[str, ...], is_script: bool) -> list[tuple[str, Setting]]:
        """Returns the settings that may give these options their values, nearest first."""

        def with_keys(keys: Iterable[str]) -> list[tuple[str, Setting]]:
            found = (each for key in keys for each in self._settings.get(key, ()) if self._applies(*each, file))
            return [each for each in found if not (is_script and self._is_for_another_script(*each, file))]

        named = with_keys(options)
        if not named and ANY_OPTION in options:
            named = with_keys(self._settings)
        return sorted(
            named, key=lambda each: (each[0] != file, -len(self._graph.folders(file) & self._graph.folders(each[0])))
        )

    def _applies(self, source: str, setting: Setting, file: str) -> bool:
        """Returns whether a setting in `source` may reach an option that `file` reads."""
        if source == file:
            return True
        if setting.is_local or not self._graph.governs(source, file):
            return False
        return not setting.is_of_script or file in self._imported(source) or source in self._imported(file)

    def _find_imported(self, file: str) -> set[str]:
        """Returns the files that this one imports, directly or through a few others."""
        found, level = {file}, {file}
        for _ in range(_MAX_IMPORT_DEPTH):
            level = {each for importer in level for each in self._imports(importer)} - found
            found |= level
        return found

    def _imports(self, file: str) -> set[str]:
        outline = self._graph.outline(file)
        names = outline.imports.values()
        modules = filter(None, (name.rpartition(".")[0] for name in names))
        return {each.file for each in self._graph.targets(file, (*names, *modules, *outline.stars))}

    def _is_for_another_script(self, source: str, setting: Setting, script: str) -> bool:
        if setting.programs:
            return PurePath(script).name not in setting.programs
        is_another_script = source != script and any(each.is_in_script for each in self._outlines[source].uses)
        return is_another_script and source not in self._imports(script)

    @cached_property
    def _settings(self) -> dict[str, list[tuple[str, Setting]]]:
        by_key = defaultdict(list)
        for file, outline in self._outlines.items():
            for setting in outline.settings:
                by_key[setting.key].append((file, setting))
        return by_key
