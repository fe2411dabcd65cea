"""The engines' blocks as their KV events name them, kept in runs and not one by one.

An engine's hashes are chained like our keys, so they form a tree. A store extends a run, and since
engines evict tails first, a tier holds a leading part of each run: one number says how much. Only
the two ends of a run are filed by hash, so a block costs its eight bytes.
"""

from array import array
from collections.abc import Sequence
from itertools import compress, count, repeat, takewhile

from msgspec import Struct

from prefixgate.routing.index.tree import KEY, common_keys

_MAX_STRAYS = 4096
# So many new blocks are remembered, which is enough because a lower tier announces its copy within
# a few steps of the GPU.
_MAX_FRESH = 1 << 16


class Extent(Struct, eq=False):
    """Consecutive blocks, which follow the first `start - parent.start` blocks of the parent."""

    hashes: bytes
    parent: "Extent | None"
    start: int  # This many blocks come before it.
    # If this is false, its root follows blocks that no event announced, and `start` omits those.
    anchored: bool
    held: dict[str, int]  # This says how many of its blocks each tier holds, if any.
    keys: bytes = b""  # These are our token keys for its leading blocks, where they are known.

    def view(self) -> memoryview:
        return memoryview(self.hashes).cast("Q")


class TierBlocks:
    """The blocks that one tier holds, according to events."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.blocks = 0
        # Its extents are filed by the last block held, with the longest unchanged first.
        self.tails: dict[int, Extent] = {}
        # This counts the extra copies of blocks that were stored more than once.
        self.copies: dict[int, int] = {}
        # These were removed before their tails were, or were never known.
        self.strays: set[int] = set()
        self.early: set[int] = set()  # These were stored here before the GPU announced them.


def reach(extent: Extent | None, blocks: int, tier: str) -> int:
    """Return how many of the first `blocks` on the way to `extent` the tier holds."""
    while extent is not None:
        if extent.start < blocks:
            if held := extent.held.get(tier):
                return min(blocks, extent.start + held)
            blocks = extent.start
        extent = extent.parent
    return 0


class Extents:
    """The tree of extents, which all tiers share."""

    def __init__(self) -> None:
        self.blocks = 0  # It counts the blocks of every extent of which a tier holds anything.
        self.heads: dict[int, Extent] = {}
        # These two find the extents of the latest blocks. The older generation is dropped whole.
        self._fresh: dict[int, Extent] = {}
        self._stale: dict[int, Extent] = {}

    def store(
        self, tier: TierBlocks, hashes: list[int], parent: int | None, near: Extent | None
    ) -> tuple[Extent, int, int]:
        """Record that a GPU has stored blocks. `near` is an extent that they probably continue.

        The result is the last block's extent, the number of blocks up to there, and how many of
        them no tier had before.
        """
        extent, at = (None, 0) if parent is None else self._find(tier, hashes[0], parent, near)
        packed, done, new = array("Q", hashes).tobytes(), 0, 0
        while done < len(hashes):
            same = 0 if extent is None else common_keys(extent.hashes, at, packed, done)
            if extent is not None and same:
                self._count_copies(tier, hashes[done : done + same], extent, at)
            elif (child := self.heads.get(hashes[done])) is not None and child is not extent:
                extent, at = child, 0
                continue
            else:
                same = new = len(hashes) - done
                extent, at = self._append(extent, at, packed[done * KEY :])
            at, done = at + same, done + same
            self.hold(tier, extent, at)
        if tier.strays:
            tier.strays.difference_update(hashes)
        assert extent is not None
        return extent, extent.start + at, new

    def await_copies(self, hashes: list[int], extent: Extent, below: Sequence[TierBlocks]) -> None:
        """Remember that these blocks end in `extent`, since the tiers `below` may copy them."""
        if len(self._fresh) > _MAX_FRESH:
            self._stale, self._fresh = self._fresh, {}
        self._fresh.update(zip(hashes, repeat(extent)))
        for tier in below:
            if tier.early and (early := tier.early.intersection(hashes)):
                tier.early -= early
                self.copy(tier, early)

    def copy(self, tier: TierBlocks, hashes: set[int]) -> bool:
        """Record that a lower tier has stored blocks, and return whether any of them is known."""
        if tier.strays:
            tier.strays -= hashes
        extents = set(map(self._fresh.get, hashes))
        if None in extents:
            unknown = hashes.difference(self._fresh)
            extents.update(map(self._stale.get, unknown))
            tier.early = unknown if len(tier.early) > _MAX_STRAYS else tier.early | unknown
        for extent in filter(None, extents):
            self._hold_deepest(tier, extent, hashes)
        return any(extents)

    def remove(self, tier: TierBlocks, hashes: list[int]) -> None:
        """Record that a tier has evicted blocks, which may come in any order."""
        if not (tier.copies or tier.strays):
            hashes = self._truncate(tier, hashes)
        if not hashes:
            return
        gone = set(hashes)
        for twin in tier.copies.keys() & gone:
            if (left := tier.copies.pop(twin) - hashes.count(twin)) >= 0:
                gone.remove(twin)
                tier.copies.update({twin: left} if left else {})
        tails, strays = tier.tails, tier.strays
        ends = [tails[each] for each in tails.keys() & gone]
        strays |= gone
        for extent in ends:
            backwards = extent.view()[extent.held[tier.name] - 1 :: -1]
            taken = list(takewhile(strays.__contains__, backwards))
            self.set_held(tier, extent, len(backwards) - len(taken))
            if len(taken) == len(strays):
                strays.clear()
            else:
                strays.difference_update(taken)
        if strays:  # Whatever the order, a run is of no use without its head.
            for head in self.heads.keys() & (gone & strays):
                self.set_held(tier, self.heads[head], 0)
            if len(strays) > _MAX_STRAYS:
                strays.clear()

    def drop_oldest(self, tier: TierBlocks) -> None:
        self.set_held(tier, next(iter(tier.tails.values())), 0)

    def clear(self, tier: TierBlocks) -> None:
        for extent in list(tier.tails.values()):
            self.set_held(tier, extent, 0)
        tier.copies.clear()
        tier.strays.clear()
        tier.early.clear()

    def hold(self, tier: TierBlocks, extent: Extent | None, blocks: int) -> None:
        """Record that the tier has at least `blocks` of the extent, and so all that they follow."""
        while extent is not None and extent.held.get(tier.name, 0) < blocks:
            self.set_held(tier, extent, blocks)
            blocks = extent.start - extent.parent.start if extent.parent else 0
            extent = extent.parent

    def _truncate(self, tier: TierBlocks, hashes: list[int]) -> list[int]:
        """Remove whole tails that come last block first, as is usual. Return the other hashes."""
        packed, left = array("Q", hashes[::-1]).tobytes(), len(hashes)
        while left and (extent := tier.tails.get(hashes[-left])) is not None:
            held = extent.held[tier.name]
            taken = min(held, left)
            if not extent.hashes.startswith(
                packed[(left - taken) * KEY : left * KEY], (held - taken) * KEY
            ):
                break
            self.set_held(tier, extent, held - taken)
            left -= taken
        return hashes[len(hashes) - left :]

    def _hold_deepest(self, tier: TierBlocks, extent: Extent | None, hashes: set[int]) -> None:
        while extent is not None:
            view = extent.view()
            found = compress(count(len(view), -1), map(hashes.__contains__, view[::-1]))
            if blocks := next(found, 0):
                self.hold(tier, extent, blocks)
                return
            extent = extent.parent

    def set_held(self, tier: TierBlocks, extent: Extent, blocks: int) -> None:
        """Record that the tier holds exactly the first `blocks` of the extent."""
        view, held, was_held = extent.view(), extent.held, bool(extent.held)
        if before := held.pop(tier.name, 0):
            del tier.tails[view[before - 1]]
            tier.blocks -= before
        # A block can be in two extents, if one began where events were missed.
        if blocks and tier.tails.setdefault(view[blocks - 1], extent) is extent:
            held[tier.name] = blocks
            tier.blocks += blocks
        if held and not was_held:
            self.heads[view[0]] = extent
            self.blocks += len(view)
        elif was_held and not held:
            self.blocks -= len(view)
            if self.heads.get(view[0]) is extent:
                del self.heads[view[0]]

    def _append(self, extent: Extent | None, at: int, hashes: bytes) -> tuple[Extent, int]:
        if extent is None:
            return Extent(hashes, None, 0, True, {}), 0
        if at * KEY < len(extent.hashes):
            return Extent(hashes, extent, extent.start + at, extent.anchored, {}), 0
        extent.hashes += hashes
        self.blocks += len(hashes) // KEY if extent.held else 0
        return extent, at

    def _find(
        self, tier: TierBlocks, first: int, parent: int, near: Extent | None
    ) -> tuple[Extent, int]:
        """Return the extent in which the block `first` belongs, and its place there."""
        if (extent := tier.tails.get(parent)) is not None:
            return extent, extent.held[tier.name]
        if (extent := self.heads.get(first)) is not None:
            return extent, 0
        if (extent := self.heads.get(parent)) is not None:
            return extent, 1
        wanted = array("Q", [parent]).tobytes()
        while near is not None:
            if (at := near.hashes.rfind(wanted)) % KEY == 0:
                return near, at // KEY + 1
            near = near.parent
        for extent in reversed(tier.tails.values()):
            if (at := extent.hashes.rfind(wanted)) % KEY == 0:
                return extent, at // KEY + 1
        return Extent(wanted, None, 0, False, {}), 1

    def _count_copies(self, tier: TierBlocks, hashes: list[int], extent: Extent, at: int) -> None:
        for again in hashes[: max(0, extent.held.get(tier.name, 0) - at)]:
            if again not in tier.strays and len(tier.copies) < tier.blocks:
                tier.copies[again] = tier.copies.get(again, 0) + 1
