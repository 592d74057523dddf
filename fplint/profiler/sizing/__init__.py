"""Making a subject small enough to profile in FP64."""

from fplint.profiler.sizing.fitting import fit, refuse_if_weights_too_large

__all__ = ["fit", "refuse_if_weights_too_large"]
