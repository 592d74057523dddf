"""Adapt the user's loss and optimizer to the profiler, which runs them on copies of the model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fplint.domain.errors import FplintError
from fplint.profiler.subject import Batch, Training
from fplint.profiler.usercode import user_code
from fplint.targets.signatures import function_of, signature_of, takes_any_keyword, takes_any_positional

_NOT_COPIED = ("params", "param_names", "initial_lr", "foreach", "capturable")


def training_of(get_loss: Any, get_optimizer: Any, model: nn.Module | None = None) -> Training:
    """Build a `Training` from `get_loss(output, *inputs)` and `get_optimizer(model)`, either of which may be None.

    Given the model, an optimizer that was built for it will do too. It is copied and never stepped.
    """
    # Taken now: while the model is profiled, it holds stand-ins for its weights.
    names = weight_names(model) if model is not None else {}
    return Training(
        partial(call_loss, get_loss) if get_loss else None,
        partial(_optimizer_for, get_optimizer, names) if get_optimizer else None,
    )


def call_loss(get_loss: Any, output: Any, batch: Batch) -> Any:
    """Call the loss with the output, and with as much of the batch as it takes."""
    function = function_of(get_loss)
    parameters = signature_of(function).parameters
    any_keyword, any_positional = takes_any_keyword(function), takes_any_positional(function)
    # Keyword inputs go by name where the function has those names, and otherwise in order.
    named = {key: value for key, value in batch.kwargs.items() if any_keyword or key in parameters}
    ordered = list(batch.args) if named else [*batch.args, *batch.kwargs.values()]
    if not any_positional:
        taken = 1 + len(named) + len(batch.targets) + int(any_keyword)  # the output is one, and so is `**kwargs`
        ordered = ordered[: max(0, len(parameters) - taken)]
    # Labels come last, so `get_loss(output, y)` and `get_loss(output, x, y)` both work.
    free = [name for name in list(parameters)[1 + len(ordered) :] if name not in named]
    if named:
        named |= dict(zip(free, batch.targets, strict=False))
    else:
        ordered += batch.targets if any_positional else batch.targets[: len(free)]
    with user_code("get_loss()"):
        return get_loss(output, *ordered, **named)


def _optimizer_for(get_optimizer: Any, names: Mapping[int, str], twin: nn.Module) -> Optimizer:
    with user_code("get_optimizer()"):
        result = get_optimizer if isinstance(get_optimizer, Optimizer) else get_optimizer(twin)
    if not isinstance(result, Optimizer):
        raise FplintError(f"get_optimizer() gives a {type(result).__name__}: it must give one torch optimizer")
    holds_originals = any(id(weight) in names for weight in weights_of(result))
    with user_code("copying the optimizer"):
        return optimizer_factory(result, names)(twin) if holds_originals else result


def weight_names(model: nn.Module) -> dict[int, str]:
    """Return the parameters' names by their ids."""
    return {id(weight): name for name, weight in model.named_parameters()}


def weights_of(optimizer: Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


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
