"""Making a subject small enough to profile in FP64."""

from fplint.profiler.sizing.fitting import fit
from fplint.profiler.sizing.weights import built_if_it_fits, refuse_if_weights_too_large

__all__ = ["built_if_it_fits", "fit", "refuse_if_weights_too_large"]
