"""Finding the model inside the wrappers that users pass around in its place."""

from typing import Any

from torch import nn

from fplint.ops.private import uncompiled


def unwrap(model: Any) -> Any:
    """Return the module or function inside torch.compile, DataParallel, DistributedDataParallel and Fabric."""
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = model.module if is_parallel or type(model).__name__ == "_FabricModule" else uncompiled(model)
    return model if inner is model else unwrap(inner)
