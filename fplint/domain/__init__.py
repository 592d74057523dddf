"""Frozen values that need neither torch nor libcst."""
