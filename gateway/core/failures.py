"""Outlier detection for replicas, and the quarantine of requests that crash them."""

import logging
from collections import OrderedDict
from dataclasses import dataclass

from prefixgate.gateway.errors import ApiError

_log = logging.getLogger(__name__)

_STRIKES = 3  # In a row.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 16.0
_FORGOTTEN_S = 60.0
_MAX_OPEN = 4096

_MAX_BODIES = 1024


@dataclass(slots=True)
class _Record:
    strikes: int = 0
    struck_at: float = 0.0
    pause_s: float = _FIRST_PAUSE_S
    trial_at: float = 0.0  # From then on it may be given one request.


class OutlierDetector:
    """Of one model. A request that fails everywhere counts against nobody, and a job still goes
    to a replica that it should avoid if no other is ready, so the fleet is never locked out."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}
        self._open: OrderedDict[int, set[str]] = OrderedDict()  # By digest, those that failed it.

    def failed(self, replica: str, digest: int) -> None:
        self._open.setdefault(digest, set()).add(replica)
        if len(self._open) > _MAX_OPEN:
            self._open.popitem(last=False)

    def served(self, replica: str, digest: int, now: float) -> None:
        self._records.pop(replica, None)
        if self._open:
            for other in self._open.pop(digest, set()) - {replica}:
                self._strike(other, now)

    def forget(self, replica: str) -> None:
        self._records.pop(replica, None)
        for replicas in self._open.values():
            replicas.discard(replica)

    def is_failing(self, replica: str, now: float) -> bool:
        record = self._records.get(replica)
        return bool(record and record.strikes >= _STRIKES and now - record.struck_at < _FORGOTTEN_S)

    def to_avoid(self, now: float) -> set[str]:
        return {name for name, record in self._records.items() if now < record.trial_at}

    def granted(self, replica: str, now: float) -> None:
        record = self._records.get(replica)
        if record and record.strikes >= _STRIKES and now >= record.trial_at:
            record.pause_s = min(2 * record.pause_s, _LONGEST_PAUSE_S)
            record.trial_at = now + record.pause_s

    def _strike(self, replica: str, now: float) -> None:
        record = self._records.setdefault(replica, _Record())
        record.strikes, record.struck_at = record.strikes + 1, now
        if record.strikes == _STRIKES:
            record.trial_at = now + record.pause_s
            _log.warning("Replica %s fails requests that others serve. It is passed over.", replica)


class Quarantine:
    """The bodies that have crashed replicas, and are refused for a while."""

    def __init__(self) -> None:
        self._until: dict[int, float] = {}  # By digest.

    def add(self, digest: int, until: float) -> None:
        if len(self._until) >= _MAX_BODIES:
            del self._until[next(iter(self._until))]
        self._until[digest] = until

    def check(self, digest: int, now: float) -> None:
        if now < self._until.get(digest, now):
            raise poison()


def poison() -> ApiError:
    message = (
        "Two replicas crashed while serving this request, and it is all that they had in common. "
        "It will be refused for a while. Change the request, or see the replicas' logs."
    )
    return ApiError(500, message, cause="crashes_replicas")
