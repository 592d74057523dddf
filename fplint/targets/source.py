"""Read what a Python file offers from its syntax, before any of it runs."""

import ast
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fplint.domain.errors import FplintError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_TRAINING_FUNCTION = re.compile(r"(train|fit)(_(model|loop|net|(one_)?epoch))?")
_LIBRARIES = ("torch", "nn", "np", "numpy", "plt", "matplotlib")
_SETUP = re.compile(r"print|eval|train|to|cuda|apply|append|update|(add|load|register|set|seed)\w*")
_DECLARATIONS = (*_DEFINITIONS, ast.Import, ast.ImportFrom)


def last_name(node: ast.expr) -> str:
    """Return the last part of a dotted name: `Linear` for `torch.nn.Linear`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def calls_in(node: ast.AST) -> Iterator[ast.Call]:
    return (inner for inner in ast.walk(node) if isinstance(inner, ast.Call))


def names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in names_in(node.test) and "__main__" in ast.unparse(node.test)


@dataclass(frozen=True)
class Source:
    path: Path
    tree: ast.Module

    @classmethod
    def read(cls, path: Path) -> "Source":
        try:
            return cls(path, ast.parse(path.read_bytes(), str(path)))
        except OSError as error:
            raise FplintError(f"cannot read {path}: {error.strerror}") from error
        except SyntaxError as error:
            place = f"{path}:{error.lineno or 1}:{max(error.offset or 1, 1)}"
            raise FplintError(f"{place}: syntax error: {error.msg}. Fix the file so that Python can run it") from error
        except (ValueError, RecursionError, MemoryError) as error:
            raise FplintError(f"cannot parse {path}: {error}") from error

    @cached_property
    def definitions(self) -> dict[str, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]:
        return {node.name: node for node in _at_import(self.tree.body) if isinstance(node, _DEFINITIONS)}

    def binds(self, name: str) -> bool:
        """Return whether importing the file defines, assigns or imports the name."""
        for node in _at_import(self.tree.body):
            if isinstance(node, ast.Import | ast.ImportFrom) and name in [a.asname or a.name for a in node.names]:
                return True
            if isinstance(node, ast.Assign) and any(name in names_in(target) for target in node.targets):
                return True
        return name in self.definitions

    @cached_property
    def model_class_names(self) -> list[str]:
        """Return the classes that have a `forward` and that no other class uses."""
        classes = [node for node in self.definitions.values() if isinstance(node, ast.ClassDef)]
        used = {name for node in classes for name in names_in(node) - {node.name}}
        names = [node.name for node in classes if any(getattr(member, "name", "") == "forward" for member in node.body)]
        return [name for name in names if name not in used] or names

    @property
    def offers_model(self) -> bool:
        """Return whether the file has a `get_model()` or a `Model` to be taken as it is.

        Training scripts use those names too. One that has no `get_inputs()` is run, for its batches and its loss.
        """
        if self.trains and not self.binds("get_inputs"):
            return False
        found: ast.stmt | None = self.definitions.get("get_model") or self.definitions.get("Model")
        if isinstance(found, ast.ClassDef):
            found = next((member for member in found.body if getattr(member, "name", "") == "__init__"), None)
        arguments = found.args if isinstance(found, ast.FunctionDef) else None
        needs_arguments = arguments and len([a for a in arguments.args if a.arg != "self"]) > len(arguments.defaults)
        return (self.binds("get_model") or self.binds("Model")) and (self.binds("get_inputs") or not needs_arguments)

    @cached_property
    def is_script(self) -> bool:
        """Return whether running the file may call a model."""
        return any(
            is_main_guard(node) or (not isinstance(node, _DECLARATIONS) and self._does_work(node))
            for node in self.tree.body
        )

    @cached_property
    def trains(self) -> bool:
        return any(self._trains(node) for node in self.tree.body if not isinstance(node, _DECLARATIONS))

    def without_training(self) -> ast.Module:
        """Return what to run to import the file: from where it starts to train, only its definitions and imports.

        A `get_model()` that comes after the training is there to return the trained model, so then all of it runs.
        """
        body = self.tree.body
        runs = [not (isinstance(node, _DECLARATIONS) or is_main_guard(node)) and self._trains(node) for node in body]
        start = runs.index(True) if any(runs) else len(body)
        if self.definitions.get("get_model") in body[start:]:
            return self.tree
        return ast.Module([*body[:start], *(node for node in body[start:] if isinstance(node, _DECLARATIONS))], [])

    def _does_work(self, node: ast.stmt) -> bool:
        """Return whether the statement uses what the file has made, or calls something for its effect."""
        made = {
            name
            for other in _at_import(self.tree.body)
            if isinstance(other, ast.Assign) and any(calls_in(other.value))
            for target in other.targets
            for name in names_in(target)
        }
        functions = {name for name, found in self.definitions.items() if not isinstance(found, ast.ClassDef)}
        for inner in _at_import([node]):
            if isinstance(inner, (*_DEFINITIONS, ast.If, ast.Try)):
                continue
            for call in calls_in(inner):
                callee = call.func.id if isinstance(call.func, ast.Name) else ""
                if callee in made or last_name(call.func) in ("forward", "generate", "predict", "evaluate"):
                    return True
                if callee in functions and not isinstance(inner, ast.Assign):
                    return True
            if isinstance(inner, ast.For | ast.While) and names_in(inner) & made:
                return True
            if isinstance(inner, ast.Expr) and isinstance(inner.value, ast.Call) and not _is_setup(inner.value):
                return True
        return self._trains(node)

    def _trains(self, node: ast.AST, seen: frozenset[str] = frozenset()) -> bool:
        """Return whether the statement reaches `backward()`, `fit(...)` or a trainer's `train()`."""
        if isinstance(node, _DEFINITIONS) and not seen:
            return False
        if isinstance(node, ast.If | ast.Try):
            return any(self._trains(child, seen) for child in ast.iter_child_nodes(node))
        if any(map(self._starts_training, calls_in(node))):
            return True
        # A function that is passed on, as a closure or to `spawn`, is taken to run.
        used = (part for call in calls_in(node) for part in (call.func, *call.args))
        names = {part.id for part in used if isinstance(part, ast.Name)}
        functions = [self.definitions[name] for name in sorted(names - seen) if name in self.definitions]
        return any(self._trains(found, seen | names) for found in functions if not isinstance(found, ast.ClassDef))

    def _starts_training(self, call: ast.Call) -> bool:
        name = last_name(call.func)
        if isinstance(call.func, ast.Name):  # A training loop that another file defines.
            return name not in self.definitions and bool(_TRAINING_FUNCTION.fullmatch(name))
        # `model.train()` only sets a mode, and most things that are fitted are scalers.
        owner = ast.unparse(call.func.value) if isinstance(call.func, ast.Attribute) else ""
        return name == "backward" or (
            name in ("fit", "train") and (owner in self._trainers or "trainer" in owner.lower())
        )

    @cached_property
    def _trainers(self) -> set[str]:
        assignments = (node for node in ast.walk(self.tree) if isinstance(node, ast.Assign))
        calls = ((node.targets[0], node.value) for node in assignments if isinstance(node.value, ast.Call))
        return {
            ast.unparse(target) for target, call in calls if re.search("Trainer|Solver|Learner", ast.unparse(call.func))
        }


def _is_setup(call: ast.Call) -> bool:
    root = ast.unparse(call.func).partition(".")[0]
    return root in (*sys.stdlib_module_names, *_LIBRARIES) or bool(_SETUP.fullmatch(last_name(call.func)))


def _at_import(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the top-level statements, including those under `if`, `try` and `with`."""
    for node in body:
        if is_main_guard(node):
            continue
        yield node
        if isinstance(node, ast.If | ast.Try | ast.With):
            handlers = [inner for handler in getattr(node, "handlers", ()) for inner in handler.body]
            yield from _at_import([*node.body, *handlers, *getattr(node, "orelse", ())])
