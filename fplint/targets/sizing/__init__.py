"""Make a subject small enough to profile in FP64."""

from fplint.targets.sizing.fitting import fit
from fplint.targets.sizing.forecast import duration
from fplint.targets.sizing.weights import built_if_it_fits, refuse_if_weights_too_large

__all__ = ["built_if_it_fits", "duration", "fit", "refuse_if_weights_too_large"]
