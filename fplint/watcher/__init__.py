"""Watch a real run: test every step for NaN, inspect a few steps closely, and replay the one that fails."""
