"""One engine's cache as its KV events describe it, in the gateway's own keys."""

from collections.abc import Sequence

from msgspec.structs import replace

from prefixgate.routing.hashing import block_keys
from prefixgate.routing.messages import BlocksStored, EngineHash

_SHORT = (1 << 60) - 1  # An integer of 60 bits takes 32 bytes, and a longer one 48.
_CHURN = 0.5  # The dicts are rebuilt after removals of this share of their size.


class Mirror:
    """Plain dicts of integers throughout: the garbage collector does not look into those."""

    def __init__(self, unit: int) -> None:
        self.block_size = 0  # The engine's, from its events.
        self._unit = unit
        self._keys: dict[EngineHash, int] = {}  # Our last key at or before the block's end.
        self._copies: dict[EngineHash, int] = {}  # Beyond the first; most blocks have none.
        self._rests: dict[EngineHash, Sequence[int]] = {}  # The block's ids after that key.
        self._held: dict[int, int] = {}  # How many of the engine's hashes stand for each key.
        self._removed = 0

    def __len__(self) -> int:
        return len(self._keys)

    def __contains__(self, key: int) -> bool:
        return key in self._held

    def store(self, event: BlocksStored) -> list[int] | None:
        """Our key for each block; None if they follow a block of which nothing is known."""
        before = None if event.parent is None else hash(event.parent) & _SHORT
        event = replace(event, hashes=_shortened(event.hashes), parent=before)
        parent = event.root if before is None else self._keys.get(before)
        size = event.block_size
        if parent is None or size < 1 or len(event.token_ids) != len(event.hashes) * size:
            return None
        self.block_size = size
        try:
            keys = self._recut(event, parent)
        except OverflowError:
            return None
        new = dict(zip(event.hashes, keys, strict=True))
        for again in new.keys() & self._keys.keys():
            self._copies[again] = self._copies.get(again, 0) + 1
            del new[again]
        self._keys.update(new)
        held = self._held
        for engine_hash, key in new.items():
            if size >= self._unit or self._ends_a_key(engine_hash):
                held[key] = held.get(key, 0) + 1
        return keys

    def remove(self, hashes: list[EngineHash]) -> None:
        keys, copies, held = self._keys, self._copies, self._held
        for engine_hash in _shortened(hashes):
            if engine_hash in copies:
                if left := copies.pop(engine_hash) - 1:
                    copies[engine_hash] = left
            elif (key := keys.pop(engine_hash, None)) is not None:
                counted = self.block_size >= self._unit or self._ends_a_key(engine_hash)
                if counted and (left := held.pop(key, 1) - 1):
                    held[key] = left
                if self._rests:
                    self._rests.pop(engine_hash, None)
        self._removed += len(hashes)
        # Left to clear away its own dead entries, a dict makes room for three times its size.
        if self._removed > _CHURN * len(keys):
            self._keys, self._held, self._removed = dict(keys), dict(held), 0

    def last_key(self, keys: Sequence[int]) -> int | None:
        """The key that is held once all whole engine blocks of a prompt are; None if no block."""
        step = max(self.block_size, self._unit)
        end = len(keys) * self._unit // step * step
        return keys[end // self._unit - 1] if end else None

    def tokens_held(self, keys: Sequence[int], limit: int, beyond: int = 0) -> int:
        """How many leading tokens, of at most `limit`, are cached; 0 unless more than `beyond`.

        Prefixes shrink from the end.
        """
        unit, held = self._unit, self._held
        step = max(self.block_size, unit)
        low, high = beyond // step + 1, min(limit, len(keys) * unit + unit - 1) // step
        if high < low or keys[low * step // unit - 1] not in held:
            return 0
        middle = high
        while low < high:
            if keys[middle * step // unit - 1] in held:
                low = middle
            else:
                high = middle - 1
            middle = (low + high + 1) // 2
        return low * step

    def _ends_a_key(self, engine_hash: EngineHash) -> bool:
        return len(self._rests.get(engine_hash, ())) < self.block_size

    def _recut(self, event: BlocksStored, parent: int) -> list[int]:
        unit, size = self._unit, event.block_size
        if size % unit == 0:
            return block_keys(event.token_ids, unit, parent)[size // unit - 1 :: size // unit]
        before = () if event.parent is None else self._rests.get(event.parent, ())
        ids = [*before, *event.token_ids]
        chain = [parent, *block_keys(ids, unit, parent)]
        ends = range(len(before) + size, len(ids) + 1, size)
        for engine_hash, end in zip(event.hashes, ends, strict=True):
            if end % unit:
                self._rests[engine_hash] = tuple(ids[end - end % unit : end])
        return [chain[end // unit] for end in ends]


def _shortened(hashes: list[EngineHash]) -> list[EngineHash]:
    return [hash(each) & _SHORT for each in hashes]
