"""Watching a real run: a tripwire on every step, a look at a few, and a replay of the one that fails."""
