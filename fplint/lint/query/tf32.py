"""Finds the reads and writes of torch's TF32 flags, and their order."""

from collections.abc import Iterator
from typing import NamedTuple

from fplint.lint.query.patterns import library_function
from fplint.lint.query.program import Program
from fplint.lint.stubs.flags import CUDNN_TF32, MATMUL_TF32, PRECISION
from fplint.lint.stubs.table import CONVOLUTIONS, MATMULS
from fplint.lint.symbolic import events
from fplint.lint.symbolic.values import Const, Value

LEGACY_FLAGS = {PRECISION: "matmul", MATMUL_TF32: "matmul", CUDNN_TF32: "cudnn"}
# These map each `fp32_precision` to what it governs.
NEW_FLAGS = {
    "torch.backends.fp32_precision": "all",
    "torch.backends.cuda.matmul.fp32_precision": "matmul",
    **{f"torch.backends.{scope}.fp32_precision": scope for scope in ("cudnn", "cudnn.conv", "cudnn.rnn", "mkldnn")},
    **{f"torch.backends.mkldnn.{op}.fp32_precision": f"mkldnn.{op}" for op in ("matmul", "conv", "rnn")},
}


class FlagAccess(NamedTuple):
    """The code writes or reads a TF32 flag."""

    at: Value
    flag: str
    scope: str  # "all", "matmul", "cudnn" or narrower
    is_legacy: bool
    value: Value | None  # None for a read

    @property
    def tf32(self) -> bool | None:
        """Returns whether it switches TF32 on, if it is a literal."""
        if not isinstance(self.value, Const) or self.value.default:
            return None
        if self.flag == PRECISION:
            return {"highest": False, "high": True, "medium": True}.get(self.value.value)
        if self.is_legacy:
            return self.value.value if isinstance(self.value.value, bool) else None
        return {"ieee": False, "tf32": True}.get(self.value.value)

    def covers(self, other: "FlagAccess") -> bool:
        """Returns whether this flag governs all that the other one does."""
        return self.scope == "all" or other.scope.startswith(self.scope)

    def __str__(self) -> str:
        name = self.flag.removeprefix("torch.").removesuffix("()")
        if not isinstance(self.value, Const):
            return name.replace("set_", "get_") if self.value is None else name
        value = f'"{self.value.value}"' if self.value.text is not None else self.value.value
        return f"{name}({value})" if self.flag == PRECISION else f"{name} = {value}"


def flag_accesses(program: Program) -> list[FlagAccess]:
    found = []
    for event in program.events(events.FlagRead, events.FlagWrite):
        if scope := LEGACY_FLAGS.get(event.flag) or NEW_FLAGS.get(event.flag):
            value = event.value if isinstance(event, events.FlagWrite) else None
            found.append(FlagAccess(event, event.flag, scope, event.flag in LEGACY_FLAGS, value))
    return found


def access_pairs(program: Program) -> Iterator[tuple[FlagAccess, FlagAccess]]:
    """Yields each write, with each later setting on its path, up to the next write of the same flag."""
    found = flag_accesses(program)
    for index, first in enumerate(found):
        if first.value is None:
            continue
        for second in found[index + 1 : index + 32]:
            a, b = first.at.context, second.at.context
            if (a.root is b.root or (a.call is None and not a.in_main)) and a.nests_with(b):
                yield first, second
                if second.flag == first.flag and second.value is not None:
                    break


def disagree(first: FlagAccess, second: FlagAccess) -> bool:
    return first.tf32 is not None and second.tf32 is not None and first.tf32 != second.tf32


def computes_between(program: Program, first: FlagAccess, second: FlagAccess) -> bool:
    work = program.find("forward", "call", events.SkippedCall, events.Yield, *MATMULS, *CONVOLUTIONS, *events.BACKWARDS)
    start, end = sorted((first.at.order, second.at.order))
    return any(start < each.order < end and not _is_bookkeeping(each) for each in work)


def _is_bookkeeping(step: Value) -> bool:
    name = library_function(step)
    return name.startswith(("torch.cuda.", "torch.distributed.", "os.", "random.", "numpy.random.", "logging."))


def is_restored(program: Program, access: FlagAccess) -> bool:
    """Returns whether the file also writes back a value that it read, or sets the flag back after using it."""
    for other in flag_accesses(program):
        if other.value is None or other.scope != access.scope or other.at is access.at:
            continue
        is_saved = isinstance(other.value, events.FlagRead) or other.value.op in ("attribute", "either")
        undoes = other.at.context.call is access.at.context.call and computes_between(program, access, other)
        if is_saved or undoes:
            return True
    return isinstance(access.value, events.FlagRead)
