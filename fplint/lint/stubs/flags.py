"""Records reads and writes of torch's process-wide flags and seed."""

from fplint.lint.source import SourceNode
from fplint.lint.stubs import scopes
from fplint.lint.stubs.registry import function, method
from fplint.lint.symbolic import events
from fplint.lint.symbolic.callables import Call
from fplint.lint.symbolic.machine import Machine
from fplint.lint.symbolic.values import Value

PRECISION = "torch.set_float32_matmul_precision()"
MATMUL_TF32 = "torch.backends.cuda.matmul.allow_tf32"
CUDNN_TF32 = "torch.backends.cudnn.allow_tf32"
BENCHMARK = "torch.backends.cudnn.benchmark"
DETERMINISTIC = "torch.backends.cudnn.deterministic"
# Vendors' plug-ins add backends of their own, whose flags are not known.
_OWNERS = frozenset({"torch", "backends", "cuda", "cudnn", "cublas", "mkldnn", "matmul", "conv", "rnn"})
_ENDINGS = ("allow_tf32", "fp32_precision", "float32_matmul_precision", "benchmark", "deterministic")


def read(m: Machine, name: str, site: SourceNode | None) -> Value | None:
    if not name.startswith("torch.backends.") or not name.endswith(_ENDINGS):
        return None
    return m.emit(events.FlagRead(name), site)


def write(m: Machine, owner: str, name: str, value: Value, site: SourceNode | None) -> None:
    if (owner, name) == ("torch.backends.cudnn", "enabled") and value.number != 1:
        m.emit(events.CudnnConfigured(), site)
    elif owner.startswith("torch") and _OWNERS.issuperset(owner.split(".")) and name.endswith(_ENDINGS):
        m.emit(events.FlagWrite(f"{owner}.{name}", value), site)


@function("torch", "set_float32_matmul_precision")
def _set_precision(m: Machine, call: Call) -> Value:
    return m.emit(events.FlagWrite(PRECISION, call.argument(0, "precision") or m.unknown()), call.site)


@function("torch", "get_float32_matmul_precision")
def _get_precision(m: Machine, call: Call) -> Value:
    return m.emit(events.FlagRead(PRECISION), call.site)


@function("torch", "use_deterministic_algorithms")
def _deterministic(m: Machine, call: Call) -> Value:
    return m.emit(events.FlagWrite(DETERMINISTIC, call.argument(0, "mode") or m.unknown()), call.site)


@function("torch.backends torch.backends.cudnn", "flags set_flags")
def _cudnn_flags(m: Machine, call: Call) -> Value:
    m.emit(events.CudnnConfigured(), call.site)
    return scopes.manager(m, "no effect", call.site)


@function("torch", "manual_seed")
def _seed(m: Machine, call: Call) -> Value:
    m.emit(events.ManualSeed(call.argument(0)), call.site)
    return m.unknown()


@method("?", "manual_seed")
def _seed_generator(m: Machine, generator: Value, call: Call) -> Value:
    return _seed(m, call)
