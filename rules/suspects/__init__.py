"""The FP7xx rules find suspects: patterns that are common, and that only the values can convict."""
