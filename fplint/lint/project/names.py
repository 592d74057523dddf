"""Follows a reference through imports and re-exports to the file that defines it."""

from collections.abc import Callable
from typing import NamedTuple

from fplint.lint.project.definitions import NOT_FIRST_PARTY
from fplint.lint.project.neighbours import Symbol
from fplint.lint.project.outline import Definition, Outline

EVERYTHING = "*"  # the name of a symbol that is a whole module
_MAX_HOPS = 12


class Resolved(NamedTuple):
    symbol: Symbol
    attributes: tuple[str, ...]  # what the reference goes on to


class Names:
    def __init__(self, module: Callable[[str, str], str | None], outline: Callable[[str], Outline]) -> None:
        self._module = module
        self.outline = outline
        self._known: dict[tuple[str, str], Resolved | None] = {}

    def resolve(self, file: str, reference: str, hops: int = _MAX_HOPS) -> Resolved | None:
        if (file, reference) not in self._known and hops:
            self._known[file, reference] = None  # which ends a cycle of imports
            self._known[file, reference] = self._resolve(file, reference, hops - 1)
        return self._known.get((file, reference))

    def definition(self, symbol: Symbol) -> Definition:
        return self.outline(symbol.file).definitions.get(symbol.name) or Definition()

    def _resolve(self, file: str, reference: str, hops: int) -> Resolved | None:
        if reference.startswith("@"):
            return self._in_file(file, reference[1:], hops)
        parts = reference.lstrip(".").split(".")
        dots = reference[: len(reference) - len(reference.lstrip("."))]
        if not dots and parts[0] in NOT_FIRST_PARTY:
            return None
        for count in range(len(parts), -1 if dots else 0, -1):
            if (module := self._module(file, dots + ".".join(parts[:count]))) is None:
                continue
            rest = ".".join(parts[count:])
            if rest not in ("", "__dict__"):
                return self._in_file(module, rest, hops)
            # `package.build` is most often the function `build` of build.py, which the package re-exports.
            name = parts[-1] if parts[-1] in self.outline(module).definitions else EVERYTHING
            return Resolved(Symbol(module, name), ())
        return None

    def _in_file(self, file: str, name: str, hops: int) -> Resolved | None:
        outline = self.outline(file)
        first, dot, rest = name.partition(".")
        if first in outline.definitions:
            return Resolved(Symbol(file, first), tuple(rest.split(".")) if rest else ())
        if first in outline.imports:
            return self.resolve(file, outline.imports[first] + dot + rest, hops)
        modules = filter(None, (self._module(file, star) for star in reversed(outline.stars)))
        return next(filter(None, (self.resolve(module, f"@{name}", hops) for module in modules)), None)
