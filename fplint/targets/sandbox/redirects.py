"""Python's file functions, pointed at the view.

`os`, `open` and the import system are replaced here. `pathlib`, `shutil`, `tempfile`, `logging`, NumPy and most other
libraries are built on those.
"""

import errno
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fplint.targets.sandbox import view as view_module
from fplint.targets.sandbox.listing import Listing
from fplint.targets.sandbox.rebinding import replace_everywhere, with_arguments_adjusted
from fplint.targets.sandbox.view import Entry, View, error, is_within

Function = Callable[..., Any]

_READERS = ("stat", "lstat", "access", "readlink", "statvfs", "pathconf", "getxattr", "listxattr")
_CHANGERS = (
    *("chmod", "lchmod", "fchmod", "chown", "lchown", "fchown", "chflags", "lchflags"),
    *("utime", "truncate", "setxattr", "removexattr"),
)
_OF_THE_LINK_ITSELF = ("lstat", "readlink", "lchmod", "lchown", "lchflags")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_NOFOLLOW = getattr(os, "O_NOFOLLOW", 0)


def install(view: View) -> None:
    own = _Redirects(view)
    open_through_os = with_arguments_adjusted(partial(open), partial(_give_opener, 7))
    by_name: dict[str, Function] = {
        **dict.fromkeys(_READERS, own.read),
        **dict.fromkeys(_CHANGERS, own.change),
        **dict.fromkeys(("remove", "unlink", "rmdir"), own.remove),
        **dict.fromkeys(("rename", "replace"), own.rename),
        **dict.fromkeys(("mkfifo", "mknod"), own.make),
        **dict.fromkeys(("chdir", "fchdir"), own.chdir),
        **{name: getattr(own, name) for name in ("open", "mkdir", "link", "symlink", "listdir", "scandir")},
        "getcwd": lambda _: view.cwd(),
        "getcwdb": lambda _: os.fsencode(view.cwd()),
    }
    handlers = {getattr(os, name): handler for name, handler in by_name.items() if hasattr(os, name)}
    handlers[open] = lambda _, /, *args, **kwargs: open_through_os(*args, **kwargs)
    handlers[io.open_code] = own.read
    # On Windows these do not go through `os.stat`.
    checks = (os.path.exists, os.path.isdir, os.path.isfile)
    handlers |= {check: own.check for check in checks if isinstance(check, type(len))}
    replace_everywhere(handlers, except_in=view_module)
    io.FileIO = with_arguments_adjusted(io.FileIO, partial(_give_opener, 3))  # type: ignore[misc]


def _give_opener(position: int, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Have a file opened through `os.open`. Unlike another path, that leaves its `name` as the caller wrote it."""
    own = args.pop() if len(args) > position else kwargs.get("opener")
    kwargs["opener"] = own or (lambda path, flags: os.open(path, flags, 0o666))


@contextmanager
def naming(path: Any, second: Any = None) -> Iterator[None]:
    """Have an error name the caller's paths, and not those in the scratch folder."""
    try:
        yield
    except OSError as failure:
        failure.filename = os.fspath(path) if isinstance(path, os.PathLike) else path
        if second is not None:
            failure.filename2 = os.fspath(second)
        raise


class _Redirects:
    """Runs `os`'s functions on the view. Each public method takes the real function, and then its arguments."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._fstat, self._chdir, self._access = os.fstat, os.chdir, os.access
        self._open_folders: dict[tuple[int, int], str] = {}

    def _folder_of(self, descriptor: int) -> str:
        status = self._fstat(descriptor)
        if not stat.S_ISDIR(status.st_mode):
            raise error(errno.ENOTDIR)
        if path := self._open_folders.get((status.st_dev, status.st_ino)):
            return path
        raise error(errno.EACCES)  # native code opened it

    def _find(self, path: Any, dir_fd: int | None = None, *, follow: bool) -> Entry:
        name = self._folder_of(path) if isinstance(path, int) else os.fsdecode(path)
        if dir_fd is not None and not os.path.isabs(name):
            name = os.path.join(self._folder_of(dir_fd), name)
        return self._view.find(name, follow=follow)

    def _operand(self, real: Function, path: Any, options: dict[str, Any]) -> Entry:
        follow = options.get("follow_symlinks", real.__name__ not in _OF_THE_LINK_ITSELF)
        follow = follow or os.fsdecode(path).endswith(os.sep)
        return self._find(path, options.pop("dir_fd", None), follow=follow)

    def read(self, real: Function, path: Any, *args: Any, **options: Any) -> Any:
        if isinstance(path, int) or self._view.is_untouched(path):
            return real(path, *args, **options)
        if real.__name__ == "access":
            return self.check(real, path, *args, **options)
        with naming(path):
            location = self._operand(real, path, options).location
            return real(_spelled_like(path, location), *args, **options)

    def check(self, real: Function, path: Any, *args: Any, **options: Any) -> Any:
        try:
            return real(self._operand(real, path, options).location, *args, **options)
        except OSError:
            return False

    def change(self, real: Function, path: Any, *args: Any, **options: Any) -> None:
        if not isinstance(path, int):
            with naming(path):
                real(self._view.copy_up(self._operand(real, path, options)), *args, **options)
        elif _is_open_for_writing(path):  # any other descriptor may be of the real file
            real(path, *args, **options)

    def open(self, real: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        with naming(path):
            entry = self._find(path, dir_fd, follow=not (is_exclusive or flags & _NOFOLLOW))
            if not flags & _WRITES or (entry.mode and not stat.S_ISREG(entry.mode) and not entry.is_folder):
                location = entry.location  # a device or a pipe keeps no contents
            elif flags & os.O_CREAT and os.fsdecode(path).endswith(os.sep):
                raise error(errno.EISDIR)
            elif is_exclusive:
                location = self._view.vacancy(entry)
            elif stat.S_ISREG(entry.mode) and not self._access(entry.location, os.W_OK):
                raise error(errno.EACCES)
            else:
                location = self._view.copy_up(entry, contents=not flags & os.O_TRUNC)
            descriptor: int = real(location, flags, mode)
        if entry.is_folder:
            status = self._fstat(descriptor)
            self._open_folders[status.st_dev, status.st_ino] = entry.path
        return descriptor

    def mkdir(self, _: Function, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        with naming(path):
            self._view.make_folder(self._find(os.fsdecode(path).rstrip(os.sep) or path, dir_fd, follow=False), mode)

    def make(self, real: Function, path: Any, *args: Any, dir_fd: int | None = None, **options: Any) -> None:
        with naming(path):
            real(self._view.vacancy(self._find(path, dir_fd, follow=False)), *args, **options)

    def symlink(self, real: Function, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        with naming(src, dst):
            real(src, self._view.vacancy(self._find(dst, options.pop("dir_fd", None), follow=False)), *args, **options)

    def link(self, real: Function, src: Any, dst: Any, **options: Any) -> None:
        with naming(src, dst):
            source = self._find(src, options.pop("src_dir_fd", None), follow=False)
            if not source.mode:
                raise error(errno.ENOENT)
            target = self._view.vacancy(self._find(dst, options.pop("dst_dir_fd", None), follow=False))
            real(self._view.copy_up(source), target, **options)

    def remove(self, real: Function, path: Any, *, dir_fd: int | None = None) -> None:
        with naming(path):
            entry, folder = self._find(path, dir_fd, follow=False), real.__name__ == "rmdir"
            if folder and os.path.basename(os.fsdecode(path)) == ".":
                raise error(errno.EINVAL)
            self._view.remove(entry, folder=folder)

    def rename(
        self, _: Function, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        with naming(src, dst):
            source, target = self._find(src, src_dir_fd, follow=False), self._find(dst, dst_dir_fd, follow=False)
            if {os.path.basename(os.fsdecode(path)) for path in (src, dst)} & {".", ".."}:
                raise error(errno.EBUSY)
            cwd = self._view.cwd() if source.is_folder else ""
            self._view.rename(source, target)
            if is_within(cwd, source.path):
                self.chdir(self._chdir, target.path + cwd.removeprefix(source.path))

    def chdir(self, _: Function, path: Any) -> None:
        with naming(path):
            self._chdir(native_folder(self._view, self._find(path, follow=True)))

    def listdir(self, _: Function, path: Any = None) -> list[Any]:
        path = "." if path is None else path
        with naming(path):
            return [_spelled_like(path, name) for name in self._view.names(self._find(path, follow=True))]

    def scandir(self, real: Function, path: Any = None) -> Listing:
        path = "." if path is None else path
        with naming(path):
            folder = self._find(path, follow=True)
            names = [_spelled_like(path, name) for name in self._view.names(folder)]
            is_unchanged = not folder.is_upper and not isinstance(path, int) and folder.lower == os.path.abspath(path)
            return Listing(path, folder.path, names, partial(real, path) if is_unchanged else None)


def native_folder(view: View, folder: Entry) -> str:
    """Return the real folder to work in: this one, or its upper path if only the view has it under this name."""
    folder.require_folder()
    return folder.path if folder.lower == folder.path else view.copy_up(folder)


def _spelled_like(path: Any, name: str) -> str | bytes:
    return os.fsencode(name) if not isinstance(path, int) and isinstance(os.fspath(path), bytes) else name


def _is_open_for_writing(descriptor: int) -> bool:
    try:
        os.write(descriptor, b"")
    except OSError:
        return False
    return True
