"""This package holds frozen values that need neither torch nor libcst."""
