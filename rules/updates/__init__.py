"""The FP2xx rules check weight updates."""
