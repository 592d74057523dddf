"""The FP3xx rules check autocast and loss scaling."""
