"""TF32 policy: who sets torch's flags, to what, and in which order."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fplint.lint.query.program import Program
from fplint.lint.query.scaling import BACKWARDS
from fplint.lint.query.scripts import is_entry_point
from fplint.lint.stubs.flags import CUDNN_TF32, MATMUL_TF32, PRECISION
from fplint.lint.stubs.table import CONVOLUTIONS, MATMULS
from fplint.lint.symbolic.values import Const, Obj, Value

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
    work = program.find("forward", "call", "skipped", *MATMULS, *CONVOLUTIONS, *BACKWARDS)
    start, end = sorted((first.at.order, second.at.order))
    return any(start < each.order < end and not _is_bookkeeping(each) for each in work)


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
            writes = (each for each in found if each.is_legacy and each.value and each.scope == legacy.scope)
            if all(each.at.order > second.at.order for each in writes) and new.tf32 is not (legacy.scope == "cudnn"):
                yield first, second


def is_restored(program: Program, setting: Setting) -> bool:
    """Whether the file also writes back a value that it read, or sets the flag back after using it."""
    for other in settings(program):
        if other.value is None or other.scope != setting.scope or other.at is setting.at:
            continue
        is_saved = other.value.op in ("flag.read", "attribute", "either")
        undoes = other.at.context.call is setting.at.context.call and _computes_between(program, setting, other)
        if is_saved or undoes:
            return True
    return setting.value is not None and setting.value.op == "flag.read"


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
