"""Finds the source of a file's first-party imports, without running anything."""

import hashlib
import os
import sys
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from fplint.workspace.notices import Uncheckable
from fplint.workspace.sources import decode, read

_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py", "setup.cfg")
INSTALLED = ("site-packages", "dist-packages")

# What a lookup gave, to tell later whether it would give the same: a name, and a digest or "" for a miss.
Lookups = tuple[tuple[str, str], ...]


def project_root(folder: Path) -> Path | None:
    return next((above for above in (folder, *folder.parents) if any(_has(above, m) for m in _PROJECT_MARKS)), None)


class Imports:
    """This callable gives the source of one file's imports, and remembers its answers for the cache."""

    def __init__(self, file: Path) -> None:
        self._folder = file.parent
        self._sources: dict[str, str | None] = {}

    def __call__(self, name: str) -> str | None:
        if name not in self._sources:
            self._sources[name] = self._load(name)
        return self._sources[name]

    @property
    def lookups(self) -> Lookups:
        return tuple((name, _digest(source)) for name, source in self._sources.items())

    def agree_with(self, lookups: Lookups) -> bool:
        return all(_digest(self(name)) == digest for name, digest in lookups)

    def _load(self, name: str) -> str | None:
        parts = [part for part in name.split(".") if part]
        for root in self._roots_for(name):
            base = root.joinpath(*parts)
            files = [base / "__init__.py", Path(f"{base}.py")] if parts else [base / "__init__.py"]
            for file in files:
                try:
                    return decode(file, read(file)).text
                except Uncheckable:
                    continue
        return None

    def _roots_for(self, name: str) -> Iterable[Path]:
        if level := len(name) - len(name.lstrip(".")):
            return [self._folder, *self._folder.parents][level - 1 : level]
        top = name.partition(".")[0]
        # A package's own `logging.py` is not what `import logging` means, and other installed packages are not ours.
        shadowing = top in sys.stdlib_module_names or top in ("torch", "numpy")
        return (
            root
            for root in self._search_path
            if not (shadowing and _has(root, "__init__.py"))
            and (root.name not in INSTALLED or self._folder.is_relative_to(root / top))
        )

    @cached_property
    def _search_path(self) -> list[Path]:
        """Returns the file's folder and those above it, as far as its project reaches, and the project's src/."""
        folders = [self._folder, *self._folder.parents]
        outside_package = next((folder for folder in folders if not _has(folder, "__init__.py")), self._folder)
        here = Path.cwd()
        root = project_root(outside_package) or (here if here in outside_package.parents else outside_package)
        installed = [folder for folder in folders if folder.name in INSTALLED]
        root = max([root, *installed], key=lambda folder: len(folder.parts))
        return [*folders[: folders.index(root) + 1], root / "src"]


def _has(folder: Path, name: str) -> bool:
    return os.path.exists(folder / name)  # noqa: PTH110  (Path.exists raises where permission is denied)


def _digest(source: str | None) -> str:
    return "" if source is None else hashlib.sha256(source.encode("utf-8", "surrogatepass")).hexdigest()
