"""Giving linear layers a low-bit scheme through torchao, or emulating one where torchao cannot."""

import importlib
import importlib.util
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fplint.domain.errors import FplintError
from fplint.domain.schemes import Scheme, TorchaoConfig
from fplint.numerics.quantisers import quantised
from fplint.numerics.rounding import dtype_of
from fplint.ops.private import dispatch_modes_off
from fplint.runtime.apply import layers

INSTALL = "pip install 'fplint[quantize]'"
_ANY_BLOCK = 128  # every block size divides it


def has_torchao() -> bool:
    return importlib.util.find_spec("torchao") is not None


class Obstacles:
    """Says why a layer of one model cannot take a scheme."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._owners: dict[Tensor, dict[nn.Module, str]] = defaultdict(dict)
        for path, module in modules.items():
            for weight in module.parameters(recurse=False):
                self._owners[weight].setdefault(module, path)

    def of(self, path: str, scheme: Scheme) -> str:
        """Return the reason, or "" if there is none."""
        assert scheme.torchao
        module, parent = self._modules[path], self._modules[path.rpartition(".")[0]]
        if not isinstance(module, nn.Linear) or isinstance(parent, nn.MultiheadAttention):
            kind = parent if isinstance(parent, nn.MultiheadAttention) else module
            return f"a {type(kind).__name__} is no nn.Linear"
        if layers.original(module).forward is not nn.Linear.forward or not isinstance(module.weight, nn.Parameter):
            return "it computes its weight or its result in its own way"
        if type(module.weight) is not nn.Parameter:
            return "its weight is already quantised, or sharded"
        if sharers := [name for other, name in self._owners[module.weight].items() if other is not module]:
            return f"it shares its weight with {sharers[0] or 'the root'}"
        for side, size, step in zip(("outputs", "inputs"), module.weight.shape, scheme.torchao.multiples, strict=True):
            if size % step or not size:
                return f"its {side} are no multiple of {step}"
        if module.weight.is_meta:
            return "its weight is not loaded"
        peaks = module.weight.detach().abs().amax(1, keepdim=True).to(dtype_of(scheme.result))
        if not quantised(functional.pad(peaks, (0, _ANY_BLOCK - 1)), scheme.weight).isfinite().all():
            return "zeros in its weight would become NaN" if peaks.isfinite().all() else "its weight is not finite"
        return ""


@dataclass(frozen=True)
class Quantised:
    weight: nn.Parameter
    rounds_input: bool  # the scheme quantises the input, and torchao does not
    is_emulated: bool


def quantise(weights: Mapping[nn.Module, tuple[Scheme, Tensor]], *, needs_torchao: bool) -> dict[nn.Module, Quantised]:
    """Return each layer's new weight. No layer is changed, so a failure leaves the model as it was."""
    if weights and needs_torchao and not has_torchao():
        names = " and ".join(dict.fromkeys(scheme.name for scheme, _ in weights.values()))
        raise FplintError(f"the plan uses {names}, which torchao applies: {INSTALL}")
    with dispatch_modes_off():
        return {module: _quantised(scheme, weight.detach()) for module, (scheme, weight) in weights.items()}


def _quantised(scheme: Scheme, weight: Tensor) -> Quantised:
    assert scheme.torchao
    if not has_torchao():
        values = quantised(weight, scheme.weight).to(weight.dtype)
        return Quantised(nn.Parameter(values, requires_grad=False), scheme.activation.is_scaled, True)
    config = config_on(scheme, weight.device)
    try:
        made = _through_torchao(config, scheme.weight.block(weight.shape[1]), weight)
    except Exception as error:
        version = importlib.import_module("torchao").__version__
        raise FplintError(f"torchao {version} cannot apply {scheme.name} to {weight.dtype}: {error!r}") from error
    return Quantised(made, config.weights_only, config is not scheme.torchao.config)


@cache
def config_on(scheme: Scheme, device: torch.device) -> TorchaoConfig:
    """Return the scheme's own config where the device has its kernel, and otherwise the stand-in."""
    assert scheme.torchao
    own, elsewhere = scheme.torchao.config, scheme.torchao.elsewhere
    if elsewhere is None or device.type == "cpu":
        return elsewhere or own
    ones = torch.ones(_ANY_BLOCK, _ANY_BLOCK, dtype=dtype_of(scheme.result), device=device)
    try:
        functional.linear(ones, _through_torchao(own, _ANY_BLOCK, ones))
    except Exception:
        return elsewhere
    return own


def _through_torchao(config: TorchaoConfig, block: int, weight: Tensor) -> nn.Parameter:
    names: dict[str, Any] = {"torch": torch}
    for module in ("torchao.quantization", *config.modules):
        names |= vars(importlib.import_module(module))
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight.contiguous(), requires_grad=False)
    built = eval(config.code.format(block=block), names)
    names["quantize_"](nn.Sequential(layer), names["FqnToConfig"]({"0": built}), filter_fn=None)
    if type(layer.weight) is nn.Parameter:
        raise ValueError("the weight was left as it is")
    return layer.weight
