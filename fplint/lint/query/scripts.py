"""Entry points: whether a file is one, and how it trains."""

import re

from fplint.lint.query.imports import mentions
from fplint.lint.query.program import Program
from fplint.lint.query.scaling import BACKWARDS, is_optimizer
from fplint.lint.stubs.flags import BENCHMARK, DETERMINISTIC
from fplint.lint.stubs.layers import RECURRENT, has_weights, is_convolutional
from fplint.lint.stubs.table import CONVOLUTIONS, MATMULS
from fplint.lint.symbolic.dtypes import FLOAT32, FLOAT64, HALF, HALVES
from fplint.lint.symbolic.values import Const, Obj, Seq, Tensor, Value

_CHOOSES_POLICY = re.compile(r"\b(?:set_float32_matmul_precision|allow_tf32|fp32_precision)\b|[(,]\s*tf32\s*=")
_OVERRIDE = re.compile(r"environ.*(?:TF32_OVERRIDE|TF32_CUBLAS_OVERRIDE)")


def is_entry_point(program: Program) -> bool:
    if program.is_notebook or program.has("main"):
        return True
    work = program.find("command_line", "script", "forward", "optimizer", "gpu", "compile", *BACKWARDS, *MATMULS)
    return any(each.context.root.order == 0 and each.node is not None for each in work)


def first_gpu_use(program: Program) -> Value | None:
    """Of an entry point that trains or compiles."""
    if program.is_test or not program.has("gpu") or not is_entry_point(program):
        return None

    def reached(*ops: str) -> list[Value]:
        return [each for each in program.find(*ops) if each.context.root.entry]

    steps = [each for each in reached("optimizer.step") if is_optimizer(program, each.args[0])]
    uses = [each for each in reached("gpu") if each.context.doubt is None]
    return uses[0] if uses and (steps or reached("compile", "scaler.step", *BACKWARDS)) else None


def runs_in_float32(program: Program) -> bool:
    """Whether the matmuls of training run in float32: some are seen to, or nothing suggests otherwise."""
    if program.has("reduced", "masters") or program.defaults_to_double or _fits_plain_tensors(program):
        return False
    work = program.find("forward", "call", *MATMULS, *CONVOLUTIONS)
    usual = [each for each in work if each.context.root.entry and each.context.doubt is None and not _is_optional(each)]
    trained = [each for each in usual if each.context.grad and program.has(*BACKWARDS)] or usual
    if any(each.context.autocast.enabled is not False for each in trained):
        return False
    dtypes = {each.dtype for each in (*trained, *program.find("stepped", "left"))}
    last = max((each.order for each in trained), default=0)
    casts = [each for each in program.find("module.cast") if each.order < last and not _is_optional(each)]
    dtypes |= {each.dtype for each in casts if each.half and each.context.doubt is None}
    if not program.has(*BACKWARDS):  # in training, what is loaded in half precision may be a frozen helper
        dtypes |= {HALF if each.op != "compile" else each.dtype for each in program.find("compile", "loaded.reduced")}
    has_float32_layers = any(
        each.dtype == FLOAT32 and ("layer" in each.kwargs or each.op == "forward") for each in trained
    )
    return has_float32_layers or not dtypes & {*HALVES, FLOAT64}


def _fits_plain_tensors(program: Program) -> bool:
    """Whether what is optimized is a few tensors, such as a pose or an image, with no layer or matmul in sight."""
    if program.has("zoo", *MATMULS, *CONVOLUTIONS) or any(
        isinstance(each, Obj) and has_weights(each) for each in program.find("layer")
    ):
        return False
    given = [each.argument(0, "params") for each in program.find("optimizer")]
    tensors = [item for each in given if isinstance(each, Seq) for item in each.items if isinstance(item, Tensor)]
    return any(each.args for each in program.find("parameter")) or any(each.owner is None for each in tensors)


def _is_optional(step: Value) -> bool:
    """Behind an option that is off by default."""
    return any(isinstance(test, Const) and bool(test.value) != outcome for test, outcome in step.context.path.items())


def chooses_policy(program: Program) -> bool:
    """Whether this file, or a first-party module that it imports, mentions a TF32 flag."""
    return mentions(program, _CHOOSES_POLICY) or bool(_OVERRIDE.search(program.source))


def considers_benchmark(program: Program) -> bool:
    flags = (BENCHMARK, DETERMINISTIC)
    pattern = re.compile(r"\b(?:benchmark|deterministic)\s*=|use_deterministic_algorithms")
    return any(event.args[0].text in flags for event in program.find("flag.write")) or mentions(program, pattern)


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
