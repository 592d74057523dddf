"""Finds the rules, and chooses among them by code."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from fplint.domain.errors import FplintError
from fplint.domain.hazards import HAZARDS, HazardKind
from fplint.workspace.notices import NOTICES, Notice

if TYPE_CHECKING:
    from fplint.lint import Rule

_PACKAGE = "fplint_rules"
# Without libcst there are no rules, but a watched run still reads settings, which may name some.
_HAS_LINTER = find_spec("libcst") is not None
_LIKE_A_RULE = re.compile(r"FP[0-8]\d{0,2}|\w+(-\w+)+")


def rules_folder() -> Path:
    return Path(import_module(_PACKAGE).__path__[0])


@cache
def all_rules() -> tuple[Rule, ...]:
    """Returns every rule, in the order of their codes."""
    root = rules_folder()
    names = (".".join(path.relative_to(root).with_suffix("").parts) for path in root.rglob("[a-z]*.py"))
    modules = (import_module(f"{_PACKAGE}.{name}") for name in names)
    return tuple(sorted((module.RULE for module in modules if hasattr(module, "RULE")), key=lambda rule: rule.code))


@cache
def catalogue() -> dict[str, Rule | Notice]:
    """Returns everything that `check` can report, by code."""
    entries: list[Rule | Notice] = [*NOTICES, *all_rules()]
    return {entry.code: entry for entry in entries}


@cache
def documented() -> dict[str, Rule | Notice | HazardKind]:
    """Returns everything that has a code and a page: what `check` reports, and what runs measure."""
    return {**(catalogue() if _HAS_LINTER else {}), **HAZARDS}


def default_codes() -> frozenset[str]:
    return frozenset(code for code, entry in documented().items() if isinstance(entry, HazardKind) or entry.default)


def codes_of(selector: str) -> frozenset[str]:
    """Returns the codes that "FP201", a prefix such as "FP2", a rule's name or "ALL" stands for."""
    prefix = _prefix(selector)
    codes = frozenset(code for code in documented() if code.startswith(prefix))
    may_be_unloaded = not _HAS_LINTER and _LIKE_A_RULE.fullmatch(prefix)
    if not (codes and prefix.startswith("FP")) and not may_be_unloaded:
        raise FplintError(f"no rule matches {selector!r}: `fplint rule` lists the codes")
    return codes


def apply_selectors(enabled: frozenset[str], select: Iterable[str], ignore: Iterable[str]) -> frozenset[str]:
    """Switches codes on and off. The longer prefix wins, and `ignore` wins a tie."""
    choices = [(selector, True) for selector in select] + [(selector, False) for selector in ignore]
    for selector, on in sorted(choices, key=lambda choice: len(_prefix(choice[0]))):
        enabled = enabled | codes_of(selector) if on else enabled - codes_of(selector)
    return enabled


def _prefix(selector: str) -> str:
    aliases = {entry.name.upper(): code for code, entry in documented().items()} | {"ALL": "FP"}
    word = selector.strip().upper()
    return aliases.get(word, word)
