"""What the doctor reports."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"  # The gateway works, at a cost.
    BROKEN = "broken"  # Requests will fail, or the gateway will not start.


@dataclass(slots=True, frozen=True)
class Finding:
    """Only `seen` and `output` may quote an engine, so only they are cleaned."""

    check: str
    level: Level
    seen: str
    cost: str | None = None
    change: str | None = None
    output: tuple[str, ...] = ()  # Of an engine that did not start.


@dataclass(slots=True, frozen=True)
class Report:
    """On one replica, or with no `url` on what kept any from being tried."""

    model: str | None
    url: str | None
    launched: bool
    findings: list[Finding]


def count(reports: list[Report], level: Level) -> int:
    return sum(finding.level is level for report in reports for finding in report.findings)
