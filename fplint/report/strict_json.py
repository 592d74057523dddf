"""Write JSON that every parser accepts."""

import json
import math
from collections.abc import Mapping
from typing import Any


def dumps(value: Any) -> str:
    return json.dumps(finite(value), indent=2, allow_nan=False)


def finite(value: Any) -> Any:
    """Return the value as plain dicts and lists, with None for each NaN and infinity."""
    if isinstance(value, Mapping):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
