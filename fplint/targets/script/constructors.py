"""Act on the objects that a script builds, by patching their classes' `__init__`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from fplint.ops.patches import Patches
from fplint.targets.signatures import signature_of


def after_init(patches: Patches, kind: Any, act: Callable[[Any], object]) -> None:
    """Call `act` with each new instance of the class."""
    init = kind.__init__

    @wraps(init)
    def init_and_act(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        act(self)

    patches.set(kind, "__init__", init_and_act)


def adjust_arguments(patches: Patches, kind: Any, adjust: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Build each instance with the arguments that `adjust` returns, by name, in place of the script's own."""
    init = kind.__init__

    @wraps(init)
    def adjusted(*args: Any, **kwargs: Any) -> None:
        arguments = signature_of(init).bind(*args, **kwargs).arguments
        arguments |= adjust(arguments)
        init(arguments.pop("self"), **arguments)

    patches.set(kind, "__init__", adjusted)
