"""FP6xx: comparisons."""
