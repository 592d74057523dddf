"""Keeps the findings that a project has accepted for now, and recognises them by their text and not by their row."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from fplint.domain.errors import FplintError
from fplint.domain.files import is_stream, write_atomically
from fplint.domain.located import Located
from fplint.workspace.rewriting import locked

_SCHEMA = 1


@dataclass(frozen=True, order=True)
class BaselineEntry:
    code: str
    scope: str
    line: str

    @classmethod
    def of(cls, located: Located) -> Self:
        return cls(located.finding.code, located.scope, located.statement)


def new_findings(findings: Sequence[Located], known: Sequence[BaselineEntry]) -> list[Located]:
    """Returns the findings that are new. Each entry hides one: in its own scope if it can, else in any."""
    remaining, spare = [], Counter(known)
    for located in findings:
        if spare[BaselineEntry.of(located)]:
            spare[BaselineEntry.of(located)] -= 1
        else:
            remaining.append(located)
    new, moved = [], Counter((entry.code, entry.line) for entry in spare.elements())
    for located in remaining:
        if moved[located.finding.code, located.statement]:
            moved[located.finding.code, located.statement] -= 1
        else:
            new.append(located)
    return new


@dataclass(frozen=True)
class Baseline:
    file: Path
    entries: Mapping[str, tuple[BaselineEntry, ...]]  # by path relative to the baseline's folder

    @classmethod
    def load(cls, file: Path) -> Self:
        try:
            stored = json.loads(file.read_bytes())
            if stored["schema"] != _SCHEMA:
                raise FplintError(f"the baseline {file} has schema {stored['schema']!r}, not {_SCHEMA}: upgrade fplint")
            entries = {
                name: tuple(BaselineEntry(str(item["code"]), str(item["scope"]), str(item["line"])) for item in items)
                for name, items in stored["findings"].items()
            }
        except FplintError:
            raise
        except OSError as error:
            advice = "`fplint check --write-baseline FILE` makes one"
            raise FplintError(f"cannot read the baseline {file}: {error.strerror}; {advice}") from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            advice = "restore it, or delete it and run `fplint check --write-baseline FILE`"
            raise FplintError(f"{file} is not a valid baseline ({type(error).__name__}: {error}): {advice}") from error
        return cls(file, entries)

    def known_in(self, path: Path) -> tuple[BaselineEntry, ...]:
        return self.entries.get(_name(path, self.file), ())


def record(file: Path, checked: Iterable[tuple[Path, Collection[str], Sequence[Located]]]) -> None:
    """Writes each file's findings for the codes that ran on it. Other entries stay as long as their file does."""
    with locked(file):
        has_entries = os.path.exists(file) and file.stat().st_size and not is_stream(file)  # noqa: PTH110
        old = Baseline.load(file).entries if has_entries else {}
        entries = {name: items for name, items in old.items() if os.path.lexists(file.parent / name)}
        for path, codes, findings in checked:
            kept = (entry for entry in entries.get(_name(path, file), ()) if entry.code not in codes)
            entries[_name(path, file)] = tuple(sorted([*kept, *map(BaselineEntry.of, findings)]))
        stored = {name: [asdict(entry) for entry in items] for name, items in sorted(entries.items()) if items}
        write_atomically(file, json.dumps({"schema": _SCHEMA, "findings": stored}, indent=2).encode() + b"\n")


def _name(path: Path, baseline: Path) -> str:
    return Path(os.path.relpath(path, baseline.parent)).as_posix()
