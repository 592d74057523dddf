"""The names by which saved models refer to fplint. They must stay importable from here."""

from fplint.runtime.apply.layers import Setting, _blank, _rebuilt

__all__ = ["Setting", "_blank", "_rebuilt"]
