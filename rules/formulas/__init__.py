"""FP5xx: unstable formulas."""
