"""Telling a busy replica from a dead or hung one. No I/O: it is handed the time."""

from enum import Enum, auto

from prefixgate.replicas.health.probe import Fault

_MISSES = 2  # Failed checks in a row; a single one can be chance.


class Verdict(Enum):
    WELL = auto()
    UNSURE = auto()  # Leave it as it is.
    OUT = auto()  # Send it nothing new.
    LOST = auto()  # The requests that it holds will not finish.


class Vitals:
    def __init__(self, now: float) -> None:
        self._signs: dict[str, object] = {}
        self._progress_at = now
        self._waiting_since = now  # The last time that it had no work, or proved itself.
        self._answered_at = now
        self._misses = 0

    def observe(self, now: float, name: str, value: object) -> bool:
        """Note a figure that changes only when the engine does work. True if it has."""
        if changed := self._signs.setdefault(name, value) != value:
            self._signs[name] = value
            self._progress_at = now
            self._misses = 0
        return changed

    def excuse(self, now: float) -> None:
        """It has nothing to do, or has just passed a real probe."""
        self._waiting_since = now

    def stalled_s(self, now: float) -> float:
        return now - max(self._progress_at, self._waiting_since)

    def judge(self, now: float, fault: Fault | None, stall_s: float) -> Verdict:
        """Call once for each check, after `observe`."""
        if fault is None:
            self._answered_at, self._misses = now, 0
            return Verdict.WELL
        if fault is Fault.OURS:
            return Verdict.UNSURE
        self._misses += 1
        repeated = self._misses >= _MISSES
        if fault is Fault.SILENT:
            if not repeated:
                return Verdict.UNSURE
            silent_s = now - max(self._answered_at, self._progress_at)
            return Verdict.LOST if silent_s >= stall_s else Verdict.OUT
        if fault is Fault.KEY:
            return Verdict.OUT
        return Verdict.LOST if repeated or fault is Fault.HUNG else Verdict.OUT
