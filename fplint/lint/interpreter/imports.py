"""Follows imports into other first-party files. Only the definitions that are used get parsed and run."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from fplint.domain.files import with_line_feeds
from fplint.lint.project.names import EVERYTHING, Names, Resolved
from fplint.lint.project.neighbours import Neighbours, Symbol
from fplint.lint.project.outline import Outline
from fplint.lint.project.uses import outline_python
from fplint.lint.source import SourceError, SourceFile, parse
from fplint.lint.stubs import modules
from fplint.lint.symbolic.callables import LexicalScope, Partial, UserClass, UserFunction
from fplint.lint.symbolic.context import Context, Root
from fplint.lint.symbolic.machine import Frame, ImportUse, Machine
from fplint.lint.symbolic.values import Const, DType, Ref, Slots, Value, named_dtype

MAX_LINES = 5000  # of other files, in one run


@lru_cache(maxsize=512)
def _outline(text: str) -> Outline:
    return outline_python(text, with_uses=False)


@lru_cache(maxsize=64)
def _parse_part(path: str, text: str, rows_above: int) -> SourceFile | None:
    try:
        file = parse(text, path)
    except SourceError:
        return None
    return SourceFile(path, file.text, file.module, rows_above)


class Linker:
    """The linker decides which imports are worth following. `subject` is the file that is being checked."""

    def __init__(self, subject: SourceFile, neighbours: Neighbours, wanted: Collection[Symbol] = ()) -> None:
        self.subject = subject
        self.neighbours = neighbours
        self.names = Names(neighbours.module, self.outline)
        self.definition = self.names.definition
        self._wanted = wanted

    def _text(self, path: str) -> str:
        return self.subject.text if path == self.subject.name else self.neighbours.text(path) or ""

    def outline(self, path: str) -> Outline:
        return _outline(self._text(path))

    def part(self, symbol: Symbol) -> SourceFile | None:
        """Returns the statements that define a name, with empty lines in place of what is between them."""
        definition = self.definition(symbol)
        if not 0 < definition.length <= MAX_LINES:
            return None
        lines, (start, _) = with_line_feeds(self._text(symbol.file)).split("\n"), definition.rows[0]
        kept = {row: lines[row - 1] for first, last in definition.rows for row in range(first, last + 1)}
        text = "".join(f"{kept.get(row, '')}\n" for row in range(start, max(kept) + 1))
        return _parse_part(symbol.file, text, start - 1)

    def target(self, m: Machine, imported: Ref, use: ImportUse, args: Sequence[Value]) -> Resolved | None:
        """Returns the definition if it leads to the subject, or half precision or training may pass through it."""
        if m.scenario and not self._wanted and use is not ImportUse.NUMBER:
            return None  # following imports in a scenario would make it many times slower
        found = self.names.resolve(imported.importer, imported.name)
        if found is None or found.symbol.name == EVERYTHING:
            return None
        symbol = found.symbol
        if use is ImportUse.NUMBER:
            return None if self.definition(symbol).is_callable else found
        if use is ImportUse.BASE or symbol.file == self.subject.name or symbol in self._wanted:
            return found
        if use is ImportUse.CALL and any(_matters(m, each) for each in args):
            return found
        return found if not m.scenario and self._may_give_half(symbol) else None

    def _may_give_half(self, symbol: Symbol) -> bool:
        definition = self.definition(symbol)
        own = (each[1:].partition(".")[0] for each in definition.references if each.startswith("@"))
        return definition.mentions_half or any(self.definition(Symbol(symbol.file, name)).mentions_half for name in own)


def _matters(m: Machine, value: Value) -> bool:
    """Returns whether it is an optimizer, a scaler, a half dtype or a half model."""
    if value.role in ("optimizer", "scaler"):
        return True
    module = modules.as_module(value)
    precision = modules.weights_of(m, module) if module else named_dtype(value)
    return precision is not None and precision.is_half and precision.seed is None


class ImportedFiles:
    """These are the other files that one run has loaded something from."""

    def __init__(self, m: Machine, linker: Linker) -> None:
        self._m = m
        self._linker = linker
        self._scopes = {m.globals.file.name: m.globals}
        self._lines_left = MAX_LINES

    def follow(self, imported: Ref, use: ImportUse, args: Sequence[Value]) -> Value | None:
        found = self._linker.target(self._m, imported, use, args)
        value = found and self._global(found.symbol)
        if found is None or value is None:
            return None
        for name in found.attributes:
            value = self._m.attribute(self._m.resolve(value), name, None)
        kinds = {ImportUse.DTYPE: DType, ImportUse.NUMBER: Const}.get(use, UserClass | UserFunction | Partial)
        return value if isinstance(self._m.resolve(value), kinds) else None

    def _global(self, symbol: Symbol) -> Value | None:
        subject = self._linker.subject
        if symbol.file not in self._scopes:
            stub = SourceFile(symbol.file, "", subject.module)
            scope = self._scopes[symbol.file] = LexicalScope(stub, Slots(0), None)
            if symbol.file == subject.name:  # findings and fixes need its own tree
                self._run(subject, scope)
        scope = self._scopes[symbol.file]
        return scope.slots.get(symbol.name) or self.load(scope, symbol.name)

    def load(self, scope: LexicalScope, name: str) -> Value | None:
        path = scope.file.name
        if path == self._linker.subject.name:
            return None
        outline = self._linker.outline(path)
        if name in outline.imports and name not in outline.definitions:
            module, _, member = outline.imports[name].rpartition(".")
            if not module.strip("."):
                return Ref(outline.imports[name], path)
            return self._m.attribute(Ref(module, path), member, None)
        found = self._linker.names.resolve(path, f"@{name}")
        if found is None or found.symbol != (path, name):
            return found and self._global(found.symbol)
        self._lines_left -= outline.definitions[name].length
        scope.slots[name] = self._m.unknown()  # for a definition that refers to itself as it runs
        if self._lines_left >= 0 and (part := self._linker.part(found.symbol)):
            self._run(part, scope)
        return scope.slots[name]

    def _run(self, file: SourceFile, module: LexicalScope) -> None:
        """Runs top-level statements as an import does. They leave nothing in the trace, and no branch undoes them."""
        m = self._m
        frame, context = m.frame, m.context
        scope = LexicalScope(file, Slots(m.tick()), module)
        m.frame, m.context = Frame(scope), Context(Root(m.clock, superseded=True), {})
        m.execute(file.module.body)
        m.frame, m.context = frame, context
        module.slots.update(scope.slots)
