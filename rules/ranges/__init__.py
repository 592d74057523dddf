"""FP4xx: range and casts."""
