"""FP2xx: weight updates."""
