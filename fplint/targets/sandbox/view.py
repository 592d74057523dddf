"""A copy-on-write view of the file system.

As in overlayfs, each name has an upper path, in a scratch folder that mirrors the tree, and a lower path, which is
never changed. A record in the upper folder says where a name's lower path is after a rename, or that it has none
after a delete, so neither copies anything. All state is on disk, which lets several processes share one view.
"""

import errno
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from os import access, chmod, getcwd, listdir, lstat, mkdir, readlink, replace, rmdir, symlink, unlink, utime
from os.path import basename, dirname, join
from shutil import copyfileobj
from typing import NamedTuple

# The functions imported by name above stay the real ones: `redirects` leaves this module alone.
_open = open

HIDDEN = ".fplint-view"  # an upper folder's records, and the start of the name of a copy in progress
_MOST_LINKS, _CACHED_FOLDERS = 40, 4096


class Entry(NamedTuple):
    path: str  # in the view, absolute and with no symbolic link on the way
    upper: str
    lower: str  # "" if there is none
    mode: int  # 0 if the name does not exist
    is_upper: bool  # the upper path exists
    is_real: bool = False  # it lies in a writable folder, and its upper path is the real one

    @property
    def location(self) -> str:
        """The path to read."""
        return self.upper if self.is_upper or not self.lower else self.lower

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def require_folder(self) -> None:
        if not self.is_folder:
            raise error(errno.ENOTDIR if self.mode else errno.ENOENT)


def error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class View:
    def __init__(self, scratch: str, writable: Collection[str]) -> None:
        self._scratch, self._writable = scratch, frozenset(writable)
        self.upper_root = join(scratch, "root")
        # This file grows whenever any process removes or moves a folder or a link, which outdates the resolved folders.
        self._changes = join(scratch, "changes")
        self._note_change()
        self._resolved = lru_cache(_CACHED_FOLDERS)(lambda folder, _changes: self._walk(folder, follow=True))

    def _note_change(self) -> None:
        with _open(self._changes, "ab", buffering=0) as changes:
            changes.write(b".")

    def overlay(self, name: str, lower: str) -> str:
        """Make a folder in the scratch folder that shows `lower`. Native code can create files in it."""
        upper = join(self._scratch, name)
        mkdir(upper)
        _write_record(upper, lower)
        # A path in the mirror, which native code may give, is then in the view too.
        _write_record(self.upper_root, os.sep)
        return upper

    def is_untouched(self, path: object) -> bool:
        """Whether reading the real path is known, at little cost, to give the same. Importing torch reads thousands."""
        is_absolute = isinstance(path, str) and path.startswith(os.sep) and self._scratch not in path
        return is_absolute and not access(self.upper_root, os.F_OK)

    def cwd(self) -> str:
        folder = getcwd()
        return self.path_of(folder) if folder.startswith(self.upper_root + os.sep) else folder

    def path_of(self, upper: str) -> str:
        """Return the name in the view of a path under `upper_root`."""
        rest = upper.removeprefix(self.upper_root)
        return f"{rest[1]}:{rest[2:] or os.sep}" if os.name == "nt" else rest or os.sep

    def find(self, path: str, *, follow: bool = True) -> Entry:
        """Resolve a path as the kernel would, through the view's symbolic links. Its last name need not exist."""
        if not path:
            raise error(errno.ENOENT)
        absolute = path if os.path.isabs(path) else join(self.cwd(), path)
        parent, name = os.path.split(absolute)
        if name not in ("", ".", ".."):
            folder = self._resolved(parent, lstat(self._changes).st_size)
            if not folder.is_upper and _mode(folder.upper):  # it has been copied up since
                folder = folder._replace(is_upper=True)
            if folder.is_folder and not folder.path.startswith("/proc"):
                entry = self.child(folder, name)
                if not (follow and stat.S_ISLNK(entry.mode)):
                    return entry
        return self._walk(absolute, follow=follow)

    def _walk(self, path: str, *, follow: bool) -> Entry:
        trail, names = self._start(path)
        links = 0
        while names:
            name, folder = names.pop(), trail[-1]
            folder.require_folder()
            if name == "..":
                trail = trail[:-1] or trail
            elif folder.path == "/proc":  # its links lead to pipes and to deleted files
                special = join(folder.path, name, *reversed(names))
                return Entry(special, special, "", _mode(special), is_upper=True, is_real=True)
            elif name != ".":
                entry = self.child(folder, name)
                if not stat.S_ISLNK(entry.mode) or not (names or follow):
                    trail.append(entry)
                    continue
                if (links := links + 1) > _MOST_LINKS:
                    raise error(errno.ELOOP)
                trail, inner = self._start(join(folder.path, readlink(entry.location)))
                names += inner
        if path.endswith(os.sep) and trail[-1].mode and not trail[-1].is_folder:
            raise error(errno.ENOTDIR)
        return trail[-1]

    def _start(self, path: str) -> tuple[list[Entry], list[str]]:
        """Split an absolute path into its root and its names, last name first."""
        drive, rest = os.path.splitdrive(path.replace("/", os.sep))
        upper = join(self.upper_root, drive.strip("\\?:")) if drive else self.upper_root
        root = Entry(drive + os.sep, upper, drive + os.sep, stat.S_IFDIR, is_upper=bool(_mode(upper)))
        return [root], [name for name in reversed(rest.split(os.sep)) if name]

    def child(self, folder: Entry, name: str) -> Entry:
        path, upper = join(folder.path, name), join(folder.upper, name)
        lower = folder.lower and join(folder.lower, name)
        if lower == self._scratch:
            return Entry(path, lower, "", stat.S_IFDIR, is_upper=True)
        if folder.is_real or (folder.path in self._writable and folder.lower):
            real = upper if folder.is_real else lower
            return Entry(path, real, "", _mode(real), is_upper=True, is_real=True)
        mode = _mode(upper) if folder.is_upper else 0
        if mode and not stat.S_ISDIR(mode):
            return Entry(path, upper, "", mode, is_upper=True)
        if folder.is_upper:
            lower = _read_record(upper, lower)
        if not lower and path in self._writable and _mode(path) and listdir(path):  # a hidden one has been filled
            lower = path
        lower_mode = _mode(lower) if lower else 0
        return Entry(path, upper, lower if lower_mode else "", mode or lower_mode, is_upper=bool(mode))

    def names(self, folder: Entry) -> list[str]:
        folder.require_folder()
        shown = dict.fromkeys(listdir(folder.lower) if folder.lower else (), True)
        if folder.is_upper:
            shown |= {name: bool(self.child(folder, name).mode) for name in _recorded_names(folder.upper)}
            shown |= {name: not name.startswith(HIDDEN) for name in listdir(folder.upper)}
        if folder.lower == dirname(self._scratch):
            shown[basename(self._scratch)] = False
        return [name for name, exists in shown.items() if exists]

    def copy_up(self, entry: Entry, *, contents: bool = True) -> str:
        """Return a path at which the entry can be changed or made. Only a file's own contents are copied."""
        if entry.is_upper:
            return entry.upper
        self._copy_up_parent(entry)
        if entry.is_folder:
            with suppress(FileExistsError):
                mkdir(entry.upper)
                chmod(entry.upper, stat.S_IMODE(lstat(entry.lower).st_mode) | stat.S_IRWXU)
        elif entry.mode:
            _copy(entry.lower, entry.upper, contents=contents)
            _write_record(entry.upper, "")  # native code may delete the copy
        return entry.upper

    def _copy_up_parent(self, entry: Entry) -> None:
        if entry.is_upper or _mode(dirname(entry.upper)):
            return
        if dirname(entry.path) == entry.path:  # a drive
            mkdir(self.upper_root)
        else:
            self.copy_up(self.find(dirname(entry.path)))

    def vacancy(self, entry: Entry) -> str:
        """Return the path at which to make an entry that must be new."""
        if entry.mode:
            raise error(errno.EEXIST)
        return self.copy_up(entry)

    def make_folder(self, entry: Entry, mode: int) -> None:
        mkdir(self.vacancy(entry), mode)
        if self._is_writable_root(entry):
            _write_record(entry.upper, entry.path)
            self._note_change()

    def _is_writable_root(self, entry: Entry) -> bool:
        """Whether this is a writable folder itself. Its contents are real, but removing it only hides it."""
        return entry.path in self._writable and not entry.is_real

    def remove(self, entry: Entry, *, folder: bool) -> None:
        self._check_removable(entry, folder=folder)
        if entry.lower:
            self._copy_up_parent(entry)
            _write_record(entry.upper, "")
        if entry.is_upper and folder:
            _drop_records(entry.upper)
            rmdir(entry.upper)
        elif entry.is_upper:
            unlink(entry.upper)
        if not stat.S_ISREG(entry.mode):
            self._note_change()

    def _check_removable(self, entry: Entry, *, folder: bool) -> None:
        if not entry.mode:
            raise error(errno.ENOENT)
        if entry.is_folder != folder:
            raise error(errno.ENOTDIR if folder else errno.EISDIR)
        if folder and self.names(entry):
            raise error(errno.ENOTEMPTY)

    def rename(self, source: Entry, target: Entry) -> None:
        if not source.mode:
            raise error(errno.ENOENT)
        if source.path == target.path or (target.mode and _is_same_file(source.location, target.location)):
            return
        if is_within(target.path, source.path):
            raise error(errno.EINVAL)
        if is_within(source.path, target.path):
            raise error(errno.ENOTEMPTY)
        if target.mode:
            self._check_removable(target, folder=source.is_folder)
        if source.is_folder and not target.is_real and any(is_within(root, target.path) for root in self._writable):
            self._move_by_parts(source, target)
            return
        if target.is_real and not source.is_real:
            self._detach(source)
            source = self.find(source.path, follow=False)
        leaves_real = source.is_real and not target.is_real
        if target.mode and (target.is_folder or not source.is_upper or leaves_real):  # else the move replaces it
            self.remove(target, folder=target.is_folder)
        self._copy_up_parent(target)
        if leaves_real:  # to move it would be to delete it with the scratch folder
            source = source._replace(lower=source.upper, is_upper=False)
        if source.is_upper:
            _move(source.upper, target.upper)
        if source.lower or target.lower:
            _write_record(target.upper, source.lower)
        if source.lower and not source.is_real:
            self._copy_up_parent(source)
            _write_record(source.upper, "")
        self._note_change()

    def _move_by_parts(self, source: Entry, target: Entry) -> None:
        """Rename a folder onto a writable one, or onto a parent of one, so that what is in it is kept."""
        if not target.mode:
            self.make_folder(target, 0o777)
        for name in self.names(source):
            self.rename(*(self.find(join(folder.path, name), follow=False) for folder in (source, target)))
        self.remove(self.find(source.path, follow=False), folder=True)

    def _detach(self, entry: Entry) -> None:
        """Copy all that the entry holds to its upper path, which then needs no lower one."""
        self.copy_up(entry)
        if entry.is_folder and not entry.is_real:
            folder = entry._replace(is_upper=True)
            for name in self.names(folder):
                self._detach(self.child(folder, name))
            _drop_records(entry.upper)
            _write_record(entry.upper, "")
            self._note_change()

    def written(self) -> Iterator[tuple[str, int]]:
        """Yield the name and size of each file that exists only in the view."""
        for folder, folders, files in os.walk(self.upper_root):
            folders[:] = [name for name in folders if name != HIDDEN]
            for name in files:
                with suppress(OSError):  # a child process may still be at work
                    yield self.path_of(join(folder, name)), lstat(join(folder, name)).st_size


def is_within(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder + os.sep)


def _mode(path: str) -> int:
    try:
        return lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _is_same_file(first: str, second: str) -> bool:
    return os.path.samestat(lstat(first), lstat(second))


def _record_path(upper: str) -> str:
    return join(dirname(upper), HIDDEN, basename(upper))


def _read_record(upper: str, default: str) -> str:
    try:
        with _open(_record_path(upper), "rb", buffering=0) as record:
            return os.fsdecode(record.read())
    except FileNotFoundError:
        return default


def _write_record(upper: str, lower: str) -> None:
    with suppress(FileExistsError):
        mkdir(join(dirname(upper), HIDDEN))
    with _open(_record_path(upper), "wb") as record:
        record.write(os.fsencode(lower))


def _recorded_names(folder: str) -> list[str]:
    return listdir(join(folder, HIDDEN)) if _mode(join(folder, HIDDEN)) else []


def _drop_records(folder: str) -> None:
    for name in _recorded_names(folder):
        unlink(join(folder, HIDDEN, name))
    with suppress(FileNotFoundError):
        rmdir(join(folder, HIDDEN))


def _copy(source: str, target: str, *, contents: bool = True) -> None:
    """Copy a file or a link with its mode and times. Another process never sees half of it."""
    status, partial = lstat(source), join(dirname(target), f"{HIDDEN}-{os.urandom(6).hex()}")
    try:
        if stat.S_ISLNK(status.st_mode):
            symlink(readlink(source), partial)
        else:
            with _open(partial, "xb") as copy:
                if contents and stat.S_ISREG(status.st_mode):
                    with _open(source, "rb") as original:
                        copyfileobj(original, copy)
            chmod(partial, stat.S_IMODE(status.st_mode))
            utime(partial, ns=(status.st_atime_ns, status.st_mtime_ns))
        if not _mode(target):  # the other one's copy may have been changed since
            replace(partial, target)
    finally:
        with suppress(FileNotFoundError):
            unlink(partial)


def _move(source: str, target: str) -> None:
    """Rename, or copy where the system will not: between disks, or between folders under Linux 5.18's Landlock."""
    try:
        replace(source, target)
    except OSError as refusal:
        if refusal.errno != errno.EXDEV:
            raise
        if stat.S_ISDIR(_mode(source)):
            mkdir(target)
            for name in listdir(source):
                _move(join(source, name), join(target, name))
            rmdir(source)
        else:
            with suppress(FileNotFoundError):
                unlink(target)
            _copy(source, target)
            unlink(source)
