"""Matches path patterns in the syntax of .gitignore, which the settings use too."""

import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class Patterns:
    base: Path
    lines: tuple[str, ...] = ()

    def match(self, path: Path, *, folder: bool = False) -> bool | None:
        """Returns True if the path matches, False if a `!` pattern takes it back, and None if no pattern applies."""
        depth = len(self.base.parts)
        if not self.lines or len(path.parts) <= depth or path.parts[:depth] != self.base.parts:
            return None
        name = os.fsencode("/".join(path.parts[depth:])).decode(errors="surrogateescape")  # in any locale
        return _compile(self.lines).check_file(f"{name}/" if folder else name).include


def is_pattern(line: str) -> bool:
    try:
        _compile.__wrapped__((line,))
    except ValueError:
        return False
    return True


@lru_cache(maxsize=256)
def _compile(lines: tuple[str, ...]) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # slow to import, and most one-file runs match no pattern

    return GitIgnoreSpec.from_lines(lines)
