"""FP3xx: autocast and loss scaling."""
