"""TF32 policy: who sets torch's flags, to what, and in which order."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fplint.lint.flow.dtypes import FLOAT32, FLOAT64, HALVES
from fplint.lint.flow.facts.scaling import is_optimizer
from fplint.lint.flow.models.flags import BENCHMARK, CUDNN_TF32, DETERMINISTIC, MATMUL_TF32, PRECISION
from fplint.lint.flow.models.layers import RECURRENT, is_convolutional
from fplint.lint.flow.models.table import CONVOLUTIONS, MATMULS
from fplint.lint.flow.program import Program
from fplint.lint.flow.values import Const, Obj, Value
from fplint.lint.source import code_only, with_line_feeds

_BACKENDS = "torch.backends."
_LEGACY = {PRECISION: "matmul", MATMUL_TF32: "matmul", CUDNN_TF32: "cudnn"}
# What each `fp32_precision` governs.
_NEW = {
    f"{_BACKENDS}{owner}fp32_precision": scope
    for owner, scope in {
        "": "all",
        "cuda.matmul.": "matmul",
        "cudnn.": "cudnn",
        "cudnn.conv.": "cudnn.conv",
        "cudnn.rnn.": "cudnn.rnn",
        **{f"mkldnn.{op}": f"mkldnn.{op}" for op in ("", "matmul.", "conv.", "rnn.")},
    }.items()
}
_CHOOSES_POLICY = re.compile(r"\b(?:set_float32_matmul_precision|allow_tf32|fp32_precision)\b|[(,]\s*tf32\s*=")
_OVERRIDE = re.compile(r"environ.*(?:TF32_OVERRIDE|TF32_CUBLAS_OVERRIDE)")
_IMPORT = re.compile(r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|.*)", re.MULTILINE)
_MOST_MODULES = 200
_TRAINING = ("backward", "scaled.backward", "managed.backward")


class Setting(NamedTuple):
    """A write or a read of a TF32 flag."""

    at: Value
    flag: str
    scope: str  # "all", "matmul", "cudnn" or narrower
    is_legacy: bool
    value: Value | None  # None for a read

    @property
    def tf32(self) -> bool | None:
        """Whether it switches TF32 on, if it is a literal."""
        if not isinstance(self.value, Const) or self.value.default:
            return None
        if self.flag == PRECISION:
            return {"highest": False, "high": True, "medium": True}.get(self.value.value)
        if self.is_legacy:
            return self.value.value if isinstance(self.value.value, bool) else None
        return {"ieee": False, "tf32": True}.get(self.value.value)

    def covers(self, other: "Setting") -> bool:
        return self.scope == "all" or other.scope.startswith(self.scope)

    def __str__(self) -> str:
        name = self.flag.removeprefix("torch.").removesuffix("()")
        if not isinstance(self.value, Const):
            return name.replace("set_", "get_") if self.value is None else name
        value = f'"{self.value.value}"' if self.value.text is not None else self.value.value
        return f"{name}({value})" if self.flag == PRECISION else f"{name} = {value}"


def settings(program: Program) -> list[Setting]:
    found = []
    for event in program.find("flag.write", "flag.read"):
        flag = event.args[0].text or ""
        if scope := _LEGACY.get(flag) or _NEW.get(flag):
            found.append(Setting(event, flag, scope, flag in _LEGACY, event.argument(1)))
    return found


def allowed_values(flag: str) -> tuple[object, ...] | None:
    """What a flag accepts, or None if torch has no such flag."""
    if flag == PRECISION:
        return ("highest", "high", "medium")
    if flag in _NEW:
        return ("ieee", "tf32", "none", *(("bf16",) if _NEW[flag].startswith(("all", "mkldnn")) else ()))
    return (True, False) if flag in (*_LEGACY, f"{_BACKENDS}mkldnn.allow_tf32") else None


def _pairs(program: Program) -> Iterator[tuple[Setting, Setting]]:
    """Each write, with each later setting on its path, up to the next write of the same flag."""
    found = settings(program)
    for index, first in enumerate(found):
        for second in found[index + 1 : index + 32] if first.value is not None else ():
            a, b = first.at.context, second.at.context
            if (a.root is b.root or (a.call is None and not a.in_main)) and (a.implies(b) or b.implies(a)):
                yield first, second
                if second.flag == first.flag and second.value is not None:
                    break


def _disagree(first: Setting, second: Setting) -> bool:
    return first.tf32 is not None and second.tf32 is not None and first.tf32 != second.tf32


def _computes_between(program: Program, first: Setting, second: Setting) -> bool:
    work = program.find("forward", "call", "skipped", *MATMULS, *CONVOLUTIONS, *_TRAINING)
    return any(first.at.order < each.order < second.at.order and not _is_bookkeeping(each) for each in work)


def _is_bookkeeping(step: Value) -> bool:
    name = getattr(step.args[0], "name", "") if step.op == "call" else ""
    return name.startswith(("torch.cuda.", "torch.distributed.", "os.", "random.", "numpy.random.", "logging."))


def contradictions(program: Program) -> Iterator[tuple[Setting, Setting]]:
    for first, second in _pairs(program):
        a, b = first.at.context, second.at.context
        if not _disagree(first, second) or a.root is not b.root or a.path != b.path or not second.covers(first):
            continue
        is_mixed = first.is_legacy != second.is_legacy and second.scope != "all"  # that is FP104's
        if not is_mixed and not _computes_between(program, first, second) and not is_restored(program, second):
            yield first, second


def mixed_apis(program: Program) -> Iterator[tuple[Setting, Setting]]:
    found = settings(program)
    for first, second in _pairs(program):
        new, legacy = (second, first) if first.is_legacy else (first, second)
        if new.is_legacy or not legacy.is_legacy or not (new.covers(legacy) or legacy.covers(new)):
            continue
        if second.value is not None:
            if _disagree(first, second) and second.scope != "all":
                yield first, second
        elif second.is_legacy:
            # The read raises if the legacy flag, which is off for matmuls and on for cuDNN, says otherwise.
            writes = [
                s for s in found if s.is_legacy and s.scope == legacy.scope and s.value and s.at.order < second.at.order
            ]
            if not writes and new.tf32 is not (legacy.scope == "cudnn"):
                yield first, second


def is_restored(program: Program, setting: Setting) -> bool:
    """Whether the file also writes back a value that it read, or sets the flag back after using it."""
    for other in settings(program):
        if other.value is None or other.scope != setting.scope or other.at is setting.at:
            continue
        is_saved = other.value.op in ("flag.read", "attribute", "either")
        undoes = other.at.context.call is setting.at.context.call and _computes_between(
            program, *sorted((setting, other), key=lambda s: s.at.order)
        )
        if is_saved or undoes:
            return True
    return setting.value is not None and setting.value.op == "flag.read"


def is_entry_point(program: Program) -> bool:
    if program.is_notebook or program.has("main"):
        return True
    work = program.find("command_line", "script", "forward", "optimizer", "gpu", "compile", *_TRAINING, *MATMULS)
    return any(each.context.root.order == 0 and each.node is not None for each in work)


def module_method(setting: Setting) -> str | None:
    """`__init__` or `forward`, if one of a module's leads to this setting."""
    call = setting.at.context.call
    while call is not None:
        if call.name in ("__init__", "forward") and isinstance(call.receiver, Obj) and call.receiver.role == "module":
            return call.name
        call = call.caller
    return None


def runs_on_import(program: Program, setting: Setting) -> bool:
    """In a file that others import for what it defines."""
    defines = re.search(r"^(?:class|def) ", program.source, re.MULTILINE)
    return setting.at.context.root.order == 0 and defines is not None and not is_entry_point(program)


def first_gpu_use(program: Program) -> Value | None:
    """Of an entry point that trains or compiles."""
    if program.is_test or not program.has("gpu") or not is_entry_point(program):
        return None

    def reached(*ops: str) -> list[Value]:
        return [each for each in program.find(*ops) if each.context.root.entry]

    steps = [each for each in reached("optimizer.step") if is_optimizer(program, each.args[0])]
    uses = [each for each in reached("gpu") if each.context.doubt is None]
    return uses[0] if uses and (steps or reached("compile", "scaler.step", *_TRAINING)) else None


def runs_in_float32(program: Program) -> bool:
    """Whether the matmuls of training run in float32: some are seen to, or nothing suggests otherwise."""
    if program.has("reduced", "masters") or program.defaults_to_double:
        return False
    work = program.find("forward", "call", *MATMULS, *CONVOLUTIONS)
    usual = [each for each in work if each.context.root.entry and each.context.doubt is None and not _is_optional(each)]
    trained = [each for each in usual if each.context.grad and program.has(*_TRAINING)] or usual
    if any(each.context.autocast.enabled is not False for each in trained):
        return False
    dtypes = {each.dtype for each in (*trained, *program.find("stepped", "left"))}
    return FLOAT32 in dtypes or not dtypes & {*HALVES, FLOAT64}


def _is_optional(step: Value) -> bool:
    """Behind an option that is off by default."""
    return any(isinstance(test, Const) and bool(test.value) != outcome for test, outcome in step.context.path.items())


def chooses_policy(program: Program) -> bool:
    """Whether this file, or a first-party module that it imports, mentions a TF32 flag."""
    return _mentions(program, _CHOOSES_POLICY) or bool(_OVERRIDE.search(program.source))


def considers_benchmark(program: Program) -> bool:
    flags = (BENCHMARK, DETERMINISTIC)
    pattern = re.compile(r"\b(?:benchmark|deterministic)\s*=|use_deterministic_algorithms")
    return any(event.args[0].text in flags for event in program.find("flag.write")) or _mentions(program, pattern)


def _mentions(program: Program, pattern: re.Pattern[str]) -> bool:
    """Other files are only searched: parsing them would cost more than linting this one."""
    pending, seen = [("", program.source)], set()
    for name, source in pending:
        code = code_only(with_line_feeds(source))
        if pattern.search(code):
            return True
        for imported in _imported(name, code):
            if imported not in seen and len(pending) < _MOST_MODULES:
                seen.add(imported)
                if (text := program.imports(imported)) is not None:
                    pending.append((imported, text))
    return False


def _imported(importer: str, code: str) -> Iterator[str]:
    """The modules that this code may import, named as the linted file would name them."""
    for source, names in _IMPORT.findall(code):
        members = [part.split()[0] for part in names.strip("()").split(",") if part.split()]
        if not source:
            yield from (prefix for member in members for prefix in _with_packages(member))
            continue
        for base in _absolute(importer, source):
            yield from _with_packages(base)
            yield from (
                f"{base}{'' if base.endswith('.') else '.'}{member}" for member in members if member.isidentifier()
            )


def _with_packages(name: str) -> Iterator[str]:
    while name.strip("."):
        yield name
        name = name.rpartition(".")[0]


def _absolute(importer: str, name: str) -> list[str]:
    """Both readings of a relative name: the importer may be a module or a package."""
    rest = name.lstrip(".")
    levels = len(name) - len(rest)
    if not importer or not levels:
        return [name]
    dots, parts = importer[: len(importer) - len(importer.lstrip("."))], importer.lstrip(".").split(".")
    kept = [len(parts) - up for up in (levels, levels - 1) if up <= len(parts)]
    return list(filter(None, (dots + ".".join(filter(None, (*parts[:count], rest))) for count in kept)))


def convolution(program: Program, recurrent: bool) -> Value | None:
    """The first convolution, or recurrent layer, that the file builds or runs."""
    for each in program.find("layer", "zoo", *CONVOLUTIONS):
        is_recurrent = isinstance(each, Obj) and each.kind in RECURRENT
        named = " ".join(arg.text or "" for arg in each.args[:2]).lower() if each.op == "zoo" else ""
        if (
            is_convolutional(each)
            or each.op in CONVOLUTIONS
            or (recurrent and is_recurrent)
            or re.search("net|vgg|conv", named)
        ):
            return each
    return None
