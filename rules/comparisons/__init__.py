"""The FP6xx rules check comparisons."""
