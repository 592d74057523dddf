"""Making a model run as a plan says, and undoing that."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from os import PathLike
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fplint.domain.errors import FplintError
from fplint.domain.plans import WIDE, Plan
from fplint.domain.recipes import HIGHEST, recipe_named
from fplint.domain.schemes import IN_FP32, SCHEMES, Scheme
from fplint.domain.wording import some
from fplint.ops.private import uncompiled_path
from fplint.ops.wrappers import unwrap
from fplint.runtime.apply import layers
from fplint.runtime.apply.overrides import dtype_for
from fplint.runtime.apply.quantising import Obstacles, Quantised, quantise
from fplint.runtime.emulate.halves import HALVES

Model = TypeVar("Model", bound=nn.Module)

# Their fast path multiplies with their children's weights without calling them, unless a mode is watching.
_BYPASS_CHILDREN = (nn.TransformerEncoder, nn.TransformerEncoderLayer)


def apply(model: Model, plan: Plan | Mapping[str, Any] | str | PathLike[str]) -> Model:
    """Make the model run as the plan says, forward and backward, in place of any earlier plan. Returns the model.

    The plan is a `Plan`, the path of a plan file, or that file's contents. If it is refused, nothing has changed.
    """
    return put_under_plan(model, Plan.of(plan), is_trial=False)


def put_under_plan(model: Model, plan: Plan, *, is_trial: bool) -> Model:
    """Apply a checked plan. The profiler's trials need no torchao, and give no warning that a kernel is emulated."""
    modules = modules_of(model)
    _check_made_for(plan, model, modules)
    recipe = recipe_named(plan.recipe)
    if (earlier := _cast_recipe(modules)) not in (None, plan.recipe):
        raise FplintError(f"the model's weights were cast by the recipe {earlier!r}: load it again for {plan.recipe!r}")
    low_bit = _low_bit_layers(plan, modules)
    schemes = _schemes(plan, modules)
    wide = {module for path, module in modules.items() if plan.override_of(path) == WIDE}
    dtype = dtype_for(recipe.format.name)
    uncast = {module for module, name in schemes.items() if not SCHEMES[name].is_quantised and dtype_for(name) != dtype}
    is_mixed = recipe.kind == "cast" and bool(uncast)
    common = layers.Setting(
        recipe.name, recipe.kind, recipe.format.name, mixed=is_mixed, widens=bool(plan.widen_to_fp32)
    )

    # All that can fail comes before the first change.
    subclasses = {module: layers.subclass_of(module) for module in modules.values() if _is_swappable(module)}
    casts = _cast_tensors(modules, uncast, dtype) if recipe.kind == "cast" else {}
    for tensor in _own_tensors(wide):
        casts.pop(tensor, None)  # even if a narrow layer shares it
    widened = _own_tensors(modules.values() if plan.widen_to_fp32 else wide)
    casts |= {tensor: tensor.detach().float() for tensor in widened if tensor.dtype in HALVES and tensor not in casts}
    made = _quantise_new(low_bit, casts, is_trial=is_trial)

    if casts:
        _install(modules, casts)
    for module, subclass in subclasses.items():
        bypasses = isinstance(module, _BYPASS_CHILDREN) and not {*schemes, *low_bit}.isdisjoint(module.modules())
        setting = replace(
            common,
            format=schemes.get(module, ""),
            is_root=module is modules[""],
            routed=module in schemes or bypasses,
            is_wide=module in wide,
        )
        if module in made:
            module.weight = made[module].weight
            setting = replace(setting, low_bit=low_bit[module].name, rounds_input=made[module].rounds_input)
        elif before := layers.setting_of(module):
            setting = replace(setting, low_bit=before.low_bit, rounds_input=before.rounds_input)
        layers.put_under(module, subclass, setting)
    return model


def undo(model: Model) -> Model:
    """Take the model out from under its plan, if it has one. Returns the model."""
    modules = modules_of(model)
    _low_bit_layers(Plan(HIGHEST.name), modules)  # refuses a model with quantised weights
    if recipe := _cast_recipe(modules):
        raise FplintError(f"the recipe {recipe!r} rounded the weights, which cannot be undone: load the model again")
    for module in modules.values():
        layers.release(module)
    return model


def model_name(model: nn.Module) -> str:
    return type(unwrap(model)).__name__


def fingerprint(model: nn.Module) -> str:
    """Return a digest of the modules' paths and parameter shapes. Values, dtypes and devices do not count."""
    shapes = [
        (path, sorted((name, tuple(value.shape)) for name, value in module.named_parameters("", False, False)))
        for path, module in modules_of(model).items()
    ]
    return hashlib.sha256(repr(sorted(shapes)).encode()).hexdigest()[:16]


def modules_of(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules under every path that reaches them, without the wrappers that `unwrap` knows."""
    if not isinstance(model, nn.Module):
        raise FplintError(f"a plan applies to a torch.nn.Module, not to a {type(model).__name__}")
    if any(isinstance(parameter, nn.UninitializedParameter) for parameter in model.parameters()):
        raise FplintError("the model has lazy layers without weights yet: run it once first")
    found = unwrap(model).named_modules(remove_duplicate=False)
    return {uncompiled_path(path): module for path, module in found}


def _check_made_for(plan: Plan, model: nn.Module, modules: Mapping[str, nn.Module]) -> None:
    name = model_name(model)
    missing = [path for path in plan.overrides if path not in modules]
    if not missing and plan.model in (None, name) and plan.fingerprint in (None, fingerprint(model)):
        return
    if missing:
        problem = f"has no layer {some(map(repr, missing), 5)}"
        if close := get_close_matches(missing[0], modules, 1):
            problem += f" (the nearest is {close[0]!r})"
    else:
        problem = "is another model" if plan.model not in (None, name) else "has other layers or shapes"
    made_for = f"was made for {plan.model}, and" if plan.model else "does not fit:"
    advice = "" if missing else ', or delete "model" and "fingerprint" from the plan to apply it unverified'
    raise FplintError(f"the plan {made_for} this {name} {problem}. Profile this model{advice}")


def _is_swappable(module: nn.Module) -> bool:
    """Whether the module has a Python `forward`, which a subclass can wrap."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _schemes(plan: Plan, modules: Mapping[str, nn.Module]) -> dict[nn.Module, str]:
    """Return the name of each overridden module's scheme, low-bit layers aside. That of a wide module is FP32."""
    if isinstance(modules[""], torch.jit.ScriptModule):
        raise FplintError("a plan cannot govern TorchScript: apply it to the model that was scripted or traced")
    schemes: dict[nn.Module, str] = {}
    for path, module in modules.items():
        scheme, parent = plan.override_of(path), path.rpartition(".")[0]
        if scheme is None or (scheme != WIDE and SCHEMES[scheme].is_low_bit):
            continue
        if scheme == WIDE and isinstance(module, torch.jit.ScriptModule):
            raise FplintError(f"{path!r} is TorchScript, which a plan cannot keep wide")
        if scheme == WIDE:
            schemes.setdefault(module, IN_FP32.name)
            continue
        if not _is_swappable(module):
            raise FplintError(f"{path!r} has no Python forward to override: name the layers that multiply")
        if path and isinstance(modules[parent], nn.MultiheadAttention):
            warnings.warn(f"the override of {path!r} does nothing: its matmul belongs to {parent!r}", stacklevel=4)
        elif schemes.setdefault(module, scheme) != scheme:
            raise FplintError(f"{path!r} is shared, and set to {schemes[module]} under its other name: choose one")
    return schemes


def _low_bit_layers(plan: Plan, modules: Mapping[str, nn.Module]) -> dict[nn.Module, Scheme]:
    """Return the layers that will have quantised weights. Those that have them already must keep them."""
    wanted: dict[nn.Module, Scheme] = {}
    left: dict[str, list[str]] = {}
    obstacles, held = Obstacles(modules if plan.low_bit else {}), layers.low_bit_schemes(modules)
    for path, scheme in plan.low_bit.items():
        if path not in held and (reason := obstacles.of(path, scheme)):
            left.setdefault(f"{scheme.name}, since {reason}", []).append(path)
        elif wanted.setdefault(modules[path], scheme) is not scheme:
            other = wanted[modules[path]].name
            raise FplintError(f"{path!r} is shared, and set to {other} under its other name: choose one")
    for path, scheme in held.items():
        setting = layers.setting_of(modules[path])
        if wanted.get(modules[path]) is not scheme or (setting and setting.recipe != plan.recipe):
            raise FplintError(f"{path!r} was quantised to {scheme.name}, which cannot be undone: load the model again")
    for why, (first, *others) in left.items():
        more = f" (and so do {len(others)} more)" if others else ""
        warnings.warn(f"{first!r} stays as it is{more}: it cannot take {why}", stacklevel=4)
    return wanted


def _quantise_new(
    low_bit: Mapping[nn.Module, Scheme], casts: dict[Tensor, Tensor], *, is_trial: bool
) -> dict[nn.Module, Quantised]:
    """Return weights for the low-bit layers that have none yet. `casts` gains their biases, and loses their weights."""
    new: dict[nn.Module, tuple[Scheme, Tensor]] = {}
    for module, scheme in low_bit.items():
        weight: Any = module.weight
        if (setting := layers.setting_of(module)) and setting.low_bit:
            casts.pop(weight, None)
            continue
        if not scheme.keeps_dtype:
            casts |= {tensor: tensor.detach().to(dtype_for(scheme.name)) for tensor in _own_tensors([module])}
        new[module] = scheme, casts.pop(weight, weight)
    made = quantise(new, needs_torchao=not is_trial)
    if not is_trial and (emulated := {low_bit[module].name for module, each in made.items() if each.is_emulated}):
        warnings.warn(
            f"this device has no kernel for {' or '.join(sorted(emulated))}, so the same rounding is emulated, slowly. "
            "To get the kernels, move the model to a GPU that has them before the plan is applied",
            stacklevel=4,
        )
    return made


def _cast_recipe(modules: Mapping[str, nn.Module]) -> str | None:
    settings = filter(None, map(layers.setting_of, modules.values()))
    return next((setting.recipe for setting in settings if setting.kind == "cast"), None)


def _own_tensors(modules: Iterable[nn.Module]) -> Iterator[Tensor]:
    """Yield the parameters and buffers that these modules hold themselves, and not through their children."""
    for module in modules:
        yield from module.parameters(recurse=False)
        yield from module.buffers(recurse=False)


def _holders(layer: nn.Module) -> Iterator[nn.Module]:
    """Yield the layer, and the children that only hold weights for it."""
    yield layer
    for name, child in layer.named_children():
        only_holds = isinstance(child, nn.ParameterList | nn.ParameterDict) or name == "parametrizations"
        if only_holds or isinstance(layer, nn.MultiheadAttention):
            yield from child.modules()


def _cast_tensors(modules: Mapping[str, nn.Module], uncast: set[nn.Module], dtype: torch.dtype) -> dict[Tensor, Tensor]:
    """Return new values for each floating parameter and buffer that some narrow layer uses."""
    kept = {holder for layer in uncast for holder in _holders(layer)}
    narrow = set(_own_tensors(module for module in modules.values() if module not in kept))
    return {tensor: tensor.detach().to(dtype) for tensor in narrow if tensor.is_floating_point()}


def _install(modules: Mapping[str, nn.Module], casts: dict[Tensor, Tensor]) -> None:
    """Put the cast values in. Parameters stay the same objects, so ties and optimizers hold; no storage is written."""
    for tensor, value in casts.items():
        if isinstance(tensor, nn.Parameter):
            grad, tensor.grad = tensor.grad, None
            tensor.data = value
            tensor.grad = None if grad is None else grad.to(value.dtype)
    for module in modules.values():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, casts.get(buffer, buffer))
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
