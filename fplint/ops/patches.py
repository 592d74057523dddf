"""Replace attributes for the length of a `with` block."""

from contextlib import ExitStack
from typing import Any

_INHERITED = object()


class Patches(ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _INHERITED)
        setattr(owner, name, value)
        if before is _INHERITED:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)


def nothing(*args: Any, **kwargs: Any) -> None:
    """Stand in for a function that must not run."""
