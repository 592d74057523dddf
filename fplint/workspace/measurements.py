"""Keeps what runs measured in the user's cache folder, where the language server finds it.

A record is one run's measurements by file, as JSON. It is gzipped, so that a checksum shows any damage.
"""

import gzip
import hashlib
import json
import os
import shlex
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from fplint.domain.errors import FplintError
from fplint.domain.files import write_atomically
from fplint.domain.findings import Finding
from fplint.domain.located import Located
from fplint.domain.measurements import Hint, Measurements
from fplint.targets.request import file_of
from fplint.workspace.notices import Uncheckable
from fplint.workspace.sources import decode, read
from fplint.workspace.text import split_lines

MAX_RECORDS = 200

_SUFFIX = ".fplint-1.json.gz"  # a new layout takes a new number, since versions of fplint share the folder


def checksums(text: str) -> tuple[int, ...]:
    """Returns a checksum of each line. Indentation counts, since it may move a line out of an autocast."""
    return tuple(zlib.crc32(line.rstrip().encode(errors="replace")) for line in split_lines(text))


class Recorder:
    """A recorder has to be made before the run starts, so that it sees the text that ran and not later edits."""

    def __init__(self, command: str, *targets: str) -> None:
        self._command, self._started = shlex.join(["fplint", command, *targets]), time.time()
        self._lines: dict[str, tuple[int, ...]] = {}
        files = {target: os.path.realpath(file_of(target)) for target in targets}
        identity = [command, *sorted(file + target.removeprefix(file_of(target)) for target, file in files.items())]
        self._folder, self._name = _folder(), hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32] + _SUFFIX
        for file in files.values():
            self._lines_that_ran(file)

    def keep(self, findings: Iterable[Located], hints: Iterable[tuple[str, Hint]] = ()) -> None:
        """Replaces the record of this command on these targets. A folder that cannot be written is no error."""
        by_file: dict[str, tuple[list[Finding], list[Hint]]] = defaultdict(lambda: ([], []))
        for located in findings:
            by_file[os.path.realpath(located.path)][0].append(located.finding)
        for file, hint in hints:
            by_file[os.path.realpath(file)][1].append(hint)
        record = {
            file: asdict(Measurements(self._command, int(self._started), lines, tuple(found), tuple(hinted)))
            for file, (found, hinted) in by_file.items()
            if (lines := self._lines_that_ran(file))
        }
        with suppress(OSError, FplintError):
            if not record:
                (self._folder / self._name).unlink()
                return
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / self._name, gzip.compress(json.dumps(record).encode()))
            for old in list(_records(self._folder))[MAX_RECORDS:]:
                old.unlink(missing_ok=True)

    def _lines_that_ran(self, file: str) -> tuple[int, ...]:
        """Returns nothing for a file that was saved between the start of the run and the first look at it."""
        if file not in self._lines:
            with suppress(OSError, Uncheckable):
                path = Path(file)
                text = decode(path, read(path)).text
                if not self._started < path.stat().st_mtime <= time.time():
                    self._lines[file] = checksums(text)
        return self._lines.get(file, ())


class Store:
    """The store reads a record again only once it has changed."""

    def __init__(self) -> None:
        self._loaded: dict[tuple[Path, int], dict[str, Measurements]] = {}

    def about(self, path: Path) -> Sequence[Measurements]:
        """Returns what each run measured in a file, the latest first."""
        self._loaded = {
            version: self._loaded[version] if version in self._loaded else _load(version[0])
            for version in _records(_folder()).items()
        }
        file = Path(os.path.realpath(path))
        return [found for record in self._loaded.values() for name, found in record.items() if Path(name) == file]


def _folder() -> Path:
    if named := os.environ.get("FPLINT_MEASUREMENTS_DIR"):
        return Path(named).absolute()
    try:
        import platformdirs

        return platformdirs.user_cache_path("fplint", appauthor=False) / "measurements"
    except (ImportError, RuntimeError):  # nothing is kept without the package, or without a home, as in a container
        return Path(os.devnull)


def _records(folder: Path) -> dict[Path, int]:
    """Returns the records with the times at which they were written, the latest first."""
    written = {}
    with suppress(OSError):
        for path in folder.glob(f"*{_SUFFIX}"):
            with suppress(OSError):  # another run has just removed it
                written[path] = path.stat().st_mtime_ns
    return dict(sorted(written.items(), key=lambda item: item[1], reverse=True))


def _load(record: Path) -> dict[str, Measurements]:
    import cattrs  # slow to import, and only the server reads

    try:
        return cattrs.structure(json.loads(gzip.decompress(read(record))), dict[str, Measurements])
    except Exception:  # whatever the damage
        return {}
