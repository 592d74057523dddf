"""Which layers can take which quantised scheme, and why the others cannot."""

from collections.abc import Mapping, Sequence

from torch import fx, nn

from fplint.domain.results import NO_WEIGHT
from fplint.domain.schemes import Scheme
from fplint.profiler.capture.graph import Trace, consumers, info, producer
from fplint.runtime.apply import modules_of
from fplint.runtime.apply.quantising import Obstacles

Refusals = Mapping[str, Mapping[Scheme, str]]  # by layer: the reason, for each scheme that it cannot take


def refusals_of(model: nn.Module, trace: Trace, schemes: Sequence[Scheme]) -> Refusals:
    """Return why layers cannot take low-bit schemes."""
    low_bit = [scheme for scheme in schemes if scheme.is_low_bit]
    modules = modules_of(model) if low_bit else {}
    obstacles = Obstacles(modules)

    def reason(layer: str, scheme: Scheme) -> str:
        if not any(producer(each) in trace.weights for node in trace.layers[layer] for each in node.all_input_nodes):
            return NO_WEIGHT
        if layer not in modules:
            return "it is no module of the model"
        if scheme.activation.format.is_integer and any(0 in (info(node).shape or ()) for node in trace.layers[layer]):
            return "it can be given an empty input, on which torchao fails"
        return obstacles.of(layer, scheme) or _other_use(layer, trace)

    return {layer: {scheme: why for scheme in low_bit if (why := reason(layer, scheme))} for layer in trace.layers}


def _other_use(layer: str, trace: Trace) -> str:
    """Say what else the model does with the layer or its weight, which a quantised tensor does not support."""
    nodes = trace.layers[layer]
    if any(info(node).site.backward for node in nodes):
        return "the model differentiates through it"
    users = consumers(producer(nodes[0].all_input_nodes[-1]))
    other = next((info(user).site for user in users if user not in nodes), None)
    return f"its weight is also used at {other}" if other else ""


def fits_fp8_kernel(nodes: Sequence[fx.Node]) -> bool:
    """Whether these are plain matmuls whose right operand's sizes are multiples of 16."""
    return all(
        info(node).name in ("mm", "addmm")
        and not info(node).fused
        and all(size % 16 == 0 for size in info(node.all_input_nodes[-1]).shape or ())
        for node in nodes
    )
