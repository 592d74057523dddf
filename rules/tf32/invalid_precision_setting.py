"""A TF32 flag or value is set that torch does not have.

## What it does

Finds a literal that a precision flag does not accept, a TF32 flag set on the wrong object, and an assignment to
`torch.set_float32_matmul_precision` in place of a call. A default that a condition keeps from reaching the flag, such
as `""` behind `if mode:`, is left alone.

## Why it matters

Most of these fail silently. `"low"` and `"HIGH"` only warn, and `torch.backends.cuda.allow_tf32 = True` makes a new
attribute that nothing reads.

## Example

```python
import torch

torch.backends.cuda.allow_tf32 = True  # FP102
result = torch.get_float32_matmul_precision()
```

## Use instead

```python
import torch

torch.backends.cuda.matmul.allow_tf32 = True
result = torch.get_float32_matmul_precision()
```

## Fix safety

Unsafe: the setting starts to take effect. Offered where it is clear which flag or value was meant.
"""

from collections.abc import Iterator

from fplint.lint import Program, Rule, Value, Violation, rewrites
from fplint.lint.query.tf32 import LEGACY_FLAGS, NEW_FLAGS
from fplint.lint.stubs.flags import PRECISION
from fplint.lint.symbolic.events import FlagWrite
from fplint.lint.symbolic.values import Const

_MEANT = {"allow_tf32": "backends.cuda.matmul.allow_tf32", "fp32_precision": "backends.cuda.matmul.fp32_precision"}


def check(program: Program) -> Iterator[Violation]:
    for write in program.events(FlagWrite):
        flag, value = write.flag, write.value
        name, allowed = flag.rpartition(".")[2], _allowed_values(flag)
        target, written = rewrites.assigned(write)
        if allowed is not None:
            for each in value.args if value.op == "either" else [value]:
                if not _is_overridden(write, each):
                    yield from _bad_literal(write, each, allowed)
        elif name.endswith("float32_matmul_precision") and (value.text is not None or flag != f"torch.{name}"):
            change = rewrites.replace(write.node, "{torch}.set_float32_matmul_precision({0})", written)
            yield _no_effect(write, flag, "call torch.set_float32_matmul_precision(...)", change)
        elif name in _MEANT:
            meant = _MEANT[name].replace("cuda.matmul", "cudnn") if "cudnn" in flag else _MEANT[name]
            yield _no_effect(write, flag, f"set torch.{meant}", rewrites.replace(target, f"{{torch}}.{meant}"))


def _is_overridden(write: Value, value: Value) -> bool:
    """Returns whether the value is a default, and the write is in a branch that the defaults do not reach."""
    if not isinstance(value, Const) or not value.default:
        return False
    return write.context.guard is not None or write.context.path.get(value) == (not value.value)


def _allowed_values(flag: str) -> tuple[object, ...] | None:
    """Returns what a flag accepts, or None if torch has no such flag."""
    if flag == PRECISION:
        return ("highest", "high", "medium")
    if flag in NEW_FLAGS:
        return ("ieee", "tf32", "none", *(("bf16",) if NEW_FLAGS[flag].startswith(("all", "mkldnn")) else ()))
    return (True, False) if flag in (*LEGACY_FLAGS, "torch.backends.mkldnn.allow_tf32") else None


def _no_effect(write: Value, flag: str, advice: str, change: rewrites.Change | None) -> Violation:
    return Violation(
        write, f"assigning to {flag} sets no flag of torch's", advice, fix=rewrites.rewrite(advice, change)
    )


def _bad_literal(write: Value, value: Value, allowed: tuple[object, ...]) -> Iterator[Violation]:
    given = value.text if value.text is not None else value.number
    if given is None or any(given == each and type(given) is type(each) for each in allowed):
        return
    meant = next((each for each in allowed if str(each).lower() == str(given).strip().lower()), None)
    written = rewrites.argument(write, 0, "precision") or rewrites.assigned(write)[1]
    spelled = f'"{meant}"' if isinstance(meant, str) else str(meant)
    change = rewrites.replace(written, spelled) if meant is not None and written is value.node else None
    yield Violation(
        write,
        f"{given!r} is not a value of this setting, so the precision stays as it was",
        f"choose from {', '.join(map(repr, allowed))}",
        causes={"given": value} if written is not value.node else {},
        fix=rewrites.rewrite(f"write {spelled}", change),
    )


RULE = Rule("FP102", "invalid-precision-setting", __doc__, check)
