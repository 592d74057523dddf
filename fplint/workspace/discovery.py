"""Finds the files that a run checks."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Set
from pathlib import Path

from fplint.domain.errors import FplintError
from fplint.domain.files import display_path
from fplint.workspace.patterns import Patterns, is_pattern
from fplint.workspace.settings import SettingsFinder

MAX_ENTRIES = 200_000  # files and folders that are listed for evidence, since a project may hold its data too

_SUFFIXES = (".py", ".ipynb")
_SKIPPED_FOLDERS = frozenset(
    {".eggs", ".git", ".hg", ".ipynb_checkpoints", ".nox", ".svn", ".tox", ".venv"}
    | {"__MACOSX", "__pycache__", "__pypackages__", "node_modules", "site-packages", "venv"}
)
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def absolute(path: str | Path) -> Path:
    """Returns the absolute path without `..`, but with symbolic links left as the user named them."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def is_excluded(file: Path, finder: SettingsFinder) -> bool:
    """Returns whether settings above the file exclude it, or a folder on the way to it."""
    way = [*reversed(file.parents), file][1:]
    return any(finder.for_folder(step.parent).exclude.match(step, folder=step != file) for step in way)


def discover(
    paths: Iterable[str], finder: SettingsFinder, complain: Callable[[str], None], *, force_exclude: bool
) -> list[Path]:
    """Returns the absolute paths to check, in order. What is named is checked even if a pattern would skip it."""
    found: list[Path] = []
    for name in paths:
        path = absolute(name)
        try:
            path.lstat()
            if path.is_dir():
                found += _walk(path, finder, complain)
            elif not (force_exclude and is_excluded(path, finder)):
                found.append(path)
        except OSError as error:
            complain(f"cannot check {name}: {error.strerror}")
        except FplintError as error:
            complain(str(error))
    # A file that is reached by two names is checked and fixed once, under its own if that is among them.
    by_target = {os.path.realpath(path): path for path in sorted(found, key=lambda path: not os.path.islink(path))}  # noqa: PTH114
    return sorted(by_target.values())


def project_files(root: Path, finder: SettingsFinder, suffixes: tuple[str, ...], skipped: Set[str]) -> Iterator[Path]:
    """Yields the files that `fplint check` would see from the root if it took these suffixes, the shallowest first."""
    return _walk(root, finder, lambda problem: None, suffixes, _SKIPPED_FOLDERS | skipped, MAX_ENTRIES)


def _walk(
    top: Path,
    finder: SettingsFinder,
    complain: Callable[[str], None],
    suffixes: tuple[str, ...] = _SUFFIXES,
    skipped: Set[str] = _SKIPPED_FOLDERS,
    entries_left: float = math.inf,
) -> Iterator[Path]:
    above = [ignores for folder in _repository_above(top) for ignores in _ignore_files(folder)]
    pending = [(top, [ignores for ignores in above if not ignores.match(top, folder=True)])]
    for folder, inherited in pending:
        try:
            with os.scandir(folder) as listing:
                entries = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing)
            names = {name for name, _ in entries}
            if folder != top and not names.isdisjoint(_ENVIRONMENT_MARKS):
                continue
            exclude = finder.for_folder(folder).exclude
        except OSError as error:
            complain(f"cannot list {display_path(folder)}: {error.strerror}")
            continue
        except FplintError as error:
            complain(str(error))
            continue
        ignores = inherited if names.isdisjoint((".git", ".gitignore")) else [*inherited, *_ignore_files(folder)]
        layers = ignores if exclude.match(top, folder=True) else [*ignores, exclude]
        for name, is_folder in entries:
            # Emacs locks a file with a dangling link named ".#name", and macOS keeps metadata in "._name".
            is_wanted = (
                name not in skipped if is_folder else name.lower().endswith(suffixes) and name[:2] not in (".#", "._")
            )
            if is_wanted and not _skipped(path := folder / name, is_folder, layers):
                if is_folder:
                    pending.append((path, ignores))
                else:
                    yield path
        if (entries_left := entries_left - len(entries)) <= 0:
            return


def _skipped(path: Path, is_folder: bool, layers: list[Patterns]) -> bool:
    matches = (patterns.match(path, folder=is_folder) for patterns in reversed(layers))
    return next((match for match in matches if match is not None), False)


def _repository_above(path: Path) -> list[Path]:
    """Returns the folders whose ignore files reach `path`, outermost first: up to the repository, or else to here."""
    folders = [path, *path.parents]
    repositories = (folder for folder in folders if (folder / ".git").exists())
    root = next(repositories, Path.cwd())
    return [folder for folder in reversed(path.parents) if root in folders and folder.is_relative_to(root)]


def _ignore_files(folder: Path) -> Iterator[Patterns]:
    for name in (".git/info/exclude", ".gitignore"):
        try:
            text = (folder / name).read_text(encoding="utf-8-sig", errors="surrogateescape")
        except OSError:
            continue
        yield Patterns(folder, tuple(filter(is_pattern, text.split("\n"))))  # git skips malformed lines too
