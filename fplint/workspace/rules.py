"""Finding the rules: every module of `fplint_rules` that exposes `RULE`."""

import pkgutil
from functools import cache
from importlib import import_module

import fplint_rules
from fplint.lint import Rule


@cache
def all_rules() -> tuple[Rule, ...]:
    """Every rule, in the order of their codes."""
    names = (module.name for module in pkgutil.walk_packages(fplint_rules.__path__, f"{fplint_rules.__name__}."))
    rules = (module.RULE for module in map(import_module, names) if hasattr(module, "RULE"))
    return tuple(sorted(rules, key=lambda rule: rule.code))
