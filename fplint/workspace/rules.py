"""Finds the rules, and chooses among them by code."""

from collections.abc import Iterable
from functools import cache
from importlib import import_module
from pathlib import Path

from fplint.domain.errors import FplintError
from fplint.domain.hazards import HAZARDS, HazardKind
from fplint.lint import Rule
from fplint.workspace.notices import NOTICES, Notice

_PACKAGE = "fplint_rules"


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
    return {**catalogue(), **HAZARDS}


def default_codes() -> frozenset[str]:
    return frozenset(code for code, entry in catalogue().items() if entry.default).union(HAZARDS)


def codes_of(selector: str) -> frozenset[str]:
    """Returns the codes that "FP201", a prefix such as "FP2", a rule's name or "ALL" stands for."""
    prefix = _prefix(selector)
    codes = frozenset(code for code in documented() if code.startswith(prefix))
    if not codes or not prefix.startswith("FP"):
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
