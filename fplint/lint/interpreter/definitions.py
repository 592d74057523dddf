"""Runs imports and the definitions of functions and classes."""

import libcst as cst
from libcst.helpers import get_full_name_for_node

from fplint.lint.stubs.dispatch import role_of_base
from fplint.lint.symbolic.callables import Binding, LexicalScope, UserClass, UserFunction
from fplint.lint.symbolic.machine import Frame, ImportUse, Machine
from fplint.lint.symbolic.values import Const, Obj, Ref, Slots, Value

_BINDINGS: dict[str, Binding] = {
    "builtins.staticmethod": "staticmethod",
    "builtins.classmethod": "classmethod",
    "builtins.property": "property",
    "functools.cached_property": "property",
}


def run_import(m: Machine, node: cst.Import) -> None:
    for alias in node.names:
        name = get_full_name_for_node(alias.name) or ""
        package = name.partition(".")[0]
        imported = Ref(name if alias.asname else package, m.frame.scope.file.name)
        m.assign(alias.asname.name if alias.asname else cst.Name(package), imported)


def run_import_from(m: Machine, node: cst.ImportFrom) -> None:
    if isinstance(node.names, cst.ImportStar):
        return
    name = (get_full_name_for_node(node.module) or "") if node.module else ""
    module = Ref("." * len(node.relative) + name, m.frame.scope.file.name)
    for alias in node.names:
        if isinstance(alias.name, cst.Name):
            m.assign(
                alias.asname.name if alias.asname else alias.name, m.attribute(module, alias.name.value, m.site(alias))
            )


def _enclosing(m: Machine) -> LexicalScope:
    """Returns the scope that a function defined here can see, which is never a class's body."""
    scope = m.frame.scope
    while scope.is_class and scope.parent:
        scope = scope.parent
    return scope


def define_function(m: Machine, node: cst.FunctionDef) -> None:
    decorators = tuple(m.value(decorator.decorator) for decorator in node.decorators)
    function = UserFunction(node.name.value, node, _enclosing(m), m.context.root, decorators)
    m.definitions[node] = function
    for decorator, syntax in zip(decorators, node.decorators, strict=True):
        if isinstance(decorator, Ref):
            function.binding = _BINDINGS.get(decorator.name, function.binding)
        if isinstance(syntax.decorator, cst.Attribute) and syntax.decorator.attr.value in ("setter", "deleter"):
            return
    m.assign(node.name, function)


def define_lambda(m: Machine, node: cst.Lambda) -> Value:
    function = m.definitions[node] = UserFunction("<lambda>", node, _enclosing(m), m.context.root)
    return function


def define_class(m: Machine, node: cst.ClassDef) -> None:
    cls = UserClass(node.name.value, Slots(m.tick()), [], [], [], m.context.root)
    cls.method_order.append(cls)
    for base in (m.value(argument.value) for argument in node.bases):
        if isinstance(base, Ref) and not role_of_base(base.name):
            base = m.follow(base, ImportUse.BASE) or base
        if isinstance(base, UserClass):
            cls.method_order += (ancestor for ancestor in base.method_order if ancestor not in cls.method_order)
            cls.external_bases += base.external_bases
            cls.fields += base.fields
        else:
            cls.external_bases.append(base.name if isinstance(base, Ref) else "")
    outer, m.frame = m.frame, Frame(m.frame.scope.child(cls.slots, is_class=True))
    m.execute(node.body.body)
    m.frame = outer
    for name, member in cls.slots.items():
        if isinstance(member, UserFunction):
            member.cls = member.cls or cls
        elif isinstance(member, Const):
            cls.slots[name] = m.option(str(name), member.as_default())
        elif isinstance(member, Obj) and member.kind == "field":
            cls.slots[name] = m.option(str(name), member.slots["default"])
    cls.fields += (name for name in _annotated_names(node) if name not in cls.fields)
    m.definitions[node], cls.site = cls, m.site(node)
    m.assign(node.name, cls)


def _annotated_names(node: cst.ClassDef) -> list[str]:
    lines = (line.body if isinstance(line, cst.SimpleStatementLine) else [line] for line in node.body.body)
    return [
        statement.target.value
        for line in lines
        for statement in line
        if isinstance(statement, cst.AnnAssign) and isinstance(statement.target, cst.Name)
    ]
