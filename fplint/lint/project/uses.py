"""Finds where a Python file puts models into half precision, and completes its outline with that."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from fplint.lint.project.definitions import FUNCTIONS, PythonFile, dotted
from fplint.lint.project.neighbours import Mode
from fplint.lint.project.options import FRAMEWORK_OPTIONS, OptionFinder, constants, keyword_value, last_name
from fplint.lint.project.outline import ANY_OPTION, BODY, PART, Outline, References, Use
from fplint.lint.project.settings import setting
from fplint.lint.project.variables import LOADERS, ModelSources, Scope, Variables, arguments, main_call
from fplint.lint.symbolic.dtypes import BFLOAT16, FLOAT16, spelled_half

# Only statements that match are walked, since walking all costs more than parsing.
_MAY_MATTER = re.compile(
    r"16|half|amp\b|autocast|precision|dtype|\.(?:to|type|fit|prepare|setup|initialize)(?:_mod\w+)?\(|Trainer|Lightning"
    r"|\.float\(\)$"
)
_MODULE_METHODS = r"\.(?:(?:named_)?(?:parameters|modules)|eval|train|(?:load_)?state_dict|generate|forward)\("
_TENSOR_METHODS = r"\.(?:shape\b|ndim\b|(?:size|dim|view|reshape|unsqueeze)\()"
_SHORTHANDS = {"half": FLOAT16, "bfloat16": BFLOAT16}
_MAX_USES = 200  # in one file


def outline_python(text: str, *, with_uses: bool = True) -> Outline:
    """Returns an empty outline for a file that does not parse."""
    try:
        file = PythonFile(text)
        return _UseFinder(file).complete(file.outline()) if with_uses else file.outline()
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Outline()


class _UseFinder:
    def __init__(self, file: PythonFile) -> None:
        self.file = file
        self.variables = Variables(file)
        self.options = OptionFinder(file)
        self.uses: list[Use] = []
        self._dead_rows: set[int] = set()  # under an `if` that is always false

    def complete(self, outline: Outline) -> Outline:
        for scope in self.variables.scopes:
            for statement in scope.statements:
                self._statement(statement, scope)
        uses = (each._replace(is_pinned=each.is_framework and self.options.is_pinned) for each in self.uses[:_MAX_USES])
        return outline._replace(
            uses=tuple(uses),
            settings=self.options.settings(),
            built=_references(self._built()),
            passed=_references(self._passed()),
        )

    def _built(self) -> dict[str, ModelSources]:
        """Returns what may have built each attribute of `self`, and each variable that holds a module."""
        built: defaultdict[str, ModelSources] = defaultdict(ModelSources)
        for scope in self.variables.scopes:
            for name, values in scope.values.items():
                for value, at in values:
                    if isinstance(value, ast.Call) and (name.startswith("self.") or self._is_a_module(name)):
                        self.variables.models(value, at, built[name.removeprefix("self.")])
        return built

    def _passed(self) -> dict[str, ModelSources]:
        """Returns what may have built the arguments of each call into another file."""
        passed: defaultdict[str, ModelSources] = defaultdict(ModelSources)
        for scope in self.variables.scopes:
            for call in filter(None, map(main_call, scope.statements)):
                if self._is_first_party(call.func):
                    for slot, argument in arguments(call):
                        references = self.variables.models(argument, scope).references
                        for key in (slot, last_name(call.func)):
                            passed[key].references |= references
        return passed

    def _is_first_party(self, callee: ast.expr) -> bool:
        """Returns whether a function, or a method of an object, may be another file's."""
        owner = dotted(callee).partition(".")[0]
        if owner in self.file.imports or (self.file.stars and isinstance(callee, ast.Name)):
            return bool(self.file.reference(owner))
        return isinstance(callee, ast.Attribute) and re.search("train|fit|run", callee.attr) is not None

    def _statement(self, statement: ast.AST, scope: Scope) -> None:
        if isinstance(statement, ast.With):
            for item in statement.items:
                self._region(item.context_expr, statement.body, scope)
        elif isinstance(statement, ast.If) and self.variables.is_false(statement.test, scope):
            self._dead_rows.update(range(statement.body[0].lineno, (statement.body[-1].end_lineno or 0) + 1))
        elif isinstance(statement, FUNCTIONS):
            for decorator in statement.decorator_list:
                self._region(decorator, statement.body, scope.methods[statement.name])
                self._expression(decorator, scope)
            self.options.function(statement)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            self.options.assignment(statement, scope)
        if expression := getattr(statement, "value", None) or getattr(statement, "test", None):
            self._expression(expression, scope, is_statement=isinstance(statement, ast.Expr))

    def _expression(self, expression: ast.expr, scope: Scope, is_statement: bool = False) -> None:
        if not _MAY_MATTER.search("".join(self.file.lines[expression.lineno - 1 : expression.end_lineno])):
            return
        for node in ast.walk(expression):
            if isinstance(node, ast.Compare):
                self.options.comparison(node)
            elif isinstance(node, ast.Call):
                self.options.call(node)
                self._call(node, scope, is_statement and node is expression)

    def _call(self, call: ast.Call, scope: Scope, is_statement: bool) -> None:
        """Notes a call that loads a model in a dtype, casts it or a part of it, or hands it to a framework."""
        name = last_name(call.func)
        receiver = call.func.value if isinstance(call.func, ast.Attribute) else None
        dtype = keyword_value(call, "dtype", "torch_dtype")
        if dtype and (name in LOADERS or (name[:1].isupper() and self.file.reference(dotted(call.func)))):
            self._add(Mode.LOAD, *self._dtypes([dtype], scope), self.variables.models(call, scope), call, scope)
        elif receiver and (name == "float" or (name == "to" and any(map(self._is_float32, (dtype, *call.args))))):
            parts = self.variables.models(receiver, scope).references if is_statement else ()
            self._exempt(Mode.CAST, ModelSources({each: None for each in parts if PART in each}), call, scope)
        elif receiver and name in (*_SHORTHANDS, "to", "type"):
            given = [dtype] if dtype else [each for each in call.args if "device" not in dotted(each)][-1:]
            dtypes, options = ((_SHORTHANDS[name],), ()) if name in _SHORTHANDS else self._dtypes(given, scope)
            models = self.variables.models(receiver, scope) if dtypes or options else ModelSources()
            is_class = any(re.search(r"(^|[.@])[A-Z]\w*\+?$", each) for each in models.references)
            if is_statement or self._is_a_module(dotted(receiver)) or (is_class and not self._is_a_tensor(receiver)):
                self._add(Mode.CAST, dtypes, options, models, call, scope)
        elif framework := self._framework(call, name, receiver):
            first = keyword_value(call, "model", "model_class") or next(iter(call.args), call)
            given = [first, *(each for each in call.args[1:] if self._is_a_module(dotted(each)))]
            models = self.variables.models(ast.Tuple(given), scope)
            self._add(framework[0], (), framework[1], models, call, scope, is_framework=True)

    def _framework(self, call: ast.Call, name: str, receiver: ast.expr | None) -> tuple[Mode, tuple[str, ...]] | None:
        """Returns what a framework that is handed a model does unless it is told otherwise, and its options."""
        if name == "initialize" and receiver and self.file.imports.get(dotted(receiver)) == "deepspeed":
            return Mode.CAST, ("fp16", "bf16")
        is_hugging_face = self.file.imports.get(name, "").startswith(("transformers.", "trl."))
        if name.endswith("Trainer") and (keyword_value(call, "model") or (call.args and is_hugging_face)):
            return Mode.AUTOCAST, FRAMEWORK_OPTIONS
        if receiver and name in ("prepare", "prepare_model") and "accelerat" in self.file.text:
            return Mode.AUTOCAST, ("mixed_precision", "fp16", "bf16")
        is_lightning = (receiver and name in ("fit", "setup", "setup_module")) or name == "LightningCLI"
        if is_lightning and re.search("ightning|fabric", self.file.text):
            return Mode.AUTOCAST, ("precision",)
        return None

    def _is_a_module(self, name: str) -> bool:
        """Returns whether the file uses the variable as only a module is used."""
        return name == "self" or name in self._modules

    def _is_a_tensor(self, node: ast.expr) -> bool:
        return dotted(node) in self._tensors

    @cached_property
    def _modules(self) -> set[str]:
        return self._followed_by(_MODULE_METHODS)

    @cached_property
    def _tensors(self) -> set[str]:
        return self._followed_by(_TENSOR_METHODS)

    def _followed_by(self, pattern: str) -> set[str]:
        """Returns the dotted names that the pattern follows, anywhere in the file."""
        lines = filter(re.compile(pattern).search, self.file.lines)
        return {name for line in lines for name in re.findall(rf"(?<![\w.])([\w.]+){pattern}", line)}

    def _dtypes(self, expressions: list[ast.expr], scope: Scope) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the half dtypes that the expressions may be, and the names of options that they may come from."""
        parts = [part for each in expressions for part in self.variables.parts(each, scope)]
        literals = [each.attr for each in parts if isinstance(each, ast.Attribute) and self._is_torch(each.value)]
        literals += [each.value for each in parts if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        read = (each for each in parts if not (isinstance(each, ast.Attribute) and self._is_a_tensor(each.value)))
        names = [last_name(each).lstrip("_").lower() for each in read]
        options = [name for name in names if setting(name, "bf16", (0, 0, 0, 0))]
        return tuple(dict.fromkeys(filter(None, map(spelled_half, literals)))), tuple(dict.fromkeys(options))

    def _is_torch(self, node: ast.expr) -> bool:
        return self.file.imports.get(dotted(node)) == "torch"

    def _is_float32(self, node: ast.expr | None) -> bool:
        return isinstance(node, ast.Attribute) and node.attr in ("float", "float32") and self._is_torch(node.value)

    def _is_off(self, manager: ast.expr, scope: Scope) -> bool:
        """Returns whether it is `autocast(enabled=False)`."""
        if not isinstance(manager, ast.Call) or "autocast" not in last_name(manager.func):
            return False
        return any(self.variables.is_false(each, scope) for each in (keyword_value(manager, "enabled"), *manager.args))

    def _region(self, manager: ast.expr, body: list[ast.stmt], scope: Scope) -> None:
        """Notes the models that run under a context manager or a decorator, if it is an autocast."""
        parts = list(self.variables.parts(manager, scope)) if "utocast" in self.file.text else []
        named = [each for each in parts if isinstance(each, ast.Attribute | ast.Name) and self._is_autocast(each)]
        if not named:
            return
        # The call with the most arguments sets it up, be it to autocast itself or to `partial`.
        calls = [each for each in parts if isinstance(each, ast.Call) and {each.func, *each.args[:1]} & {*named}]
        call = max(calls, key=lambda each: len(each.args) + len(each.keywords), default=ast.Call(manager, [], []))
        if self._is_off(call, scope):
            self._exempt(Mode.AUTOCAST, self._called(body, scope), manager, scope)
            return
        options_given = (*call.args, keyword_value(call, "enabled"), keyword_value(call, "device_type"))
        flags = [each.value for given in options_given for each in constants(given)]
        if False in flags:
            return
        is_torch = self.file.imports.get(dotted(named[-1]).partition(".")[0], "").startswith("torch")
        given = [each for each in (keyword_value(call, "dtype"), *call.args[1:2]) if each and each not in named][:1]
        dtypes: tuple[str, ...]
        options: tuple[str, ...]
        if is_torch and not given and not any(each.arg is None for each in call.keywords):
            dtypes, options = (BFLOAT16 if "cpu" in flags else FLOAT16,), ()
        else:
            dtypes, options = self._dtypes(given or [call], scope)
            is_fixed = is_torch and given and self._is_torch(getattr(given[0], "value", given[0]))
            options += () if is_fixed or dtypes else (ANY_OPTION,)
        self._add(Mode.AUTOCAST, dtypes, options, self._called(body, scope), manager, scope)

    def _is_autocast(self, node: ast.Attribute | ast.Name) -> bool:
        """Returns whether it is torch's autocast, or a wrapper that is named after it and does not switch it off."""
        name = last_name(node).lower()
        return "autocast" in name and not re.search("disabl|no_|without|off|exclude|dtype|enable|maybe", name)

    def _called(
        self, body: Iterable[ast.AST], scope: Scope, found: ModelSources | None = None, depth: int = 3
    ) -> ModelSources:
        """Returns the models that these statements run."""
        found = found or ModelSources()
        for call in _calls(body, lambda manager: self._is_off(manager, scope)):
            callee, name = call.func, dotted(call.func)
            owner = callee.value if isinstance(callee, ast.Attribute) else callee
            if function := self.variables.function(callee, scope):
                if depth:
                    inner = (each for each in function.statements if not hasattr(each, "body"))
                    self._called(inner, function, found, depth - 1)
            elif isinstance(callee, ast.Call) or name == "self" or any(self.variables.values_of(name, scope)):
                self.variables.models(callee, scope, found)
            elif self._is_a_module(dotted(owner)) or self._is_built(owner, scope):
                self.variables.models(owner, scope, found)
            elif reference := self.file.reference(name):
                found.references[reference] = None
                for argument in (*call.args, *(each.value for each in call.keywords)):
                    if self._is_a_module(dotted(argument)):
                        self.variables.models(argument, scope, found)
        return found

    def _is_built(self, owner: ast.expr, scope: Scope) -> bool:
        is_imported = dotted(owner).partition(".")[0] in self.file.imports
        return not is_imported and bool(self.variables.models(owner, scope).references)

    def _add(
        self,
        mode: Mode,
        dtypes: tuple[str, ...],
        options: tuple[str, ...],
        models: ModelSources,
        at: ast.expr,
        scope: Scope,
        is_framework: bool = False,
    ) -> None:
        if (dtypes or options) and (models.references or models.parameters):
            self._keep(self._use(mode, models, at, scope, is_framework)._replace(dtypes=dtypes, options=options))

    def _exempt(self, mode: Mode, models: ModelSources, at: ast.expr, scope: Scope) -> None:
        """Notes that these models are kept in float32."""
        if models.references:
            self._keep(self._use(mode, models, at, scope, is_framework=False))

    def _keep(self, use: Use) -> None:
        if use.span[0] not in self._dead_rows:
            self.uses.append(use)

    def _use(self, mode: Mode, models: ModelSources, at: ast.expr, scope: Scope, is_framework: bool) -> Use:
        targets = tuple(models.references), tuple(models.parameters)
        trains = is_framework or self._trains
        is_in_script = scope.within[0] == BODY or "__main__" in self.file.text
        return Use(mode, (), (), *targets, scope.within[:2], self.file.span(at), is_framework, trains, is_in_script)

    @cached_property
    def _trains(self) -> bool:
        return any(each in self.file.text for each in ("backward(", "optimizer", "Trainer", "loss"))


def _references(models: dict[str, ModelSources]) -> dict[str, References]:
    return {name: tuple(each.references) for name, each in models.items() if each.references}


def _calls(statements: Iterable[ast.AST], is_off: Callable[[ast.expr], bool]) -> Iterator[ast.Call]:
    """Yields the calls in these statements, other than those under a region of their own that autocast is off in."""
    pending = list(statements)
    while pending:
        node = pending.pop()
        managers = [each.context_expr for each in node.items] if isinstance(node, ast.With) else []
        if not any(map(is_off, managers)):
            pending += ast.iter_child_nodes(node)
        if isinstance(node, ast.Call):
            yield node
