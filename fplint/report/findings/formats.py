"""List the output formats of findings. A new one is one entry."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from fplint.domain.located import Located
from fplint.domain.wording import count
from fplint.report.findings.ci import github, gitlab
from fplint.report.findings.data import as_json
from fplint.report.findings.sarif import Documented, sarif
from fplint.report.findings.text import concise, full

Rules = Mapping[str, Documented]
Writer = Callable[[Sequence[Located], Rules], str]

FORMATS: dict[str, Writer] = {
    "full": lambda findings, _: full(findings),
    "concise": lambda findings, _: concise(findings),
    "json": lambda findings, _: as_json(findings),
    "sarif": sarif,
    "github": lambda findings, _: github(findings),
    "gitlab": lambda findings, _: gitlab(findings),
}


def _counts(findings: Sequence[Located]) -> list[tuple[str, int]]:
    return Counter(sorted(located.finding.code for located in findings)).most_common()


def _statistics_text(findings: Sequence[Located], rules: Rules) -> str:
    width = len(str(len(findings)))
    return "".join(f"{number:>{width}}  {code}  {rules[code].name}\n" for code, number in _counts(findings))


def _statistics_json(findings: Sequence[Located], rules: Rules) -> str:
    rows = [{"code": code, "name": rules[code].name, "count": number} for code, number in _counts(findings)]
    return json.dumps(rows, indent=2) + "\n"


STATISTICS: dict[str, Writer] = {"full": _statistics_text, "concise": _statistics_text, "json": _statistics_json}


def summary(findings: Sequence[Located], *, files: int, hidden: int, applied: int, written: bool) -> str:
    """Return the line that closes a run."""
    if not files:
        return "No Python files or notebooks to check."
    parts = [f"{count(len(findings), 'finding') if findings else 'No findings'} in {count(files, 'file')}"]
    if applied:
        parts.append(f"{applied} {'fixed' if written else 'would be fixed'}")
    if hidden:
        parts.append(f"{hidden} hidden by the baseline")
    safety = Counter(located.finding.fix.safe for located in findings if located.finding.fix)
    if written or not applied:
        flags = {True: "--fix", False: "--fix --unsafe-fixes"}
        parts += [f"{safety[safe]} fixable with {flag}" for safe, flag in flags.items() if safety[safe]]
    return "; ".join(parts) + "."
