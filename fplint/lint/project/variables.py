"""Traces a variable to the expressions that are assigned to it, in whatever order and under whatever condition."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from fplint.lint.project.definitions import FUNCTIONS, PythonFile, assigned_targets, dotted, inner_statements
from fplint.lint.project.outline import BODY, PART

LOADERS = ("from_pretrained", "from_config", "from_single_file", "load_from_checkpoint")
_RETURN_SELF = {"to", "cuda", "cpu", "eval", "train", "half", "bfloat16", "float", "requires_grad_", "type", "to_empty"}
_WRAPPER = re.compile(r"(prepare|setup|unwrap)(_model|_module)?|compile|deepcopy|\w*Parallel|DDP|FSDP|get_peft_model")
_BUILDER = r"self\.\w*(build|create|make|init|load|get\w*(model|net|module|backbone|coder))\w*"
_MAX_TRACED = 60  # expressions, for one variable


@dataclass(eq=False)
class Scope:
    """A scope is the file's body, a function, or a class, which holds the attributes of `self`."""

    within: tuple[str, ...]  # the names of the definitions around it, and its own
    parent: "Scope | None" = None
    cls: "Scope | None" = None
    values: defaultdict[str, list[tuple[ast.expr, "Scope"]]] = field(default_factory=lambda: defaultdict(list))
    parameters: dict[str, ast.expr | None] = field(default_factory=dict)  # with their annotations
    statements: list[ast.AST] = field(default_factory=list)
    methods: dict[str, "Scope"] = field(default_factory=dict)

    def slots(self, parameter: str) -> list[str]:
        """Returns the keys that `arguments` may give a parameter of this function, such as `train:0`."""
        names = [each for each in self.parameters if each not in ("self", "cls")]
        callee = self.within[0] if self.within[-1] == "__init__" else self.within[-1]
        return [f"{callee}:{parameter}", f"{callee}:{names.index(parameter)}"] if parameter in names else []


def arguments(call: ast.Call) -> Iterator[tuple[str, ast.expr]]:
    """Yields each argument under the callee's last name, and its position or its keyword."""
    positional = takewhile(lambda each: not isinstance(each, ast.Starred), call.args)
    for slot, value in (*enumerate(positional), *((each.arg, each.value) for each in call.keywords)):
        yield f"{dotted(call.func).rpartition('.')[2]}:{slot}", value


def main_call(statement: ast.AST) -> ast.Call | None:
    """Returns the call that a statement makes, assigns, returns or enters."""
    call = statement.items[0].context_expr if isinstance(statement, ast.With) else getattr(statement, "value", None)
    return call if isinstance(call, ast.Call) else None


@dataclass
class ModelSources:
    """These are the classes and functions that may have built a value, and the parameters that may have brought it."""

    references: dict[str, None] = field(default_factory=dict)
    parameters: dict[str, None] = field(default_factory=dict)  # by name, and by slot


class Variables:
    def __init__(self, file: PythonFile) -> None:
        self.file = file
        self.scopes = [Scope((BODY,))]
        self._anywhere: defaultdict[str, list[tuple[ast.expr, Scope]]] = defaultdict(list)
        self._given: defaultdict[str, list[tuple[ast.expr, Scope]]] = defaultdict(list)  # by this file's own calls
        self._called: set[str] = set()
        self._unpacked: set[str] = set()
        for statement in file.tree.body:
            self._visit(statement, self.scopes[0])

    def _visit(self, node: ast.AST, scope: Scope) -> None:
        scope.statements.append(node)
        if (call := main_call(node)) and dotted(call.func) in self.file.bindings:
            if all(each.arg for each in call.keywords):  # `**options` may hold any argument
                self._called.add(dotted(call.func))
            for slot, value in arguments(call):
                self._given[slot].append((value, scope))
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            scope = self._enter(node, scope)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in assigned_targets(node):
                self._assign(target, node.value, scope)
        elif isinstance(node, ast.Return) and node.value:
            scope.values["<result>"].append((node.value, scope))
        for inner in inner_statements(node):
            self._visit(inner, scope)

    def _enter(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, outer: Scope) -> Scope:
        scope = Scope((*outer.within, node.name) if outer.parent else (node.name,), outer, outer.cls)
        self.scopes.append(scope)
        outer.methods[node.name] = scope
        if isinstance(node, ast.ClassDef):
            scope.cls = scope
            return scope
        arguments = node.args
        positional = [*arguments.posonlyargs, *arguments.args]
        scope.parameters = {each.arg: each.annotation for each in (*positional, *arguments.kwonlyargs)}
        defaults = zip(reversed(positional), reversed(arguments.defaults), strict=False)
        for parameter, default in (*defaults, *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)):
            if default:
                scope.values[parameter.arg].append((default, scope))
        return scope

    def _assign(self, target: ast.expr, value: ast.expr, scope: Scope) -> None:
        if isinstance(target, ast.Tuple):
            # In `a, b = prepare(a, b)`, each keeps its place.
            parts = value.args if isinstance(value, ast.Call) and _wraps(value) else getattr(value, "elts", [])
            self._unpacked.update(map(dotted, target.elts))
            for index, each in enumerate(target.elts):
                self._assign(each, parts[index] if len(parts) == len(target.elts) else value, scope)
        elif name := dotted(target):
            owner = scope.cls if name.startswith("self.") and scope.cls else scope
            owner.values[name].append((value, scope))
            self._anywhere[name.removeprefix("self.")].append((value, scope))

    def values_of(self, name: str, scope: Scope) -> tuple[list[tuple[ast.expr, Scope]], bool]:
        """Returns what is assigned to a variable, and whether a caller may give it instead."""
        owner = _owner(name, scope)
        if owner is None and not (name.startswith("self.") and name.count(".") == 1):
            return [], False
        values = owner.values.get(name, []) if owner else []
        if owner and name not in owner.parameters:
            return values, False
        if owner:
            given = [each for slot in owner.slots(name) for each in self._given.get(slot, ())]
            if given or owner.within[-1] in self._called:
                return values + given, True
        # People pass a model on under the name that it has.
        others = [each for each in self._anywhere.get(name.removeprefix("self."), ()) if each[1] is not owner]
        return values + others, True

    def is_false(self, node: ast.expr | None, scope: Scope) -> bool:
        """Returns whether it is `False`, or a variable that is never anything else."""
        if not isinstance(node, ast.Name):
            return isinstance(node, ast.Constant) and node.value is False
        values = [each for each, _ in self._anywhere.get(node.id, ())]
        is_constant = values and all(isinstance(each, ast.Constant) and each.value is False for each in values)
        return bool(is_constant) and not self.values_of(node.id, scope)[1]

    def parts(self, expression: ast.expr, scope: Scope) -> Iterator[ast.AST]:
        """Yields every piece of syntax that the value may be made from, other than conditions."""
        pending: list[tuple[ast.AST, Scope]] = [(expression, scope)]
        seen: set[ast.AST] = set()
        while pending and len(seen) < 10 * _MAX_TRACED:
            node, scope = pending.pop()
            if node in seen or isinstance(node, ast.Compare):
                continue
            seen.add(node)
            yield node
            if isinstance(node, ast.expr) and (name := dotted(node)):
                pending += self.values_of(name, scope)[0]
            elif isinstance(node, ast.IfExp):
                pending += [(node.body, scope), (node.orelse, scope)]
            else:
                pending += [(child, scope) for child in ast.iter_child_nodes(node)]
            if isinstance(node, ast.Call) and (callee := self.function(node.func, scope)):
                pending += callee.values.get("<result>", ())

    def function(self, callee: ast.expr, scope: Scope) -> Scope | None:
        """Returns the method or function of this file that is called by this name."""
        owner, _, name = dotted(callee).rpartition(".")
        home = {"self": scope.cls, "": self.scopes[0]}.get(owner)
        found = home.methods.get(name) if home else None
        return found if found and found.cls is not found else None

    def models(
        self, expression: ast.expr, scope: Scope, found: ModelSources | None = None, depth: int = 1
    ) -> ModelSources:
        """Returns what may have built the expression's value, added to `found` if that is given."""
        found = found or ModelSources()
        pending, seen = [(expression, scope)], set[ast.expr]()
        while pending and len(seen) < _MAX_TRACED:
            node, scope = pending.pop()
            if node not in seen:
                seen.add(node)
                pending += self._step(node, scope, found, depth)
        found.references.pop("", None)
        return found

    def _step(self, node: ast.expr, scope: Scope, found: ModelSources, depth: int) -> list[tuple[ast.expr, Scope]]:
        """Notes what built the value, or returns the expressions to go on with."""
        if isinstance(node, ast.Call):
            return self._call(node, scope, found)
        if isinstance(node, ast.IfExp):
            return [(node.body, scope), (node.orelse, scope)]
        if isinstance(node, ast.Tuple | ast.List):
            return [(each, scope) for each in node.elts]
        if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr == "module"):
            return [(node.value, scope)]
        name = dotted(node)
        if name in ("self", "cls") and scope.cls:
            found.references[f"@{scope.cls.within[0]}+"] = None
            return []
        values, is_given = self.values_of(name, scope)
        owner = _owner(name, scope)
        if is_given:
            slots = owner.slots(name) if owner else []
            found.parameters.update(dict.fromkeys([name.removeprefix("self."), *slots]))
            found.references[self.file.reference(dotted(scope.parameters.get(name) or node))] = None
        elif not values and isinstance(node, ast.Attribute) and self.values_of(dotted(node.value), scope)[0]:
            wholes = self.models(node.value, scope, depth=depth - 1).references if depth else ()
            found.references.update((f"{each}{PART}{node.attr}", None) for each in wholes)
        elif not values or (owner is self.scopes[0] and name not in self._unpacked):
            found.references[self.file.reference(name)] = None
        return values

    def _call(self, call: ast.Call, scope: Scope, found: ModelSources) -> list[tuple[ast.expr, Scope]]:
        callee = call.func
        if isinstance(callee, ast.Attribute) and callee.attr in _RETURN_SELF:
            return [(callee.value, scope)]
        if _wraps(call):
            return [(each, scope) for each in call.args[:1] or [each.value for each in call.keywords[:1]]]
        function = self.function(callee, scope)
        if function and "<result>" in function.values:
            return function.values["<result>"]
        if re.fullmatch(_BUILDER, dotted(callee)) and scope.cls:
            return [(ast.Name("self"), scope)]  # a subclass or a base class builds it
        if isinstance(callee, ast.Subscript | ast.Call):  # a class from a table, unless it is one of a model's layers
            is_instance = dotted(getattr(callee, "func", callee)).rpartition(".")[2][:1].isupper()
            is_attribute = isinstance(callee, ast.Call) and list(map(dotted, callee.args[:1])) == ["self"]
            if is_instance or is_attribute or dotted(getattr(callee, "value", callee)).partition(".")[0] == "self":
                return []
            return [(each, scope) for each in (callee, *getattr(callee, "args", [])[:1])]
        owner, _, last = (name := dotted(callee)).rpartition(".")
        loads = last in LOADERS
        values, _ = self.values_of(owner if loads else name, scope)
        if values or (owner if loads else name) == "cls":
            # A variable that is called holds a class if it was looked up, and otherwise a model, which returns data.
            return [(value, at) for value, at in values or [(ast.Name("cls"), scope)] if loads or _looks_up(value)]
        if name and not (owner and self.values_of(name.partition(".")[0], scope)[0] and last not in ("get", "build")):
            reference = self.file.reference(owner if loads else name)
            found.references[f"{reference}+" if loads and reference else reference] = None
        return [(call.args[0], scope)] if name == "getattr" and call.args else []


def _owner(name: str, scope: Scope) -> Scope | None:
    owner = scope.cls if name.startswith("self.") else scope
    while owner and name not in owner.values and name not in owner.parameters:
        owner = owner.parent
    return owner


def _wraps(call: ast.Call) -> bool:
    return _WRAPPER.fullmatch(dotted(call.func).rpartition(".")[2]) is not None


def _looks_up(value: ast.expr) -> bool:
    """Returns whether the expression may give a class, and not an instance."""
    if not isinstance(value, ast.Call):
        return True
    return re.search(r"^get(attr)?$|class|cls|entrypoint", dotted(value.func).rpartition(".")[2]) is not None
