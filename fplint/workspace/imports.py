"""Finds the files that a folder's first-party imports stand for, without running anything."""

import os
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from fplint.lint.project.definitions import NOT_FIRST_PARTY

_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py", "setup.cfg")
INSTALLED = ("site-packages", "dist-packages")


def project_root(folder: Path) -> Path | None:
    return next((above for above in (folder, *folder.parents) if any(_has(above, m) for m in _PROJECT_MARKS)), None)


class Imports:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._found: dict[str, str | None] = {}

    def find(self, name: str) -> str | None:
        """Returns the path of the module that a file in the folder would import by this name."""
        if name not in self._found:
            self._found[name] = next(filter(os.path.isfile, self._candidates(name)), None)
        return self._found[name]

    @cached_property
    def root(self) -> Path:
        """Returns the project's folder. A package that is installed, or is a repository, is a project of its own."""
        folders = self._search_path[:-1]
        return folders[-2] if len(folders) > 1 and self._holds_other_projects(folders[-1]) else folders[-1]

    def _holds_other_projects(self, folder: Path) -> bool:
        return folder.name in INSTALLED or (self._repository is not None and folder == self._repository.parent)

    @cached_property
    def _repository(self) -> Path | None:
        """Returns a project's root that is itself a package, as a plug-in's is."""
        packages = takewhile(lambda folder: _has(folder, "__init__.py"), (self._folder, *self._folder.parents))
        outermost = next(reversed(list(packages)), None)
        return outermost if outermost and project_root(outermost) == outermost else None

    def _candidates(self, name: str) -> Iterable[str]:
        parts = [part for part in name.split(".") if part]
        for root in self._roots_for(name):
            base = os.sep.join((str(root).rstrip(os.sep), *parts))  # noqa: PTH118  (building a Path costs more than the stat)
            yield f"{base}{os.sep}__init__.py"
            if parts:
                yield f"{base}.py"

    def _roots_for(self, name: str) -> Iterable[Path]:
        if level := len(name) - len(name.lstrip(".")):
            return [self._folder, *self._folder.parents][level - 1 : level]
        top = name.partition(".")[0]
        # A package's own `logging.py` is not what `import logging` means, and other installed packages are not ours.
        shadowing = top in NOT_FIRST_PARTY
        return (
            root
            for root in self._search_path
            if not (shadowing and _has(root, "__init__.py"))
            and (not self._holds_other_projects(root) or self._folder.is_relative_to(root / top))
        )

    @cached_property
    def _search_path(self) -> list[Path]:
        """Returns the file's folder and those above it, as far as its project reaches, and the project's src/."""
        folders = [self._folder, *self._folder.parents]
        outside_package = next((folder for folder in folders if not _has(folder, "__init__.py")), self._folder)
        here = Path.cwd()
        root = project_root(outside_package) or (here if here in outside_package.parents else outside_package)
        root = max([root, *filter(self._holds_other_projects, folders)], key=lambda folder: len(folder.parts))
        return [*folders[: folders.index(root) + 1], (self._repository or root) / "src"]


def _has(folder: Path, name: str) -> bool:
    return os.path.exists(folder / name)  # noqa: PTH110  (Path.exists raises where permission is denied)
