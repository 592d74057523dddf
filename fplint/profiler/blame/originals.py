"""Finding what each constant of a narrow run was before it was rounded."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, fx

from fplint.ops.table import is_dense
from fplint.profiler.capture.graph import Trace, info
from fplint.profiler.capture.memory import Layout


def originals_of(
    trace: Trace, outside: Mapping[str, tuple[Tensor, Tensor]], reference: Trace
) -> tuple[dict[fx.Node, Tensor], dict[fx.Node, str]]:
    """Return the unrounded values of the constants that have any, and the names of those that came from outside.

    A literal or a random draw has no name, and is known by its value.
    """
    named = {_key(now): name for name, (now, _) in outside.items()}
    by_shape = defaultdict(list)
    for node in reference.constants.keys() - reference.weights:
        by_shape[info(node).shape].append(node)
    originals, names = {}, {}
    for node, value in trace.constants.items():
        if not info(node).floating:
            continue
        if (name := named.get(_key(value))) is not None:
            found: Iterable[Tensor] = [outside[name][1]]
            names[node] = name
        else:
            alike = sorted(by_shape[info(node).shape], key=lambda each: (info(each).site != info(node).site, each.name))
            found = (each for each in map(reference.constants.__getitem__, alike) if _rounds_to(each, value))
        if (original := next(iter(found), value)).itemsize > value.itemsize:
            originals[node] = original
    return originals, names


def _key(tensor: Tensor) -> object:
    if tensor.layout == torch.strided:
        return tensor.untyped_storage().data_ptr(), Layout.of(tensor)
    return tensor.layout, tensor.shape, tensor.dtype, float(tensor.to_dense().float().sum())


def _rounds_to(original: Tensor, value: Tensor) -> bool:
    are_alike = is_dense(original) and is_dense(value) and original.is_floating_point() and value.itemsize > 1
    return are_alike and original.itemsize > value.itemsize and original.to(value).equal(value)
