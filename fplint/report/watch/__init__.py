"""Render a watched run, in one of its output formats."""

from dataclasses import asdict

from fplint.domain.hazards import HAZARDS
from fplint.domain.watching import WatchedRun
from fplint.report import strict_json
from fplint.report.findings.formats import FORMATS as FINDINGS
from fplint.report.findings.text import full
from fplint.report.watch.words import as_findings, summary

SCHEMA = 1
FORMATS = ("text", "concise", "json", "sarif", "github", "gitlab", "html")


def as_dict(run: WatchedRun) -> dict[str, object]:
    found: dict[str, object] = strict_json.finite({"schema": SCHEMA, **asdict(run)})
    return found


def rendered(run: WatchedRun, output_format: str) -> str:
    if output_format == "json":
        return strict_json.dumps(as_dict(run)) + "\n"
    if output_format == "html":
        from fplint.report.watch.html import page

        return page(run)
    if output_format == "text":
        return full(as_findings(run)) + "".join(f"{line}\n" for line in summary(run))
    return FINDINGS[output_format](as_findings(run), HAZARDS)
