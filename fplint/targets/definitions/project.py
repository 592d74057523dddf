"""Find the arguments that a project builds its model with, by reading the files around it and running none."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice

from fplint.domain.errors import FplintError
from fplint.targets.source import Source, calls_in, last_name

_MOST_FILES, _MOST_BYTES = 60, 300_000


@dataclass(frozen=True)
class Project:
    source: Source
    data_size: str | None = None  # stands for `len(vocabulary)` and the like, which otherwise have no value

    @cached_property
    def _files(self) -> list[Source]:
        """Return the model's file, then its neighbours, training scripts first."""
        own = self.source.path.absolute()
        found = [self.source]
        paths = islice(chain(own.parent.glob("*.py"), own.parent.parent.glob("*.py")), _MOST_FILES)
        for path in sorted(paths, key=lambda path: (not path.stem.startswith(("train", "main")), path)):
            with suppress(FplintError, OSError):
                if path != own and path.is_file() and path.stat().st_size < _MOST_BYTES:
                    found.append(Source.read(path))
        return found

    @cached_property
    def _users(self) -> list[Source]:
        return [file for file in self._files if file is self.source or _imports(file, self.source.path.stem)]

    def calls_of(self, name: str) -> Iterator[tuple[Source, ast.Call]]:
        """Yield the places where the file, or one that imports it, calls this class."""
        for file in self._users:
            yield from ((file, call) for call in calls_in(file.tree) if last_name(call.func) == name)

    def builds_elsewhere(self, name: str) -> bool:
        return any(file is not self.source for file, _ in self.calls_of(name))

    def value(self, node: ast.expr, file: Source, depth: int = 0) -> str | None:
        """Return the expression as source that holds in the model's file, if all of it can be traced to constants."""
        if depth > 6:
            return None
        if isinstance(node, ast.Constant):
            return repr(node.value)
        if _measures_data(node):
            return self.data_size
        if isinstance(node, ast.Name) and file is self.source and node.id in file.definitions:
            return node.id
        if isinstance(node, ast.Attribute) and ast.unparse(node).startswith(("nn.", "torch.", "F.")):
            return ast.unparse(node)
        if isinstance(node, ast.Name):
            imported = [other for other in self._files if _imports(file, other.path.stem)]
            return self.setting(node.id, [file, *imported], depth)
        if isinstance(node, ast.Attribute):
            return self.setting(node.attr, [file, *self._files], depth)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and type(node.slice.value) is str:
            return self.setting(node.slice.value, [file, *self._files], depth)
        if isinstance(node, ast.List | ast.Tuple | ast.BinOp | ast.UnaryOp):
            return self._composed(node, file, depth)
        return None

    def _composed(self, node: ast.expr, file: Source, depth: int) -> str | None:
        def traced(part: object) -> object:
            if isinstance(part, list):
                return list(map(traced, part))
            if isinstance(part, ast.expr):
                return ast.parse(self.value(part, file, depth + 1) or "?", mode="eval").body
            return part

        try:
            return ast.unparse(type(node)(**{field: traced(part) for field, part in ast.iter_fields(node)}))  # type: ignore[arg-type]
        except SyntaxError:
            return None

    def setting(self, name: str, files: list[Source] | None = None, depth: int = 0) -> str | None:
        """Return the first constant that is given this name: by assignment, as an option's default, or in a dict."""
        for file in files or self._files:
            nodes = _settings(file.tree).get(name, [])
            placeholders = (None, "None", "0") if len(nodes) > 1 else (None, "None")  # A count starts at 0.
            for node in nodes:
                if (value := self.value(node, file, depth + 1)) not in placeholders:
                    return value
        return None


def _measures_data(node: ast.expr) -> bool:
    inner = node.func if isinstance(node, ast.Call) else node.value if isinstance(node, ast.Subscript) else None
    return inner is not None and last_name(inner) in ("len", "shape", "size", "max", "nunique", "get_vocab_size")


def _imports(file: Source, stem: str) -> bool:
    for node in ast.walk(file.tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            if any(stem in name.split(".") for name in names):
                return True
    return False


@lru_cache(maxsize=_MOST_FILES + 1)
def _settings(tree: ast.Module) -> dict[str, list[ast.expr]]:
    found: dict[str, list[ast.expr]] = {}
    for node in ast.walk(tree):
        for name, value in _named_values(node):
            found.setdefault(name, []).append(value)
    return found


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(map(last_name, target.elts), node.value.elts, strict=False)
            yield last_name(target), node.value
    elif isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        yield from ((str(key.value), value) for key, value in pairs if isinstance(key, ast.Constant))
    elif isinstance(node, ast.arguments):
        yield from zip((arg.arg for arg in reversed(node.args)), reversed(node.defaults), strict=False)
    elif isinstance(node, ast.Call) and last_name(node.func) in ("add_argument", "option"):
        options = {keyword.arg: keyword.value for keyword in node.keywords}
        action = getattr(options.get("action"), "value", None)
        default = options.get("default", ast.Constant({"store_true": False, "store_false": True}.get(str(action))))
        for flag in (*node.args, options.get("dest")):
            if isinstance(flag, ast.Constant):
                yield str(flag.value).lstrip("-").replace("-", "_"), default
