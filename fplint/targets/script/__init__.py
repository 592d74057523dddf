"""Run an unmodified script as far as its first few model calls, and take what it has built."""
