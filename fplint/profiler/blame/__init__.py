"""Each source line's share of a run's error, and a repair that a rerun has proven."""
