"""The FP5xx rules find unstable formulas."""
