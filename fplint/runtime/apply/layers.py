"""Putting a module under a plan, by swapping its class for a subclass with the same name.

Hooks would be ignored by code that is already compiled, and an instance's own `forward` breaks DataParallel.
Every module is swapped, because `generate` and activation checkpointing enter a model below its root.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from fplint.domain.errors import FplintError
from fplint.domain.recipes import RecipeKind
from fplint.domain.schemes import SCHEMES, Scheme
from fplint.numerics.quantisers import quantised
from fplint.ops import flags
from fplint.ops.backward import in_both_passes
from fplint.ops.private import running_backward_number, tree_leaves
from fplint.runtime.apply.overrides import Router, cast_floats, dtype_for, floats_in, scope

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Setting:
    """Holds one module's share of a plan. Saved models hold these, so a new field needs a default."""

    recipe: str
    kind: RecipeKind
    recipe_format: str
    format: str = ""  # the module's override, if any
    is_root: bool = False
    routed: bool = False  # whether its forward needs a Router
    mixed: bool = False  # whether the plan is a cast with wider overrides
    widens: bool = False  # whether 16-bit inputs are cast to FP32
    is_wide: bool = False  # whether all of the module's ops run in FP32, and not only its matmuls
    low_bit: str = ""  # the scheme that its weight is stored in, if any
    rounds_input: bool = False  # whether that scheme's quantising of the input is emulated


_SUBCLASSES: WeakValueDictionary[type, type] = WeakValueDictionary()


def setting_of(module: nn.Module) -> Setting | None:
    return vars(module).get("_fplint_setting")


def low_bit_schemes(modules: Mapping[str, nn.Module]) -> dict[str, Scheme]:
    """Return the schemes of the layers whose weights are quantised."""
    settings = {path: setting_of(module) for path, module in modules.items()}
    return {path: SCHEMES[setting.low_bit] for path, setting in settings.items() if setting and setting.low_bit}


def subclass_of(module: nn.Module) -> type:
    return _subclass(original(module))


def put_under(module: nn.Module, subclass: type, setting: Setting) -> None:
    module.__class__ = subclass
    vars(module)["_fplint_setting"] = setting
    if "forward" in vars(module):  # it would hide the subclass's
        vars(module)["_fplint_forward"] = vars(module).pop("forward")


def release(module: nn.Module) -> None:
    if vars(module).pop("_fplint_setting", None):
        module.__class__ = original(module)
    if "_fplint_forward" in vars(module):
        vars(module).setdefault("forward", vars(module).pop("_fplint_forward"))


def original(module: nn.Module) -> Any:
    """Return the class that the module has without a plan."""
    return vars(type(module)).get("_fplint_base", type(module))


def _subclass(base: Any) -> type:
    if known := _SUBCLASSES.get(base):
        return known

    is_bound = isinstance(inspect.getattr_static(base, "forward"), staticmethod | classmethod)

    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = self._fplint_forward
        call = own if own is not None else base.forward if is_bound else partial(base.forward, self)
        setting = self._fplint_setting
        if setting is None:  # a new instance, such as a slice of a Sequential
            return call(*args, **kwargs)
        if setting.low_bit:
            call = partial(_low_bit_call, self, setting, call)
        if scope.recipe != setting.recipe:
            return _enter_model(self, setting, call, args, kwargs)
        if setting.routed or setting.mixed or scope.format:
            return _enter_layer(self, setting, "", call, args, kwargs)
        return call(*args, **kwargs)

    # torch.compile keeps only a few variants of one code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    # It does not trace RNNs, so it must not trace their wrapper either.
    method = torch.compiler.disable(forward) if issubclass(base, nn.RNNBase) else forward
    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": method, "__reduce_ex__": _reduce, "__prepare_scriptable__": _refuse_scripting}
    members |= {"_fplint_base": base, "_fplint_setting": None, "_fplint_forward": None}
    if hasattr(base, "__deepcopy__"):
        members["__deepcopy__"] = lambda self, memo: _with_setting(base.__deepcopy__(self, memo), setting_of(self))
    made: type = type(base)(base.__name__, (base,), members)
    _SUBCLASSES[base] = made
    return made


def _refuse_scripting(module: nn.Module) -> None:
    raise FplintError("TorchScript cannot keep a plan: use torch.compile, or call fplint.undo(model) first")


def _reduce(module: nn.Module, protocol: int) -> Any:
    """Pickle a module through `_blank` or `_rebuilt`, since pickle cannot find its subclass by name."""
    base = original(module)
    if base.__reduce__ is object.__reduce__:
        return _blank, (base,), module.__getstate__()
    build, arguments, *rest = base.__reduce__(module)  # as torch.fx's modules have
    return _rebuilt, (build, arguments, setting_of(module)), *rest


def _blank(base: type) -> Any:
    return object.__new__(_subclass(base))


def _rebuilt(build: Callable[..., nn.Module], arguments: Any, setting: Setting | None) -> nn.Module:
    return _with_setting(build(*arguments), setting)


# Saved models find these by name, under a module that will not move.
Setting.__module__ = _blank.__module__ = _rebuilt.__module__ = "fplint.runtime.layers"


def _with_setting(module: nn.Module, setting: Setting | None) -> nn.Module:
    if setting:
        put_under(module, subclass_of(module), setting)
    return module


def _enter_model(module: nn.Module, setting: Setting, call: Forward, args: Any, kwargs: Any) -> Any:
    """Set up the recipe, and run the outermost module under it."""
    if setting.kind == "cast":
        is_lone = setting.format and next(module.children(), None) is None  # such a layer casts for itself
        if not (is_lone or setting.is_wide):
            args, kwargs = cast_floats((args, kwargs), dtype_for(setting.recipe_format))
        return _enter_layer(module, setting, "", call, args, kwargs)

    if setting.widens and setting.is_root:
        args, kwargs = _widened((args, kwargs))
    if setting.kind == "autocast":
        # Checkpointing restores autocast as it was, regions that switch it off included.
        if not setting.is_root and not torch.compiler.is_compiling() and running_backward_number() is not None:
            return _enter_layer(module, setting, "", call, args, kwargs)
        device = _device_type(module, (args, kwargs))
        with torch.autocast(device, dtype_for(setting.recipe_format)):
            result = _enter_layer(module, setting, "", call, args, kwargs)
        # A method other than forward has called this part, and will go on outside autocast.
        leaves_autocast = not setting.is_root and not torch.is_autocast_enabled(device)
        return _widened(result) if leaves_autocast else result

    if torch.compiler.is_compiling():
        holds = _flags_hold(setting.recipe_format, _device_type(module, (args, kwargs)))
        flag = "" if holds else setting.recipe_format
        return _enter_layer(module, setting, flag, call, args, kwargs)
    # Also if the flags are as wanted now: another thread may have set them, or may change them.
    pin = partial(flags.Pin, _recipe_flags(setting.recipe_format))
    return in_both_passes(pin, partial(_enter_layer, module, setting, "", call, args, kwargs))


def _enter_layer(module: nn.Module, setting: Setting, flag: str, call: Forward, args: Any, kwargs: Any) -> Any:
    """Run a module under its override. `flag` is as for `Router`."""
    if setting.mixed and isinstance(module, nn.RNNBase):  # it checks its input's dtype before it calls anything
        args, kwargs = cast_floats((args, kwargs), module.all_weights[0][0].dtype)
    if setting.is_wide:
        call = partial(_without_autocast, _device_type(module, (args, kwargs)), call)
        args, kwargs = _widened((args, kwargs))
    outer = scope.recipe, scope.format, scope.routed
    route = not scope.routed and (setting.routed or setting.mixed or flag != "")
    scope.recipe, scope.format, scope.routed = setting.recipe, setting.format, scope.routed or route
    try:
        if not route:
            return call(*args, **kwargs)
        with Router(flag, setting.recipe_format if setting.mixed else ""):
            return call(*args, **kwargs)
    finally:
        scope.recipe, scope.format, scope.routed = outer


def _low_bit_call(layer: Any, setting: Setting, call: Forward, input: Tensor) -> Tensor:
    """Run a quantised layer in its weight's dtype, and return the result in the input's."""
    if not input.numel():  # as for an idle expert, which torchao's INT8 cannot take
        return input.new_zeros(*input.shape[:-1], layer.weight.shape[0])
    held = input.to(layer.weight.dtype).contiguous()  # some of torchao's kernels take nothing else
    if setting.rounds_input:
        held = quantised(held, SCHEMES[setting.low_bit].activation).to(held.dtype)
    result: Tensor = _without_autocast(input.device.type, call, held)
    return result.to(input.dtype)


def _without_autocast(device: str, call: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, enabled=False):
        return call(*args, **kwargs)


def _recipe_flags(fmt: str) -> flags.Flags:
    return {"matmul": "tf32" if fmt == "tf32" else "ieee", "host matmul": "ieee"}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _flags_hold(fmt: str, device: str) -> bool:
    """Say whether the flags match the recipe. Compiled code is compiled again when the matmul flag changes."""
    wanted = _recipe_flags(fmt)
    # "high" lets a CPU use TF32 too, as the recipe does. "medium" lets it use bf16, which matters only on a CPU.
    host_suits = device != "cpu" or any(flags.hold({"host matmul": value}) for value in wanted.values())
    return host_suits and flags.hold({"matmul": wanted["matmul"]})


def _device_type(module: nn.Module, inputs: Any) -> str:
    for parameter in module.parameters():
        return parameter.device.type
    for leaf in tree_leaves(inputs):
        if isinstance(leaf, Tensor):
            return leaf.device.type
    return "cpu"


def _widened(result: Any) -> Any:
    has_doubles = any(tensor.dtype == torch.float64 for tensor in floats_in(result))
    return result if has_doubles else cast_floats(result, torch.float32)
