"""Which blocks were used last, from the events of the GPUs' caches. No I/O.

A hit touches no file and sends no event. But whatever is used is in a GPU's cache, and vLLM evicts
from there the least recently used, tails first. So the order of leaving is the order of use.
"""

from collections import defaultdict
from collections.abc import Iterable


class Recency:
    """For the replicas that share one set of weights."""

    def __init__(self) -> None:
        self._held: defaultdict[str, set[int]] = defaultdict(set)  # By replica.
        self._parents: dict[int, int | None] = {}  # Of all that are held, the newest last.
        self._left: dict[int, None] = {}  # Since the last ranking, the latest last.
        self._changed = False

    def stored(self, replica: str, parent: int | None, blocks: Iterable[int]) -> None:
        held, self._changed = self._held[replica], True
        for block in blocks:
            held.add(block)
            self._parents.pop(block, None)
            self._parents[block] = parent
            parent = block

    def removed(self, replica: str, blocks: Iterable[int]) -> None:
        held, self._changed = self._held[replica], True
        for block in blocks:
            held.discard(block)
            if not any(block in each for each in self._held.values()):
                self._parents.pop(block, None)
                self._left.pop(block, None)
                self._left[block] = None

    def cleared(self, replica: str) -> None:
        held = self._held[replica]
        self.removed(replica, [block for block in reversed(self._in_gpus()) if block in held])

    def ranking(self) -> list[int]:
        """The blocks used since the last call, and those in a GPU: the most precious first.
        No block comes before its parent. Empty if nothing has happened."""
        if not self._changed:
            return []
        ranked = self._in_gpus() | dict.fromkeys(reversed(self._left))
        self._left, self._changed = {}, False
        return list(ranked)

    def _in_gpus(self) -> dict[int, None]:
        """A new block shows that all before it have just been used."""
        ranked: dict[int, None] = {}
        for tip in reversed(self._parents):
            chain: dict[int, None] = {}
            block: int | None = tip
            while block in self._parents and block not in ranked and block not in chain:
                chain[block] = None
                block = self._parents[block]
            ranked |= dict.fromkeys(reversed(chain))
        return ranked
