"""Linux's Landlock, which has the kernel refuse writes outside some folders. It needs no privileges."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

# From linux/landlock.h and linux/prctl.h. These system calls have the same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14


def version() -> int:
    """Return Landlock's version, or 0 where the system lacks it."""
    try:
        return _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0


def restrict(writable: Iterable[str]) -> None:
    """From now on this thread, and all that it starts, can change only these folders and files. It is final."""
    rights = _WRITE_FILE | _REMOVE_AND_MAKE | (_REFER if version() >= 2 else 0) | (_TRUNCATE if version() >= 3 else 0)
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for path in writable:
        if os.path.isdir(path) or os.path.isfile(path):
            allowed = rights if os.path.isdir(path) else rights & (_WRITE_FILE | _TRUNCATE)
            descriptor = os.open(path, os.O_PATH)
            _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", allowed, descriptor), 0)
            os.close(descriptor)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(name: str, *args: int | bytes) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result: int = function(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
