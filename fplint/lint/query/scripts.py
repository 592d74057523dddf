"""Tells whether a file is an entry point, and what it runs on a GPU."""

import re

from fplint.lint.query.program import Program
from fplint.lint.query.scaling import is_optimizer
from fplint.lint.stubs.layers import RECURRENT, is_convolutional
from fplint.lint.stubs.table import CONVOLUTIONS, MATMULS
from fplint.lint.symbolic import events
from fplint.lint.symbolic.values import Obj, Value

_SCRIPT_EVENTS = (events.ScriptWork, events.GpuUse, events.Compile)


def is_entry_point(program: Program) -> bool:
    if program.is_notebook or program.has(events.MainGuard):
        return True
    work = program.find("forward", "optimizer", *MATMULS, *events.BACKWARDS, *_SCRIPT_EVENTS)
    return any(each.context.root.order == 0 and each.node is not None for each in work)


def first_gpu_use(program: Program) -> Value | None:
    """Returns the first use of a GPU, if the file is an entry point that trains or compiles."""
    if program.is_test or not program.has(events.GpuUse) or not is_entry_point(program):
        return None
    work = program.find(events.Compile, events.ScalerStep, *events.BACKWARDS)
    work += (each for each in program.events(events.OptimizerStep) if is_optimizer(program, each.optimizer))
    uses = [each for each in program.find(events.GpuUse) if each.context.root.entry and each.context.guard is None]
    return uses[0] if uses and any(each.context.root.entry for each in work) else None


def convolution(program: Program, recurrent: bool) -> Value | None:
    """Returns the first convolution, or recurrent layer, that the file builds or runs."""
    for each in program.find("layer", "zoo", *CONVOLUTIONS):
        is_recurrent = recurrent and isinstance(each, Obj) and each.kind in RECURRENT
        named = " ".join(arg.text or "" for arg in each.args[:2]).lower() if each.op == "zoo" else ""
        if is_convolutional(each) or each.op in CONVOLUTIONS or is_recurrent or re.search("net|vgg|conv", named):
            return each
    return None
