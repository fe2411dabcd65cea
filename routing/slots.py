"""How many sequences an engine runs at once. No gauge says, but they show when it is reached."""

from math import inf

from prefixgate.routing import tuning
from prefixgate.routing.messages import EngineLoad


class Slots:
    def __init__(self, known: int | None) -> None:
        self.limit: float = known or inf  # What may be sent there.
        self.tried: float = inf  # Until that is known, twice what it has been seen to take.
        self._known = known
        self._learned = self._most = self._stuck_at = 0
        self._doubt_at, self._doubt_s = inf, tuning.SLOTS_DOUBT_S

    def report(self, load: EngineLoad, sent: int, prefilling: bool, now: float) -> None:
        """`sent` is the most sequences of ours since the last reading."""
        if self._known:
            return
        self._most = max(self._most, load.running)
        tried = tuning.SLOTS_TRIED if self.tried == inf else self.tried
        self.tried = max(tried, 2 * (load.running if load.waiting else sent))
        stuck = load.waiting and load.kv_usage < tuning.ROOMY and not prefilling
        before, self._stuck_at = self._stuck_at, load.running if stuck else 0
        if self._stuck_at == before == self._most > 0:
            self.limit = self._learned = load.running
            if not now < self._doubt_at < inf:
                self._doubt_at, self._doubt_s = now + self._doubt_s, 4 * self._doubt_s
        elif load.running > self._learned:
            self.limit, self._doubt_at, self._doubt_s = inf, inf, tuning.SLOTS_DOUBT_S
        elif now >= self._doubt_at:  # Something else may have held it: one more will tell.
            self.limit = self._learned + 1

    def streaming(self, sequences: int) -> None:
        if 2 * sequences > self.tried:
            self.tried = 2 * sequences
