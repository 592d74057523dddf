"""Define the one exception that fplint raises on purpose, and recognise those that the machine causes."""

import errno
import re

# torch has no one exception class for a lack of memory, and is not imported here.
_NO_MEMORY = re.compile("(can't|cannot) allocate memory|not enough memory|out of memory|std::bad_alloc", re.IGNORECASE)
_NO_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NO_DISK = "out of disk space: free some, or point TMPDIR at a folder that has room"


class FplintError(ValueError):
    """fplint could not do the job. The message names the cause and says what to do."""


def shortage(error: BaseException | None) -> str:
    """Return advice if the error means that memory or disk space ran out, or else ""."""
    if isinstance(error, OSError) and (error.errno in _NO_DISK or "No usable temporary directory" in str(error)):
        return NO_DISK
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError | OSError) and _NO_MEMORY.search(str(error))):
        return "out of memory: try smaller inputs or a smaller model"
    return ""
