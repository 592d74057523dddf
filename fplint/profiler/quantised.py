"""What a profile says of its low-bit layers: what really ran, and what it takes to write them as torchao's code."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import version

import torch
from torch import nn

from fplint.domain.plans import WIDE, Plan
from fplint.domain.recipes import RECIPES
from fplint.domain.results import Quantisation
from fplint.domain.schemes import Scheme
from fplint.profiler.capture.graph import Trace
from fplint.runtime.apply import modules_of
from fplint.runtime.apply.quantising import INSTALL, config_on, has_torchao


def quantisation_of(plan: Plan, model: nn.Module, holding_frequencies: Sequence[str]) -> Quantisation | None:
    if not plan.low_bit:
        return None
    modules = modules_of(model)
    widths = {layer: getattr(modules[layer], "in_features", 1) for layer in plan.low_bit}
    uncast = tuple(
        layer
        for layer in holding_frequencies
        if layer and RECIPES[plan.recipe].kind == "cast" and plan.overrides.get(layer) not in (None, WIDE)
        if next(modules[layer].parameters(), None) is None
    )
    blocks = {layer: each.weight.block(widths[layer]) for layer, each in plan.low_bit.items()}
    fused = (each for each in modules.values() if isinstance(each, nn.TransformerEncoderLayer))
    return Quantisation(blocks, uncast, has_torchao(), has_fast_path=any(fused))


def not_reached(model: nn.Module, trace: Trace) -> Iterator[str]:
    modules = modules_of(model)
    ran = {each for layer in trace.layers if layer in modules for each in _with_its_projection(modules[layer])}
    if idle := [path for path, module in modules.items() if isinstance(module, nn.Linear) and module not in ran]:
        more = f" and {len(idle) - 1} more linear layers" if idle[1:] else ""
        yield f"{idle[0]}{more} did not run on the first batch, and so cannot be ranked or quantised."


def _with_its_projection(module: nn.Module) -> Iterable[nn.Module]:
    return module.modules() if isinstance(module, nn.MultiheadAttention) else (module,)


def how_they_ran(schemes: Sequence[Scheme], device: torch.device) -> Iterator[str]:
    if not schemes:
        return
    if not has_torchao():
        yield f"Low-bit layers were emulated, and not tried on fp16. To verify and apply the real ones: {INSTALL}"
        return
    real = [each.name for each in schemes if each.torchao and config_on(each, device) is each.torchao.config]
    others = [each.name for each in schemes if each.name not in real]
    ran = [f"{', '.join(real)} ran in torchao {version('torchao')}"] if real else []
    ran += (
        [f"{', '.join(others)} had torchao's weights and an emulated kernel, which this machine lacks"]
        if others
        else []
    )
    yield f"Of the low-bit schemes, {'; '.join(ran)}."
