"""What one replica's events and replies say about the prompts that it was sent."""

from collections.abc import Sequence
from math import inf

from msgspec import Struct

from prefixgate.routing.hashing import Prefix
from prefixgate.routing.index.mirror import Mirror
from prefixgate.routing.index.reply_ids import ReplyIds
from prefixgate.routing.index.tree import KEY, Run
from prefixgate.routing.messages import BlocksStored, ReplicaInfo

_GRACE_S = 5.0  # How long after a prefill its events may still come.
_MISSES_OF_A_RESET = 3
_MAX_AWAITED = 4096


class Visit(Struct, gc=False, eq=False):
    """One prompt on one replica."""

    depth: int  # In keys.
    size: int  # In the prefix's unit.
    tokens: int  # An estimate, until the reply gives the count.
    exact: bool
    output: int = 0
    ids: ReplyIds | None = None  # Those of the visit that it follows, until `own_ids`.
    own_ids: bool = False
    prefilled_at: float = inf
    ended: bool = False
    confirmed_in: int = -1  # The epoch of the mirror that has seen all its blocks.
    home_key: int | None = None  # What its conversation is known by: see `Chooser._home_key`.
    rest: bytes | None = None  # The prefix's.


class Cache:
    def __init__(self, info: ReplicaInfo, unit: int) -> None:
        self.info = info
        self.mirror = Mirror(unit)
        self.trust = 1.0  # The share of the tokens claimed that replies report as cached.
        self._unit = unit
        self._epoch = 0
        self._awaited: dict[int, list[Visit]] = {}  # Unconfirmed visits by their last token key.
        self._blind_at = -inf  # When an event last could not be followed.
        self._misses = 0
        self._missed_at = 0.0

    @property
    def block_size(self) -> int:
        return self.mirror.block_size or self.info.block_size or 1

    @property
    def followed(self) -> bool:
        """Whether its events have told the whole story."""
        return self.info.events and self._blind_at == -inf

    def drop_mirror(self, now: float) -> None:
        """Falls back on the estimate for all that was sent until now."""
        self.mirror = Mirror(self._unit)
        self._awaited.clear()
        self._epoch += 1
        self._blind_at = now

    def store(self, event: BlocksStored, now: float) -> None:
        keys = self.mirror.store(event)
        if keys is None:
            self._blind_at = now
        elif self._awaited:
            for key in self._awaited.keys() & keys:
                for visit in self._awaited.pop(key):
                    visit.confirmed_in = self._epoch

    def expect(self, visit: Visit, token_keys: Sequence[int]) -> None:
        """The visit stays provisional until events have shown its last block."""
        key = self.mirror.last_key(token_keys)
        if key is None or key in self.mirror:
            visit.confirmed_in = self._epoch
            return
        self._awaited[key] = [visit, *self._awaited.get(key, ())[:7]]
        if len(self._awaited) > _MAX_AWAITED:
            del self._awaited[next(iter(self._awaited))]

    def tokens_held(self, prefix: Prefix, run: Run[Visit] | None, estimate: int, now: float) -> int:
        """What the events leave of `estimate`, which is the match with `run`."""
        mirror = self.mirror
        seen = mirror.tokens_held(prefix.keys, prefix.size) if prefix.exact else 0
        if run is None:
            return seen
        visit = run.value
        if visit.confirmed_in != self._epoch and (
            now < visit.prefilled_at + _GRACE_S or self._blind_at >= visit.prefilled_at - _GRACE_S
        ):
            return max(seen, estimate)
        if prefix.exact:
            return seen
        if visit.ids is None or not visit.own_ids:
            return min(estimate, len(mirror) * mirror.block_size)
        return mirror.tokens_held(visit.ids.keys, estimate)

    def has_evicted(self, run: Run[Visit]) -> bool:
        """Whether events have removed all of the run."""
        visit, step = run.value, max(self.block_size, self._unit)
        if visit.confirmed_in != self._epoch or not visit.ended:
            return False
        if visit.exact:
            keys, skipped = memoryview(run.keys).cast("Q"), run.start
        elif visit.ids is not None:
            keys, skipped = visit.ids.keys, 0
        else:
            return False
        # The end of the first engine block that lies within the run.
        start = run.start * (self._unit if visit.exact else run.tokens_per_key)
        at = (-(-int(start) // step) + 1) * step // self._unit - 1 - skipped
        if at >= keys.nbytes // KEY:
            return False
        return keys[at] not in self.mirror

    def note_hit(self, claimed: int, cached: int, sent_at: float) -> float | None:
        """If replies now show that the cache was reset unannounced: by when."""
        weight = 0.5 if self._misses >= _MISSES_OF_A_RESET - 1 else 0.1
        self.trust += weight * (min(1, cached / claimed) - self.trust)
        self._misses = 0 if cached else self._misses + 1
        if self._misses == 1:
            self._missed_at = sent_at
        return self._missed_at if self._misses == _MISSES_OF_A_RESET else None
