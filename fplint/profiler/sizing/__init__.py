"""Making a subject small enough to profile in FP64."""

from fplint.profiler.sizing.fitting import fit

__all__ = ["fit"]
