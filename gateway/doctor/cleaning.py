"""Makes a report safe to show: engines can quote keys, and send anything as text."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import msgspec

from prefixgate.config.secrets import MASK, hide_logins, masked
from prefixgate.config.settings import Settings
from prefixgate.gateway.doctor.findings import Finding, Report
from prefixgate.routing.tokens.display import printable

_MAX_CHARS = 500
_MIN_INHERITED_CHARS = 8  # A shorter value, such as that of USE_AUTH=1, is a switch and no key.


def secrets_of(settings: Settings) -> set[str]:
    """Those in the settings, and those in the environment, which launched engines inherit."""
    data, env = msgspec.to_builtins(settings), dict(os.environ)
    inherited = _hidden(env, masked(env, "env"))
    return {*_hidden(data, masked(data)), *(s for s in inherited if len(s) >= _MIN_INHERITED_CHARS)}


def cleaned(report: Report, secrets: Iterable[str]) -> Report:
    spellings = {form for key in secrets if key for form in (key, json.dumps(key)[1:-1])}
    longest_first = sorted(spellings, key=len, reverse=True)

    def clean(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, MASK)
        text = hide_logins(text[: 4 * _MAX_CHARS])
        cut = "..." if len(text) > _MAX_CHARS else ""
        return printable(text[:_MAX_CHARS], keep_newlines=False) + cut

    def clean_finding(finding: Finding) -> Finding:
        seen = clean(finding.seen.rstrip(".") + ".")
        return replace(finding, seen=seen, output=tuple(map(clean, finding.output)))

    return Report(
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
