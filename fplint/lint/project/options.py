"""Finds the options that a Python file offers for half precision: flags, fields, parameters and tests of a value."""

import ast
from collections.abc import Iterable

from fplint.lint.project.definitions import PythonFile, assigned_targets
from fplint.lint.project.settings import Setting, setting
from fplint.lint.project.variables import Scope

FRAMEWORK_OPTIONS = ("precision", "mixed_precision", "fp16", "bf16")
_FRAMEWORKS = ("Trainer", "Fabric", "Accelerator")


def keyword_value(call: ast.Call, *names: str) -> ast.expr | None:
    return next((each.value for each in call.keywords if each.arg in names), None)


def constants(node: ast.expr | None) -> list[ast.Constant]:
    """Returns a constant, or those of a list, of `a if c else b` or of `Literal[...]`."""
    node = node.slice if isinstance(node, ast.Subscript) else node
    options = [node.body, node.orelse] if isinstance(node, ast.IfExp) else getattr(node, "elts", [node])
    return [each for each in options if isinstance(each, ast.Constant)]


def last_name(node: ast.AST) -> str:
    """Returns the last name of `args.precision`, `config["precision"]` or `config.get("precision")`."""
    if isinstance(node, ast.Subscript | ast.Call):
        keys = constants(node.slice if isinstance(node, ast.Subscript) else next(iter(node.args), None))
        return str(keys[0].value) if keys else ""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


class OptionFinder:
    """The finder is shown a file's statements and expressions in order, and collects the settings in them."""

    def __init__(self, file: PythonFile) -> None:
        self._file = file
        self._found: list[Setting] = []
        self.is_pinned = False  # see `Use.is_pinned`

    def settings(self) -> tuple[Setting, ...]:
        """Returns the first of each kind."""
        distinct = {(each.key, each.dtype, each.mode, each.is_local): each for each in reversed(self._found)}
        is_script = "__main__" in self._file.text
        return tuple(each._replace(is_of_script=is_script) for each in reversed(distinct.values()))

    def function(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        for parameter in (*node.args.args, *node.args.kwonlyargs):
            self._offer(parameter.arg, constants(parameter.annotation))

    def assignment(self, node: ast.Assign | ast.AnnAssign, scope: Scope) -> None:
        target = assigned_targets(node)[0]
        if scope.cls is scope or not scope.parent:  # a field or a global
            self._offer(last_name(target), constants(node.value) + constants(getattr(node, "annotation", None)))
        elif isinstance(node, ast.Assign) and not isinstance(target, ast.Name):  # as in `config.dtype = "float16"`
            self._offer(last_name(target), constants(node.value))

    def comparison(self, node: ast.Compare) -> None:
        if isinstance(node.ops[0], ast.Eq | ast.In):
            tested = [each for each in constants(node.comparators[0]) if each.value is not True]
            self._offer(last_name(node.left), tested, is_local=True)

    def call(self, call: ast.Call) -> None:
        flags = [each for argument in call.args for each in constants(argument) if str(each.value).startswith("--")]
        if flags:  # of a command line
            key, action = str(flags[0].value), constants(keyword_value(call, "action"))
            self._offer(key, constants(keyword_value(call, "default")) + constants(keyword_value(call, "choices")))
            if keyword_value(call, "is_flag") or (action and action[0].value == "store_true"):
                self._found += filter(None, [setting(key, True, self._file.span(flags[0]))])
        for each in call.keywords:
            if each.arg in FRAMEWORK_OPTIONS:
                self._offer(each.arg, constants(each.value))
            if each.arg in ("precision", "mixed_precision") and last_name(call.func) in _FRAMEWORKS:
                self.is_pinned |= isinstance(each.value, ast.Constant) and each.value.value is not None

    def _offer(self, key: str, values: Iterable[ast.Constant], is_local: bool = False) -> None:
        for value in values:
            if found := setting(key, value.value, self._file.span(value)):
                self._found.append(found._replace(is_local=is_local))
