"""Reads `[tool.fplint]`. The nearest pyproject.toml that has the table governs a file."""

import difflib
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fplint.domain.errors import FplintError
from fplint.workspace.notices import UNCHECKED
from fplint.workspace.patterns import Patterns, is_pattern
from fplint.workspace.rules import apply_selectors, codes_of, default_codes

_KEYS = ("select", "extend-select", "ignore", "exclude", "per-file-ignores", "baseline", "assume")
_HALF_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Selection:
    """A selection is one layer of choices: the settings file's, or the command line's on top of it."""

    select: tuple[str, ...] | None = None
    extend: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    assume: tuple[str, ...] | None = None

    def assumed_over(self, dtypes: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the dtypes that this layer assumes, or else the given ones, from the layer below."""
        for name in self.assume or ():
            if name not in _HALF_DTYPES:
                raise FplintError(f"cannot assume {name!r}: choose from {', '.join(_HALF_DTYPES)}")
        return dtypes if self.assume is None else tuple(_HALF_DTYPES[name] for name in self.assume)

    def applied_to(self, enabled: frozenset[str]) -> frozenset[str]:
        if self.select is not None:
            enabled &= UNCHECKED  # a file that was not checked must not pass for a clean one
        return apply_selectors(enabled, (*(self.select or ()), *self.extend), self.ignore)


@dataclass(frozen=True)
class LintSettings:
    enabled: frozenset[str]
    exclude: Patterns
    per_file_ignores: tuple[tuple[Patterns, frozenset[str]], ...] = ()
    baseline: Path | None = None
    assume: tuple[str, ...] = ()

    def codes_for(self, path: Path) -> frozenset[str]:
        return self.enabled.difference(*(codes for patterns, codes in self.per_file_ignores if patterns.match(path)))


class SettingsFinder:
    """The finder reads each pyproject.toml once."""

    def __init__(self, command_line: Selection | None = None) -> None:
        self._command_line = command_line or Selection()
        codes, assume = self._command_line.applied_to(default_codes()), self._command_line.assumed_over(())
        self._fallback = LintSettings(codes, Patterns(Path()), assume=assume)
        self._known: dict[Path, LintSettings] = {}

    def for_folder(self, folder: Path) -> LintSettings:
        """Returns the settings of the files in an absolute folder."""
        if folder not in self._known:
            file = folder / "pyproject.toml"
            try:
                table = _read_table(file)
                own = None if table is None else self._parse(table, folder)
            except FplintError as error:
                raise FplintError(f"{file}: {error}") from error
            self._known[folder] = own or (self._fallback if folder == folder.parent else self.for_folder(folder.parent))
        return self._known[folder]

    def _parse(self, table: dict[str, Any], folder: Path) -> LintSettings:
        for key in table:
            if key not in _KEYS:
                close = difflib.get_close_matches(key, _KEYS, n=1)
                advice = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(_KEYS)}"
                raise FplintError(f"unknown setting {key!r} in [tool.fplint]: {advice}")
        selection = Selection(
            _strings(table, "select") if "select" in table else None,
            _strings(table, "extend-select"),
            _strings(table, "ignore"),
            _strings(table, "assume"),
        )
        per_file = table.get("per-file-ignores", {})
        if not isinstance(per_file, dict):
            raise FplintError('\'per-file-ignores\' must be a table, such as { "tests/" = ["FP601"] }')
        baseline = table.get("baseline")
        if not isinstance(baseline, str | None):
            raise FplintError("'baseline' must be the name of a file, in quotes")
        return LintSettings(
            self._command_line.applied_to(selection.applied_to(default_codes())),
            _patterns(folder, _strings(table, "exclude")),
            tuple(
                # As in Ruff, a leading "!" means every file but these.
                (
                    _patterns(folder, ("*", pattern) if pattern.startswith("!") else (pattern,)),
                    frozenset().union(*map(codes_of, _strings(per_file, pattern))),
                )
                for pattern in per_file
            ),
            folder / baseline if baseline else None,
            self._command_line.assumed_over(selection.assumed_over(())),
        )


def _read_table(file: Path) -> dict[str, Any] | None:
    try:
        text = file.read_text(encoding="utf-8-sig") if file.is_file() else ""
        # A template or a test fixture that never speaks of fplint need not be valid TOML.
        tools = tomllib.loads(text).get("tool") if "fplint" in text else None
    except OSError as error:
        raise FplintError(f"cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FplintError("is not UTF-8, as TOML must be: save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FplintError(f"is not valid TOML: {error}") from error
    table = tools.get("fplint") if isinstance(tools, dict) else None
    if table is not None and not isinstance(table, dict):
        raise FplintError("[tool.fplint] must be a table")
    return table


def _strings(table: dict[str, Any], key: str) -> tuple[str, ...]:
    value = table.get(key, [])
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise FplintError(f'{key!r} must be a list of strings, such as ["a", "b"], not {value!r}')
    return tuple(value)


def _patterns(folder: Path, lines: tuple[str, ...]) -> Patterns:
    # People write "./build" for the anchored "/build", which in .gitignore would match nothing.
    lines = tuple(line[1:] if line.startswith("./") else line for line in lines)
    for line in lines:
        if not is_pattern(line):
            raise FplintError(f"{line!r} is not a valid pattern: the syntax is that of .gitignore")
    return Patterns(folder, lines)
