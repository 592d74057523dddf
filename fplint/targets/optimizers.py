"""Build the same optimizer for a copy of its model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fplint.targets.definitions.construction import signature_of

_NOT_COPIED = ("params", "param_names", "initial_lr", "foreach", "capturable")


def optimizer_factory(
    optimizer: Optimizer, names: Mapping[int, str], rates: Sequence[float] | None = None
) -> Callable[[nn.Module], Optimizer]:
    """Return a builder of this optimizer's kind, groups and settings, without state, for the weights in `names`."""
    groups: list[dict[str, Any]] = []
    for index, group in enumerate(optimizer.param_groups):
        if own := [names[id(weight)] for weight in group["params"] if id(weight) in names]:
            rate = {"lr": rates[index]} if rates and group.get("lr") is not None else {}
            groups.append(_settings(group) | rate | {"params": own})
    kind = type(optimizer)
    accepted = signature_of(kind).parameters
    defaults = {key: value for key, value in _settings(optimizer.defaults).items() if key in accepted}

    def factory(twin: nn.Module) -> Optimizer:
        own = [group | {"params": list(map(twin.get_parameter, group["params"]))} for group in groups]
        return kind(own, **defaults)

    return factory


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_COPIED}
