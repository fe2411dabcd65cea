"""The caches below the GPU's: host memory, and a disk that engines may share.

As in vLLM, both are written through with a prompt's blocks, and the disk is read through the host.
"""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

Medium = Literal["CPU", "STORAGE"]
PULL_TOKEN_S = 5.2e-6  # From another engine: 131 kB a token, at 200 Gbit/s.


class Moved(NamedTuple):
    """What a tier took in, and what it let go to make room."""

    medium: Medium
    stored: list[int]
    removed: list[int]


class Store(Protocol):
    def count(self, keys: Sequence[int]) -> int:
        """How many of the leading `keys` it holds."""

    def keep(self, keys: Sequence[int]) -> tuple[list[int], list[int]]:
        """A prompt's leading blocks have been used. Returns the new ones, and those evicted."""


class LruStore:
    """Least recently used out, tails first."""

    def __init__(self, blocks: int) -> None:
        self.capacity = blocks
        self._keys: OrderedDict[int, None] = OrderedDict()

    def count(self, keys: Sequence[int]) -> int:
        return bisect_left(keys, True, key=lambda key: key not in self._keys)

    def keep(self, keys: Sequence[int]) -> tuple[list[int], list[int]]:
        held, keys = self._keys, keys[: self.capacity]
        new = list(keys[self.count(keys) :])
        held.update(dict.fromkeys(new))
        deque(map(held.move_to_end, reversed(keys)), maxlen=0)
        return new, [held.popitem(last=False)[0] for _ in range(len(held) - self.capacity)]

    def clear(self) -> None:
        self._keys.clear()


@dataclass(slots=True)
class Tiers:
    """One engine's. The speeds are those of 131 kB a token at 25 and 5 GB/s."""

    host: LruStore
    disk: Store | None = None
    host_token_s: float = 5.2e-6
    disk_token_s: float = 26e-6  # All the way to the GPU.
    _read_at: float = field(default=float("-inf"), init=False)
    _copied_at: float = field(default=float("-inf"), init=False)

    def match(self, keys: Sequence[int]) -> tuple[int, int]:
        """How many of the leading `keys` would load from the host, and how many from the disk."""
        keys = keys[: self.host.capacity]
        in_host = self.host.count(keys)
        return in_host, 0 if self.disk is None else self.disk.count(keys[in_host:])

    def read(self, tokens: int, now: float) -> float:
        """When they will have come from the disk to the host. Reads take turns."""
        seconds = tokens * max(0, self.disk_token_s - self.host_token_s)
        self._read_at = max(self._read_at, now) + seconds
        return self._read_at

    def copy(self, tokens: int, now: float) -> float:
        """The same from the host to the GPU."""
        self._copied_at = max(self._copied_at, now) + tokens * self.host_token_s
        return self._copied_at

    def keep(self, keys: Sequence[int]) -> list[Moved]:
        moves = [Moved("CPU", *self.host.keep(keys))]
        if self.disk is not None:
            moves.append(Moved("STORAGE", *self.disk.keep(keys)))
        return [move for move in moves if move.stored or move.removed]
