"""What `os.scandir` returns for a folder of the view."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Self


class Listing(Iterator[Any]):
    """Iterates over a folder's entries.

    `native` lists the real folder. It is given if the view has not changed that, to save a `stat` for each file.
    """

    def __init__(self, given: Any, folder: str, names: list[Any], native: Callable[[], Any] | None) -> None:
        known = {}
        if native:
            with suppress(OSError), native() as entries:
                known = {entry.name: entry for entry in entries if not entry.is_symlink()}
        self._entries = (known.get(name) or _DirEntry(given, folder, name) for name in names)

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries.close()


class _DirEntry:
    """Stands in for `os.DirEntry`, which cannot be made or subclassed in Python."""

    def __init__(self, given: Any, folder: str, name: Any) -> None:
        self.name = name
        self.path = name if isinstance(given, int) else os.path.join(given, name)
        self._absolute = os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, kind: Callable[[int], bool], follow: bool) -> bool:
        try:
            return kind(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False
