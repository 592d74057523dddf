"""Write the lines to paste."""

import math
from collections.abc import Iterator

from fplint.domain.plans import Plan
from fplint.domain.recipes import HIGHEST, RECIPES
from fplint.domain.results import Profile
from fplint.report.plain import quoted
from fplint.report.profile import torchao_code


def code(profile: Profile, saved_as: str | None = None) -> list[str]:
    """Return the code that follows the advice. `saved_as` is the plan's file, if there is one."""
    if profile.checked:
        return []
    if not profile.plan.meets_budget:
        helps = profile.fp64 and profile.fp64.verdict == "within budget" and not profile.from_fp64
        return ["model = model.double()  # and cast floating inputs likewise"] if helps else []
    return [*_undoing_today(profile), *(torchao_code.lines(profile) or _for_plan(profile, saved_as))]


def _undoing_today(profile: Profile) -> Iterator[str]:
    """Yield the lines that bring the program to the state that every recipe starts from."""
    plan, current = profile.plan, profile.current
    kind = RECIPES[plan.recipe].kind
    if current and current.autocast and (kind != "autocast" or plan.overrides):
        yield "# First take out your own autocast."
    if profile.from_fp64 or plan.widen_to_fp32:
        yield "model = model.float()  # and cast floating inputs likewise"
    has_fp32_matmuls = any(layer.recommended == "fp32" and not plan.override_of(layer.name) for layer in profile.layers)
    if current and current.flag != HIGHEST.name and kind != "flag" and has_fp32_matmuls:
        yield 'torch.set_float32_matmul_precision("highest")'


def _for_plan(profile: Profile, saved_as: str | None) -> list[str]:
    plan, recipe = profile.plan, RECIPES[profile.plan.recipe]
    dtype = f"torch.{recipe.format.dtype}"
    if profile.training or plan.overrides:
        return [*_applying(plan, saved_as), *_training_step(profile)]
    if recipe.kind == "flag":
        return [f'torch.set_float32_matmul_precision("{recipe.name}")']
    if recipe.kind == "cast":
        return [f"model = model.to({dtype})  # and cast floating inputs likewise"]
    return [f'with torch.autocast("cuda", dtype={dtype}):', "    output = model(*inputs)"]


def _applying(plan: Plan, saved_as: str | None) -> list[str]:
    if not plan.overrides:
        return []
    if saved_as is not None:
        return ["import fplint", f"model = fplint.apply(model, {quoted(saved_as)})"]
    entries = [f'    {quoted(layer)}: "{fmt}",' for layer, fmt in plan.overrides.items()]
    opening = f'model = fplint.apply(model, {{"recipe": "{plan.recipe}", "overrides": {{'
    return ["import fplint", opening, *entries, "}})"]


def _training_step(profile: Profile) -> list[str]:
    """Return a training step under the plan. A plan with overrides has been applied before it."""
    plan, recipe, training = profile.plan, RECIPES[profile.plan.recipe], profile.training
    if training is None:
        return []
    forward = ["loss = loss_fn(model(*inputs), targets)"]
    if plan.overrides:
        forward = ["output = model(*inputs)  # with no autocast around it", "loss = loss_fn(output.float(), targets)"]
    elif recipe.kind == "autocast":
        if training.loss_refuses_autocast:
            forward = ["output = model(*inputs)", "loss = loss_fn(output.float(), targets)  # BCE refuses autocast"]
        elif training.loss_outside_autocast:
            forward = ["output = model(*inputs)", "loss = loss_fn(output, targets)"]
        region = f'with torch.autocast("cuda", dtype=torch.{recipe.format.dtype}):'
        forward = [region, f"    {forward[0]}", *forward[1:]]
    is_flag = recipe.kind == "flag" and not plan.overrides
    flag = [f'torch.set_float32_matmul_precision("{recipe.name}")'] if is_flag else []
    if profile.outcome.headroom is None:  # no fp16, be it the plan's or the model's own
        return [*forward, "loss.backward()"] if recipe.kind == "autocast" else flag
    if training.optimizer.needs_closure:
        factor = _power(training.loss_scale)
        return [
            *flag,
            *forward,
            f"(loss * {factor}).backward()  # in the closure, where GradScaler cannot be used",
            f"for p in model.parameters(): p.grad = None if p.grad is None else p.grad / {factor}",
        ]
    first = training.loss_scaling and training.loss_scaling.init_scale
    return [
        *flag,
        f'scaler = torch.amp.GradScaler("cuda"{f", init_scale={_power(first)}" if first else ""})  # before the loop',
        *forward,
        "scaler.scale(loss).backward()",
        "scaler.step(optimizer); scaler.update()",
    ]


def _power(value: float) -> str:
    return f"2.0**{math.log2(value):.0f}"
