"""Says that requests come with a wrong key, without letting them fill the log."""

import logging
from time import monotonic

_log = logging.getLogger(__name__)

_EVERY_S = 60


class Strangers:
    def __init__(self) -> None:
        self._count = 0
        self._quiet_until = 0.0

    def note(self, address: str | None, refusal: str) -> None:
        self._count += 1
        if monotonic() >= self._quiet_until:
            more = f" {self._count - 1} more since the last such line." * (self._count > 1)
            _log.warning("Refused %s: %s.%s", address, refusal.partition(".")[0], more)
            self._count, self._quiet_until = 0, monotonic() + _EVERY_S
