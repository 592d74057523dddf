"""The overrides that a recipe needs whatever the budget, which the search then starts from."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from fplint.domain.hazards import ROUNDED_INTEGERS
from fplint.domain.plans import WIDE, Plan
from fplint.domain.recipes import RECIPES
from fplint.domain.schemes import IN_FP32, IN_TF32, Scheme
from fplint.profiler.capture.graph import Trace, ancestors, info
from fplint.profiler.measure.verify import PlanResult

_PERIODIC = ("sin", "cos", "polar")
_SCALES = ("mul", "div", "cat", "repeat", "repeat_interleave", "stack")


def starting_plan(
    result: PlanResult, schemes: Sequence[Scheme], holding_frequencies: Sequence[str], budget: float
) -> Plan:
    """Return the recipe with the layers kept wide that its damage comes from, or whose frequencies a cast rounds."""
    recipe, overrides = RECIPES[result.plan.recipe], {}
    for each in sorted(result.damage, key=lambda each: each.kind is ROUNDED_INTEGERS):
        # Without a budget, the score says whether the output is damaged. Positions fail only on longer inputs.
        if each.source is not None and (budget < math.inf or each.kind is ROUNDED_INTEGERS):
            is_enough = IN_TF32 in schemes and recipe.kind != "flag" and each.kind is not ROUNDED_INTEGERS
            overrides[each.source] = (IN_TF32 if is_enough else IN_FP32).name
    if recipe.kind == "cast":
        overrides |= dict.fromkeys(holding_frequencies, IN_FP32.name)
    return Plan(recipe.name, overrides)


def with_wide_modules(plan: Plan, modules: Sequence[str]) -> Plan:
    wide = Plan(plan.recipe, dict.fromkeys(modules, WIDE))
    others = {layer: name for layer, name in plan.overrides.items() if not wide.override_of(layer)}
    return Plan(plan.recipe, {**others, **wide.overrides})


def frequency_holders(trace: Trace, model: nn.Module) -> list[str]:
    """Return the modules with a buffer that is multiplied into the angle of a sine, as rotary frequencies are.

    The error of a rounded frequency grows with the position, so a short input does not show it.
    """
    waves = [node for node in trace.steps if info(node).name in _PERIODIC and not info(node).site.backward]
    factors = ancestors(
        (node.all_input_nodes[-1] for node in waves),
        lambda node: bool(info(node).moves or info(node).matmul or info(node).name in _SCALES),
    )
    values = [trace.constants[node] for node in factors if node in trace.constants and node not in trace.weights]

    def is_used(buffer: Tensor) -> bool:  # by value, since the run had a copy
        return any(each.is_floating_point() and each.numel() > 1 and _are_equal(each, buffer) for each in values)

    modules = model.named_modules() if values else ()
    return [name for name, module in modules if any(map(is_used, module.buffers(recurse=False)))]


def _are_equal(value: Tensor, buffer: Tensor) -> bool:
    return value.numel() == buffer.numel() and value.flatten().equal(buffer.flatten().to(value))
