"""Reads and writes of torch's process-wide flags."""

import libcst as cst

from fplint.lint.stubs import scopes
from fplint.lint.stubs.registry import function, method
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Call, Const, Value

PRECISION = "torch.set_float32_matmul_precision()"
MATMUL_TF32 = "torch.backends.cuda.matmul.allow_tf32"
CUDNN_TF32 = "torch.backends.cudnn.allow_tf32"
BENCHMARK = "torch.backends.cudnn.benchmark"
DETERMINISTIC = "torch.backends.cudnn.deterministic"
# Vendors' plug-ins add backends of their own, whose flags are not known.
_OWNERS = frozenset({"torch", "backends", "cuda", "cudnn", "cublas", "mkldnn", "matmul", "conv", "rnn"})
_ENDINGS = ("allow_tf32", "fp32_precision", "float32_matmul_precision", "benchmark", "deterministic")


def read(m: Machine, name: str, node: cst.CSTNode | None) -> Value | None:
    if not name.startswith("torch.backends.") or not name.endswith(_ENDINGS):
        return None
    return m.record(m.unknown(), "flag.read", (Const(name),), node)


def write(m: Machine, owner: str, name: str, value: Value, node: cst.CSTNode | None) -> None:
    if (owner, name) == ("torch.backends.cudnn", "enabled") and value.number != 1:
        m.event("cudnn.off", node)
    elif owner.startswith("torch") and _OWNERS.issuperset(owner.split(".")) and name.endswith(_ENDINGS):
        m.event("flag.write", node, Const(f"{owner}.{name}"), value)


@function("torch", "set_float32_matmul_precision")
def _set_precision(m: Machine, call: Call) -> Value:
    return m.event("flag.write", call.node, Const(PRECISION), call.argument(0, "precision") or m.unknown())


@function("torch", "get_float32_matmul_precision")
def _get_precision(m: Machine, call: Call) -> Value:
    return m.record(m.unknown(), "flag.read", (Const(PRECISION),), call.node)


@function("torch", "use_deterministic_algorithms")
def _deterministic(m: Machine, call: Call) -> Value:
    return m.event("flag.write", call.node, Const(DETERMINISTIC), call.argument(0, "mode") or m.unknown())


@function("torch", "flags set_flags")
def _cudnn_flags(m: Machine, call: Call) -> Value:
    m.event("cudnn.flags", call.node)
    return scopes.manager(m, "harmless", call.node)


@function("torch", "manual_seed")
def _seed(m: Machine, call: Call) -> Value:
    return m.record(m.unknown(), "seed", call.args[:1], call.node)


@method("?", "manual_seed")
def _seed_generator(m: Machine, generator: Value, call: Call) -> Value:
    return _seed(m, call)
