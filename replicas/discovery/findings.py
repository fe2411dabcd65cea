"""What one source last found. It stays in force for as long as the source cannot be asked."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address

_log = logging.getLogger(__name__)

MAX_REPLICAS = 1024  # The most from one source, since each costs a task, sockets and an index.


@dataclass(slots=True, frozen=True)
class Pod:
    name: str
    uid: str  # A StatefulSet gives a new pod the old one's name, and it may get its address too.


Found = Mapping[str, Pod | None]  # By URL.


def url_of(address: IPv4Address | IPv6Address, port: int) -> str:
    return f"http://[{address}]:{port}" if address.version == 6 else f"http://{address}:{port}"


class Findings:
    def __init__(self, source: str, inherited: Found, changed: Callable[[], None]) -> None:
        self.found = inherited
        self.answered = False
        self._source = source  # Its name, as the subject of a sentence in the log.
        self._changed = changed
        self._problem: str | None = None

    def report(self, found: Found) -> None:
        kept = {url: found[url] for url in sorted(found)[:MAX_REPLICAS]}
        if self.answered and kept == self.found:
            return
        if not found:
            _log.warning("%s has no ready replica.", self._source)
        elif len(found) > MAX_REPLICAS:
            _log.warning("%s has %d replicas; %d are used.", self._source, len(found), len(kept))
        self.found, self.answered = kept, True
        self._changed()

    def failed(self, problem: str) -> None:
        if problem != self._problem:
            message = "%s cannot be followed: %s. The %d replicas last found there stay in use."
            _log.warning(message, self._source, problem.rstrip("."), len(self.found))
        self._problem = problem

    def recovered(self) -> None:
        if self._problem:
            _log.info("%s is followed again.", self._source)
        self._problem = None
