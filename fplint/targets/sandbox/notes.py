"""Telling the user what the sandbox did to their code."""

import json
import os
import re
import shlex
import traceback
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fplint.domain.wording import some
from fplint.targets.sandbox.settings import Settings
from fplint.targets.sandbox.view import View

_MUCH_BYTES, _MANY_FILES = 10**7, 1000
_LONGEST_COMMAND = 80
_ABOUT_FILES = re.compile(
    r"\b(permission|denied|errno 13|os error|f?open|writ|creat|sav(e|ing)|read-?only|no such file|does not exist)",
    re.IGNORECASE,
)
NATIVE_CODE = (
    "fplint runs your code on a copy-on-write view of your files. Native code, such as a C library, does not see what "
    "the code wrote there, and on Linux it is refused any write of its own. If that is the cause, add --writable DIR "
    "for a folder that may really change."
)


def record_command(settings: Settings, words: Sequence[str], *, ran: bool) -> None:
    line = words[2] if list(words[:2]) == ["sh", "-c"] else shlex.join(words)
    with open(settings.path("commands.jsonl"), "a") as log:
        log.write(json.dumps([line, ran]) + "\n")


def about_commands(settings: Settings) -> list[str]:
    log = Path(settings.path("commands.jsonl"))
    records = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    # What torch.compile builds lies in its cache or in the scratch folder, and is no business of the user's.
    folders = (re.escape(str(each)) for each in (settings.scratch, os.environ.get("TORCHINDUCTOR_CACHE_DIR")) if each)
    compiling = re.compile(rf"(\S*/)?(g|c|clang)\+\+ (-v$|.*({'|'.join(folders)}))")
    records = [(line, ran) for line, ran in records if not (ran and compiling.match(line))]
    notes = []
    for ran, what in (
        (False, "Held back, to keep your files as they are"),
        (True, "Run with writes to your files refused"),
    ):
        lines = dict.fromkeys(line for line, has_run in records if has_run == ran)
        if lines:
            shown = [
                f"`{line if len(line) <= _LONGEST_COMMAND else line[:_LONGEST_COMMAND] + '...'}`" for line in lines
            ]
            notes.append(
                f"{what}: {some(shown)}. --allow-processes lets commands change them. "
                "--writable DIR makes a folder real for commands and your code alike."
            )
    return notes


def about_discarded_files(view: View) -> list[str]:
    """If much was written, name the folders that took the most."""
    here, groups = Path.cwd(), defaultdict(list)
    for name, size in view.written():
        folder = Path(name).parent
        depth = len(here.parts) if folder.is_relative_to(here) else len(Path(os.path.commonpath([folder, here])).parts)
        groups[folder.parts[: depth + 1]].append((folder, size))
    total, count = sum(size for files in groups.values() for _, size in files), sum(map(len, groups.values()))
    if total < _MUCH_BYTES and count < _MANY_FILES:
        return []
    shares = sorted(
        (max(sum(size for _, size in files) / max(total, 1), len(files) / max(count, _MANY_FILES)), key)
        for key, files in groups.items()
    )
    largest = [key for share, key in reversed(shares) if share >= min(0.1, shares[-1][0])]
    folders = [Path(os.path.commonpath([folder for folder, _ in groups[key]])) for key in largest]
    names = [str(folder.relative_to(here) if folder.is_relative_to(here) else folder) for folder in folders]
    where = some(["the current folder" if name == "." else name for name in names])
    size_of = f"{total / 1e6:,.0f} MB in " if total >= 1e6 else ""
    return [
        f"Your code wrote {size_of}{count:,} file{'' if count == 1 else 's'}, mostly in {where}, which "
        "fplint threw away. --writable DIR lets it really change a folder, such as that of a downloaded data set."
    ]


def about_failure(error: BaseException | None) -> str:
    """Explain the sandbox if the error may come from native code that met it. Return "" otherwise."""
    if error is None or Settings.inherited() is None:
        return ""
    frames = traceback.extract_tb(error.__traceback__)
    if not frames or Path(frames[-1].filename).parent == Path(__file__).parent:
        return ""  # the view itself answered, as the real files would have
    is_about_files = isinstance(error, PermissionError) or _ABOUT_FILES.search(f"{error} {frames[-1].line}")
    return NATIVE_CODE if is_about_files else ""
