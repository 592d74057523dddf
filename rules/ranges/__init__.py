"""The FP4xx rules check ranges and casts."""
