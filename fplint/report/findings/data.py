"""Render findings as a JSON array shaped like Ruff's."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fplint.domain.findings import Cause, Position
from fplint.domain.located import Located


def as_json(findings: Sequence[Located]) -> str:
    return json.dumps([_finding(located) for located in findings], indent=2) + "\n"


def _finding(located: Located) -> dict[str, Any]:
    finding, fix = located.finding, located.finding.fix
    return {
        "code": finding.code,
        "message": finding.message,
        "filename": located.path if located.path == "-" else str(Path(located.path).absolute()),
        **_span(located, finding.start, finding.end),
        "help": finding.help or None,
        "causes": [_cause(located, cause) for cause in finding.causes],
        "fix": fix
        and {
            "applicability": "safe" if fix.safe else "unsafe",
            "message": fix.message,
            "edits": [{"content": edit.content, **_span(located, edit.start, edit.end)} for edit in fix.edits],
        },
    }


def _cause(located: Located, cause: Cause) -> dict[str, Any]:
    elsewhere = {"filename": cause.filename} if cause.filename else {}
    return {"message": cause.message, **elsewhere, **_span(located.home_of(cause), cause.start, cause.end)}


def _span(located: Located, start: Position, end: Position) -> dict[str, Any]:
    first, last = located.place(start), located.place(end)
    return {
        "cell": first.cell,
        "location": {"row": first.row, "column": first.column},
        "end_location": {"row": last.row, "column": last.column},
    }
