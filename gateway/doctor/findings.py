"""What the doctor reports."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Any

import msgspec

from prefixgate.config.secrets import MASK, hide_logins, masked
from prefixgate.config.settings import Settings
from prefixgate.routing.prompt.detokenizer import printable

_MAX_CHARS = 500
_MIN_INHERITED_CHARS = 8  # A shorter value, such as that of USE_AUTH=1, is a switch and no key.


class Level(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"  # The gateway works, at a cost.
    BROKEN = "broken"  # Requests will fail, or the gateway will not start.


@dataclass(slots=True, frozen=True)
class Finding:
    """The result of one check.

    Only `seen` and `output` may quote an engine, so they are cleaned.
    """

    check: str
    level: Level
    seen: str
    cost: str | None = None
    change: str | None = None
    output: tuple[str, ...] = ()  # Of an engine that did not start.


@dataclass(slots=True, frozen=True)
class DoctorReport:
    """The findings on one replica. With no `url`, they say what kept any from being tried."""

    model: str | None
    url: str | None
    launched: bool
    findings: list[Finding]


def count(reports: list[DoctorReport], level: Level) -> int:
    return sum(finding.level is level for report in reports for finding in report.findings)


def secrets_of(settings: Settings) -> set[str]:
    """Collect the secrets of the settings and the environment, which an engine may quote."""
    data, env = msgspec.to_builtins(settings), dict(os.environ)
    inherited = _hidden(env, masked(env, "env"))
    return {*_hidden(data, masked(data)), *(s for s in inherited if len(s) >= _MIN_INHERITED_CHARS)}


def without_secrets(line: str, secrets: Iterable[str]) -> str:
    """Return a line of an engine's words in a form that is safe to show."""
    spellings = {form for key in secrets if key for form in (key, json.dumps(key)[1:-1])}
    for secret in sorted(spellings, key=len, reverse=True):
        line = line.replace(secret, MASK)
    line = hide_logins(line[: 4 * _MAX_CHARS])
    cut = "..." if len(line) > _MAX_CHARS else ""
    return printable(line[:_MAX_CHARS], keep_newlines=False) + cut


def cleaned(report: DoctorReport, secrets: Iterable[str]) -> DoctorReport:
    clean = partial(without_secrets, secrets=list(secrets))

    def clean_finding(finding: Finding) -> Finding:
        seen = clean(finding.seen.rstrip(".") + ".")
        return replace(finding, seen=seen, output=tuple(map(clean, finding.output)))

    return DoctorReport(
        report.model and clean(report.model),
        report.url and clean(report.url),
        report.launched,
        [clean_finding(finding) for finding in report.findings],
    )


def _hidden(data: Any, shown: Any) -> Iterator[str]:
    if isinstance(data, dict):
        for name, value in data.items():
            yield from _hidden(value, shown[name])
    elif isinstance(data, list | tuple):
        for value, mask in zip(data, shown, strict=True):
            yield from _hidden(value, mask)
    elif isinstance(data, str) and data != shown:
        before, _, after = shown.partition(MASK)
        yield data.removeprefix(before).removesuffix(after)
