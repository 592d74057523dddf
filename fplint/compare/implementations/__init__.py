"""Compare two implementations by running both in FP64, where rounding vanishes. `pipeline` lists the stages."""
