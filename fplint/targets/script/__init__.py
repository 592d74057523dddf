"""Run an unmodified script as far as its first few model calls, and take what it has built."""

from fplint.targets.script.run import NoModelCall, script_subjects

__all__ = ["NoModelCall", "script_subjects"]
