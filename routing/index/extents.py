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
_MAX_FRESH = 1 << 16  # Blocks; a tier announces its copy within a few steps of the GPU.


class Extent(Struct, eq=False):
    """Consecutive blocks. It follows the first `start - parent.start` of its parent's."""

    hashes: bytes
    parent: "Extent | None"
    start: int  # Blocks before it.
    anchored: bool  # Else its root follows blocks that no event told of, and `start` omits them.
    held: dict[str, int]  # How many of its blocks each holder has, if any.
    keys: bytes = b""  # Our token keys for its leading blocks, where they are known.

    def view(self) -> memoryview:
        return memoryview(self.hashes).cast("Q")


class TierBlocks:
    """What one tier holds."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.blocks = 0
        self.tails: dict[int, Extent] = {}  # By the last block held. The longest unchanged first.
        self.copies: dict[int, int] = {}  # Beyond the first; most blocks have none.
        self.strays: set[int] = set()  # Removed before their tails were, or never known.
        self.early: set[int] = set()  # Stored in a lower tier before the GPU announced them.


def reach(extent: Extent | None, blocks: int, holder: str) -> int:
    """How many of the first `blocks` on the way to `extent` the holder has."""
    while extent is not None:
        if extent.start < blocks:
            if held := extent.held.get(holder):
                return min(blocks, extent.start + held)
            blocks = extent.start
        extent = extent.parent
    return 0


class Extents:
    def __init__(self) -> None:
        self.blocks = 0  # In the extents of which anything is held.
        self.heads: dict[int, Extent] = {}
        self._fresh: dict[int, Extent] = {}  # Where the latest blocks are, in two generations.
        self._stale: dict[int, Extent] = {}

    def store(
        self, holder: TierBlocks, hashes: list[int], parent: int | None, near: Extent | None
    ) -> tuple[Extent, int, int]:
        """A GPU has stored blocks. `near` is a likely relative.

        Returns the extent of the last, the blocks up to there, and how many were new to all.
        """
        extent, at = (None, 0) if parent is None else self._find(holder, hashes[0], parent, near)
        packed, done, new = array("Q", hashes).tobytes(), 0, 0
        while done < len(hashes):
            same = 0 if extent is None else common_keys(extent.hashes, at, packed, done)
            if extent is not None and same:
                self._count_copies(holder, hashes[done : done + same], extent, at)
            elif (child := self.heads.get(hashes[done])) is not None and child is not extent:
                extent, at = child, 0
                continue
            else:
                same = new = len(hashes) - done
                extent, at = self._append(extent, at, packed[done * KEY :])
            at, done = at + same, done + same
            self.hold(holder, extent, at)
        if holder.strays:
            holder.strays.difference_update(hashes)
        assert extent is not None
        return extent, extent.start + at, new

    def await_copies(self, hashes: list[int], extent: Extent, below: Sequence[TierBlocks]) -> None:
        """These blocks, which end in `extent`, may be announced by the tiers `below` the GPU."""
        if len(self._fresh) > _MAX_FRESH:
            self._stale, self._fresh = self._fresh, {}
        self._fresh.update(zip(hashes, repeat(extent)))
        for holder in below:
            if holder.early and (early := holder.early.intersection(hashes)):
                holder.early -= early
                self.copy(holder, early)

    def copy(self, holder: TierBlocks, hashes: set[int]) -> bool:
        """A lower tier has stored blocks, in any order. Returns whether any is known."""
        if holder.strays:
            holder.strays -= hashes
        extents = set(map(self._fresh.get, hashes))
        if None in extents:
            unknown = hashes.difference(self._fresh)
            extents.update(map(self._stale.get, unknown))
            holder.early = unknown if len(holder.early) > _MAX_STRAYS else holder.early | unknown
        for extent in filter(None, extents):
            self._hold_deepest(holder, extent, hashes)
        return any(extents)

    def remove(self, holder: TierBlocks, hashes: list[int]) -> None:
        if not (holder.copies or holder.strays):
            hashes = self._truncate(holder, hashes)
        if not hashes:
            return
        gone = set(hashes)
        for twin in holder.copies.keys() & gone:
            if (left := holder.copies.pop(twin) - hashes.count(twin)) >= 0:
                gone.remove(twin)
                holder.copies.update({twin: left} if left else {})
        tails, strays = holder.tails, holder.strays
        ends = [tails[each] for each in tails.keys() & gone]
        strays |= gone
        for extent in ends:
            backwards = extent.view()[extent.held[holder.name] - 1 :: -1]
            taken = list(takewhile(strays.__contains__, backwards))
            self.set_held(holder, extent, len(backwards) - len(taken))
            if len(taken) == len(strays):
                strays.clear()
            else:
                strays.difference_update(taken)
        if strays:  # Whatever the order, a run is of no use without its head.
            for head in self.heads.keys() & (gone & strays):
                self.set_held(holder, self.heads[head], 0)
            if len(strays) > _MAX_STRAYS:
                strays.clear()

    def drop_oldest(self, holder: TierBlocks) -> None:
        self.set_held(holder, next(iter(holder.tails.values())), 0)

    def clear(self, holder: TierBlocks) -> None:
        for extent in list(holder.tails.values()):
            self.set_held(holder, extent, 0)
        holder.copies.clear()
        holder.strays.clear()
        holder.early.clear()

    def hold(self, holder: TierBlocks, extent: Extent | None, blocks: int) -> None:
        """The holder has at least this many of the extent's, and so all that they follow."""
        while extent is not None and extent.held.get(holder.name, 0) < blocks:
            self.set_held(holder, extent, blocks)
            blocks = extent.start - extent.parent.start if extent.parent else 0
            extent = extent.parent

    def _truncate(self, holder: TierBlocks, hashes: list[int]) -> list[int]:
        """The usual case, in bulk: tails, last block first. Returns what was not that."""
        packed, left = array("Q", hashes[::-1]).tobytes(), len(hashes)
        while left and (extent := holder.tails.get(hashes[-left])) is not None:
            held = extent.held[holder.name]
            taken = min(held, left)
            if not extent.hashes.startswith(
                packed[(left - taken) * KEY : left * KEY], (held - taken) * KEY
            ):
                break
            self.set_held(holder, extent, held - taken)
            left -= taken
        return hashes[len(hashes) - left :]

    def _hold_deepest(self, holder: TierBlocks, extent: Extent | None, hashes: set[int]) -> None:
        while extent is not None:
            view = extent.view()
            found = compress(count(len(view), -1), map(hashes.__contains__, view[::-1]))
            if blocks := next(found, 0):
                self.hold(holder, extent, blocks)
                return
            extent = extent.parent

    def set_held(self, holder: TierBlocks, extent: Extent, blocks: int) -> None:
        view, held, was_held = extent.view(), extent.held, bool(extent.held)
        if before := held.pop(holder.name, 0):
            del holder.tails[view[before - 1]]
            holder.blocks -= before
        # A block can be in two extents, if one began where events were missed.
        if blocks and holder.tails.setdefault(view[blocks - 1], extent) is extent:
            held[holder.name] = blocks
            holder.blocks += blocks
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
        self, holder: TierBlocks, first: int, parent: int, near: Extent | None
    ) -> tuple[Extent, int]:
        """The extent in which the block `first` belongs, and the place."""
        if (extent := holder.tails.get(parent)) is not None:
            return extent, extent.held[holder.name]
        if (extent := self.heads.get(first)) is not None:
            return extent, 0
        if (extent := self.heads.get(parent)) is not None:
            return extent, 1
        wanted = array("Q", [parent]).tobytes()
        while near is not None:
            if (at := near.hashes.rfind(wanted)) % KEY == 0:
                return near, at // KEY + 1
            near = near.parent
        for extent in reversed(holder.tails.values()):
            if (at := extent.hashes.rfind(wanted)) % KEY == 0:
                return extent, at // KEY + 1
        return Extent(wanted, None, 0, False, {}), 1

    def _count_copies(self, holder: TierBlocks, hashes: list[int], extent: Extent, at: int) -> None:
        for again in hashes[: max(0, extent.held.get(holder.name, 0) - at)]:
            if again not in holder.strays and len(holder.copies) < holder.blocks:
                holder.copies[again] = holder.copies.get(again, 0) + 1
