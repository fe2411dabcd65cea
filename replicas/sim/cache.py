"""A prefix cache of fixed-size blocks that evicts in vLLM's order.

A block is blank, reserved by one request, or stored under a key. A stored block that no request
holds is idle: it still gives hits, until it is the oldest one and no blank block is left.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import cast


class BlockCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # In blocks.
        self._blank = capacity
        self._by_key: dict[int, int] = {}
        self._copies: dict[int, list[int]] = {}  # Further blocks that hold a key of `_by_key`.
        self._idle: OrderedDict[int, None] = OrderedDict()  # The next to be evicted comes first.
        # Only stored blocks have a number, which indexes these two lists.
        self._keys: list[int] = []
        self._holders: list[int] = []
        self._spare_numbers: list[int] = []

    @property
    def free(self) -> int:
        """How many blocks can be reserved now."""
        return self._blank + len(self._idle)

    def match(self, keys: Iterable[int]) -> list[int]:
        """The blocks of the leading keys that are cached. It changes nothing."""
        found = takewhile(partial(is_not, None), map(self._by_key.get, keys))
        return cast(list[int], list(found))

    def count_idle(self, blocks: Iterable[int]) -> int:
        """How many of `blocks` count as free until they are held."""
        return sum(map(self._idle.__contains__, blocks))

    def hold(self, blocks: Iterable[int]) -> None:
        holders, idle = self._holders, self._idle
        for block in blocks:
            if not holders[block]:
                del idle[block]
            holders[block] += 1

    def reserve(self, count: int) -> list[int]:
        """Take `count` of the free blocks, blank ones first. Returns the keys evicted."""
        short = count - self._blank
        self._blank = max(0, -short)
        return [self._evict() for _ in range(short)]

    def store(self, keys: Iterable[int]) -> list[int]:
        """Put each key on a reserved block, which stays held, even if the key is cached already."""
        blocks = []
        for key in keys:
            if self._spare_numbers:
                block = self._spare_numbers.pop()
                self._keys[block], self._holders[block] = key, 1
            else:
                block = len(self._keys)
                self._keys.append(key)
                self._holders.append(1)
            if self._by_key.setdefault(key, block) != block:
                self._copies.setdefault(key, []).append(block)
            blocks.append(block)
        return blocks

    def release(self, stored: Sequence[int], reserved: int) -> None:
        """Give back one request's blocks, tail first, so that a prefix shrinks from its end."""
        self._blank += reserved
        holders, idle = self._holders, self._idle
        for block in reversed(stored):
            holders[block] -= 1
            if not holders[block]:
                idle[block] = None

    def clear(self) -> bool:
        """Forget everything, unless a block is in use."""
        if self.free < self.capacity:
            return False
        self.reserve(self.capacity)
        self._blank = self.capacity
        return True

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        self._spare_numbers.append(block)
        key = self._keys[block]
        copies = self._copies.get(key)
        if copies is None:
            del self._by_key[key]
            return key
        if self._by_key[key] == block:
            self._by_key[key] = copies.pop(0)
        else:
            copies.remove(block)
        if not copies:
            del self._copies[key]
        return key
