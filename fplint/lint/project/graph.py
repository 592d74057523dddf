"""Links a project's definitions by what refers to what.

Every search runs backwards from the definition that is asked about, so that most outlines are never opened.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from pathlib import PurePath
from typing import NamedTuple

from fplint.lint.project.configs import CLASSES
from fplint.lint.project.names import EVERYTHING, Names
from fplint.lint.project.neighbours import Symbol
from fplint.lint.project.outline import BUILT_BY_NAME, PART, Outline


class Summary(NamedTuple):
    """A summary tells which outlines are worth opening."""

    words: str  # every name in its references, with spaces between them
    has_evidence: bool


def summary(outline: Outline) -> Summary:
    references = {each for definition in outline.definitions.values() for each in definition.references}
    references |= {target for alias, target in outline.imports.items() if not target.endswith(f".{alias}")}
    words = {word for each in references for word in _words(each)}
    return Summary(" ".join(sorted(words)), bool(outline.uses or outline.settings))


def _words(reference: str) -> list[str]:
    return reference.lstrip("@?").split(".")


class _Mentions:
    """This indexes a file's references and import aliases by word. Each reference lists the definitions with it."""

    def __init__(self, outline: Outline) -> None:
        self.references: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
        for name, definition in outline.definitions.items():
            for reference in definition.references:
                for word in set(_words(reference)):
                    self.references[word].setdefault(reference, []).append(name)
        self.aliases: defaultdict[str, list[str]] = defaultdict(list)
        for alias, target in outline.imports.items():
            self.aliases[target.rpartition(".")[2]].append(alias)


class ReferenceGraph:
    def __init__(self, summaries: Mapping[str, Summary], names: Names) -> None:
        self.summaries = summaries
        self.outline, self.definition = names.outline, names.definition
        self._names = names
        self.referrers = cache(self._find_referrers)
        self.holders = cache(self._find_holders)
        self.folders = cache(lambda file: set(PurePath(file).parents))
        self._home = cache(self._find_home)
        self._mentions = cache(lambda file: _Mentions(self.outline(file)))

    def targets(self, file: str, references: Iterable[str]) -> Iterator[Symbol]:
        """Yields the definitions that a file's references stand for."""
        for reference in references:
            whole, _, attribute = reference.partition(PART)
            if (target := self._target(file, whole)) and attribute:
                built = self.outline(target.file).built.get(attribute, ())
                yield from self.targets(target.file, (each for each in built if PART not in each))
            elif target:
                yield target

    @cached_property
    def _files_by_word(self) -> dict[str, list[str]]:
        files = defaultdict(list)
        for file, each in self.summaries.items():
            for word in each.words.split():
                files[word].append(file)
        return files

    def _find_referrers(self, symbol: Symbol) -> list[Symbol]:
        if symbol.name == BUILT_BY_NAME:
            definitions = self.outline(symbol.file).definitions.items()
            return [Symbol(symbol.file, name) for name, each in definitions if BUILT_BY_NAME in each.references]
        path = PurePath(symbol.file)
        module = path.parent.name if path.stem == "__init__" else path.stem
        word = module if symbol.name == EVERYTHING else symbol.name
        # A file may import it under another name.
        aliases = (each for file in self._files_by_word.get(word, ()) for each in self._mentions(file).aliases[word])
        found = (
            Symbol(file, name)
            for each in sorted({word, *aliases})
            for file in self._files_by_word.get(each, ())
            for reference, names in self._mentions(file).references[each].items()
            if self._target(file, reference) == symbol
            for name in names
        )
        return [each for each in dict.fromkeys(found) if each != symbol]

    def _target(self, file: str, reference: str) -> Symbol | None:
        if reference.startswith("?"):
            return Symbol("", reference[1:])
        if reference == BUILT_BY_NAME:
            return Symbol(file, BUILT_BY_NAME)
        resolved = self._names.resolve(file, reference.removesuffix("+"))
        subclasses = reference[len(reference.rstrip("+")) :]
        return resolved and resolved.symbol._replace(name=resolved.symbol.name + subclasses)

    def _find_holders(self, symbol: Symbol) -> list[Symbol]:
        """Returns what may build or contain an instance, so that evidence for it is evidence for this too."""
        if symbol.name == CLASSES:
            builders = self._files_by_word.get(BUILT_BY_NAME, ())
            return [Symbol(file, BUILT_BY_NAME) for file in builders if self.governs(symbol.file, file)]
        definition = self.definition(symbol._replace(name=symbol.name.removesuffix("+")))
        holders = [self._target(symbol.file, f"{base}+") for base in definition.bases]
        if symbol.name.endswith("+"):
            return list(filter(None, holders))
        holders += self.referrers(symbol)
        if definition.is_callable:
            holders += [symbol._replace(name=f"{symbol.name}+"), Symbol("", symbol.name)]
            packages = (str(folder / "__init__.py") for folder in PurePath(symbol.file).parents[:2])
            holders += [Symbol(file, EVERYTHING) for file in (symbol.file, *packages) if file in self.summaries]
            holders += (table for each in definition.registries for table in self._tables(symbol.file, each))
        return list(filter(None, holders))

    def _tables(self, file: str, decorator: str) -> Iterator[Symbol]:
        """Yields the registry that a decorator belongs to, and the variables that it keeps its entries in."""
        if registry := self._target(file, decorator):
            yield registry
            own = (each for each in self.definition(registry).references if each.startswith("@"))
            for table in filter(None, (self._target(registry.file, each) for each in own)):
                if not self.definition(table).is_callable:
                    yield table

    def governs(self, source: str, file: str) -> bool:
        """Returns False for a config of one program and the code of another, each in a folder of its own."""
        theirs, ours = self._home(source), self._home(file)
        is_library = any(str(folder / "__init__.py") in self.summaries for folder in (theirs, ours))
        return is_library or ours in self.folders(source) or theirs in self.folders(file)

    def _find_home(self, file: str) -> PurePath:
        """Returns the nearest folder around a file that has Python code in it."""
        folders = PurePath(file).parents
        return next((folder for folder in folders if folder in self._code_folders), folders[-1])

    @cached_property
    def _code_folders(self) -> set[PurePath]:
        return {PurePath(file).parent for file in self.summaries if file.endswith(".py")}
