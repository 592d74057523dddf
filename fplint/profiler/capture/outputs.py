"""Naming the tensors that a model returns."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fplint.ops.containers import named_leaves


def named_tensors(output: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in an output, but not a key-value cache's or those in private attributes."""

    def is_cache(value: Any) -> bool:
        return any(cls.__name__.endswith("Cache") for cls in type(value).__mro__)

    for name, value in named_leaves(output, objects=True, private=False, is_leaf=is_cache):
        if isinstance(value, Tensor) and "past_key_values" not in name:
            yield name if name[:1].isalpha() else f"output{name}", value.to_dense()
