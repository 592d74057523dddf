"""The FP7xx rules find suspects: common patterns that are bugs only for some values."""
