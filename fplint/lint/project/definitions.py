"""Lists a Python file's imports and top-level definitions, and what each of those refers to."""

import ast
import builtins
import keyword
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from fplint.domain.files import with_line_feeds
from fplint.lint.project.neighbours import FlatSpan
from fplint.lint.project.outline import BODY, BUILT_BY_NAME, Definition, Outline
from fplint.lint.project.settings import HALF_WORDS
from fplint.lint.source import code_only

NOT_FIRST_PARTY = sys.stdlib_module_names | {"torch", "numpy", "builtins"}
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*FUNCTIONS, ast.ClassDef)

_NEVER_IMPORTED = frozenset({"", "self", *keyword.kwlist, *vars(builtins)})
_NAME = re.compile(r"(?<![\w.])[^\W\d]\w*(?:\.\w+)*")
# These name a class or a registry without building anything.
_TYPE_TEST = re.compile(r"is(?:instance|subclass)\((?:[^()]++|\([^()]*+\))*+\)")
_REGISTRATION = re.compile(r"@[\w.]*(?i:regist)[\w.]*")
_BUILD_BY_NAME = {"import_module", "__import__", "instantiate", "locate", "load_hyperpyyaml", "LightningCLI"}
_CLASS_NAME = re.compile(r"""["']([A-Z]\w*[a-z]\w*)["']""")


def dotted(node: ast.expr) -> str:
    """Returns `a.b.c` as text, or "" for any other expression."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def assigned_targets(statement: ast.AST) -> list[ast.expr]:
    if isinstance(statement, ast.AnnAssign):
        return [statement.target]
    return statement.targets if isinstance(statement, ast.Assign) else []


def inner_statements(statement: ast.AST) -> list[ast.AST]:
    if not hasattr(statement, "body"):
        return getattr(statement, "cases", [])
    return [each for field in ("body", "orelse", "handlers", "finalbody") for each in getattr(statement, field, ())]


class PythonFile:
    """Raises `SyntaxError`, `ValueError`, `RecursionError` or `MemoryError` for text that Python cannot parse."""

    def __init__(self, text: str) -> None:
        self.text = with_line_feeds(text)
        with warnings.catch_warnings(action="ignore"):
            self.tree = ast.parse(self.text)
        self.lines = self.text.split("\n")
        self.imports: dict[str, str] = {}
        self.stars: list[str] = []
        # Each binding is a top-level statement, and the statement in it that binds the name.
        self.bindings: defaultdict[str, list[tuple[ast.stmt, ast.AST]]] = defaultdict(list)
        for statement in self.tree.body:
            self._bind(statement, statement, is_top=True)

    def _bind(self, top: ast.stmt, node: ast.AST, is_top: bool) -> None:
        if isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node)
            return
        if is_top and isinstance(node, _DEFINITIONS):
            self.bindings[node.name].append((top, node))
            is_top = False
        elif is_top:
            if node is top:
                self.bindings[BODY].append((top, node))
            for name in self._changed_by(node):
                self.bindings[name].append((top, node))
            is_top = not (isinstance(node, ast.If) and dotted(getattr(node.test, "left", node.test)) == "__name__")
        for inner in inner_statements(node):
            self._bind(top, inner, is_top)

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                package = alias.name.partition(".")[0]
                self.imports[alias.asname or package] = alias.name if alias.asname else package
                continue
            module = "." * node.level + (node.module or "")
            if alias.name == "*":
                self.stars.append(module)
            else:
                self.imports[alias.asname or alias.name] = f"{module}{'.' if node.module else ''}{alias.name}"

    def _changed_by(self, node: ast.AST) -> Iterator[str]:
        """Yields the variables that a statement assigns, and the tables that it adds to."""
        call = node.value.func if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else None
        if isinstance(call, ast.Attribute) and re.match("regist|update$|append$", call.attr):
            yield from {dotted(call.value)} & self.bindings.keys()
        for target in assigned_targets(node):
            for each in getattr(target, "elts", [target]):
                if isinstance(variable := each.value if isinstance(each, ast.Subscript) else each, ast.Name):
                    yield variable.id

    def span(self, node: ast.expr | ast.stmt) -> FlatSpan:
        def column(row: int, offset: int) -> int:
            return len(self.lines[row - 1].encode(errors="replace")[:offset].decode(errors="ignore")) + 1

        last = node.end_lineno or node.lineno
        return node.lineno, column(node.lineno, node.col_offset), last, column(last, node.end_col_offset or 0)

    def reference(self, name: str) -> str:
        """Returns a dotted name as an outline refers to it, or "" if it cannot be first-party."""
        first, dot, rest = name.partition(".")
        if first in self.bindings:
            return f"@{name}"
        if name.rpartition(".")[2] in _BUILD_BY_NAME:
            return BUILT_BY_NAME
        if imported := self.imports.get(first):
            return "" if imported.partition(".")[0] in NOT_FIRST_PARTY else imported + dot + rest
        return f"@{name}" if self.stars and first not in _NEVER_IMPORTED else ""

    def references(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(self.reference, names))))

    @cached_property
    def _code(self) -> list[str]:
        return code_only(self.text).split("\n")

    def outline(self) -> Outline:
        definitions = {name: self._definition(name, bound) for name, bound in self.bindings.items()}
        return Outline(definitions, self.imports, tuple(self.stars))

    def _definition(self, name: str, bound: list[tuple[ast.stmt, ast.AST]]) -> Definition:
        nodes = [node for _, node in bound]
        own_rows = [_rows(node) for node in nodes]
        code = _between(self._code, own_rows)
        references = self.references(dict.fromkeys(_NAME.findall(_REGISTRATION.sub("", _TYPE_TEST.sub("", code)))))
        last = nodes[-1]
        if not isinstance(last, _DEFINITIONS) and name not in (BODY, "__all__"):  # a table of models, perhaps
            references += tuple(
                dict.fromkeys(f"?{each}" for each in _CLASS_NAME.findall(_between(self.lines, own_rows)))
            )
        decorators = [dotted(getattr(each, "func", each)) for each in getattr(last, "decorator_list", ())]
        members = last.body if isinstance(last, ast.ClassDef) else []
        return Definition(
            tuple(dict.fromkeys(_rows(top) for top, _ in bound)),
            references,
            self.references(map(dotted, getattr(last, "bases", ()))),
            self.references(each for each in decorators if "regist" in each.lower()),
            isinstance(last, _DEFINITIONS),
            any(isinstance(member, FUNCTIONS) and member.name == "forward" for member in members),
            any(each in code for each in HALF_WORDS),
        )


def _rows(node: ast.AST) -> tuple[int, int]:
    first = min(getattr(each, "lineno", 1) for each in (node, *getattr(node, "decorator_list", ())))
    return first, getattr(node, "end_lineno", first)


def _between(lines: list[str], rows: Iterable[tuple[int, int]]) -> str:
    return "\n".join("\n".join(lines[first - 1 : last]) for first, last in rows)
