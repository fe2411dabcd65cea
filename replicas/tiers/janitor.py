"""Keeps one folder under its cap. It runs as a process of its own, as a full disk has millions of
files, and answers each `JanitorOrder` on its standard input with a `JanitorReport`.

What it learns of use it writes into the files' times, where the next gateway finds it.
"""

import os
import shutil
import signal
import sys
import threading
import time
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct, msgpack

from prefixgate.replicas.tiers.durability import sync_blocks
from prefixgate.replicas.tiers.folder import BlockFile, find_blocks, remove_empty_folders, room

LENGTH_BYTES = 8  # Before each message.
_HIGH, _LOW = 0.9, 0.8  # Of the cap: engines go on writing while a round is under way.
_REST = 50  # Times as long as a round took, unless the disk fills sooner.
_RANK_NS = 100  # The step between the times given to two blocks that follow in the ranking.
_SYNC_S = 60  # A power cut costs the blocks that were written or used in about this time.


class Recency:
    """Works out which blocks of one set of weights were used last, from the GPUs' cache events.

    A hit touches no file and sends no event. But whatever is used is in a GPU's cache, and vLLM
    evicts from there the least recently used blocks, tails first. So the order in which blocks
    leave is the order in which they were used.
    """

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
        """Rank the blocks in a GPU and those used since the last call, the most recent first.

        No block comes before its parent. The list is empty if nothing has happened.
        """
        if not self._changed:
            return []
        ranked = self._in_gpus() | dict.fromkeys(reversed(self._left))
        self._left, self._changed = {}, False
        return list(ranked)

    def _in_gpus(self) -> dict[int, None]:
        """Rank the blocks in the GPUs. A new block shows that all before it were just used."""
        ranked: dict[int, None] = {}
        for tip in reversed(self._parents):
            chain: dict[int, None] = {}
            block: int | None = tip
            while block in self._parents and block not in ranked and block not in chain:
                chain[block] = None
                block = self._parents[block]
            ranked |= dict.fromkeys(reversed(chain))
        return ranked


class Use(Struct, array_like=True):
    """An event of a GPU's cache."""

    weights: str
    replica: str
    kind: Literal["stored", "removed", "cleared"]
    blocks: bytes = b""  # Packed, 64 bits each.
    parent: int | None = None


class JanitorOrder(Struct):
    cap_bytes: int | None
    in_use: list[str]  # The subfolders that replicas have.
    uses: list[Use]
    last: bool = False  # Write down what is known, as the gateway is stopping.


class JanitorReport(Struct):
    """What a round of trimming found and deleted. The dicts are keyed by subfolder."""

    cap_bytes: int
    block_bytes: dict[str, int]
    dropped: dict[str, bytes | None]  # Packed hashes; None if someone else has deleted them all.


class Janitor:
    def __init__(self, disk: Path) -> None:
        self._disk = disk
        self._recency: defaultdict[str, Recency] = defaultdict(Recency)
        self._held: Counter[str] = Counter()  # Bytes, after the last round.
        self._disk_used = 0  # Of the whole disk, at that time.
        self._rest_until = 0.0
        self._cap_bytes: int | None = None  # As last ordered.

    def handle(self, order: JanitorOrder) -> JanitorReport | None:
        """Take in the order's events, and trim the folder if that is due. Otherwise return None."""
        for use in order.uses:
            recency = self._recency[use.weights]
            if use.kind == "stored":
                recency.stored(use.replica, use.parent, array("Q", use.blocks))
            elif use.kind == "removed":
                recency.removed(use.replica, array("Q", use.blocks))
            else:
                recency.cleared(use.replica)
        self._disk.mkdir(mode=0o700, parents=True, exist_ok=True)
        began, disk_used = time.monotonic(), shutil.disk_usage(self._disk).used
        guess = self._held.total() + max(0, disk_used - self._disk_used)
        resting = began < self._rest_until and order.cap_bytes == self._cap_bytes and not order.last
        if resting and guess <= _HIGH * self._cap(order, guess):
            return None
        self._cap_bytes = order.cap_bytes
        report = self._round(order, disk_used)
        self._rest_until = began + _REST * (time.monotonic() - began)
        return report

    def _cap(self, order: JanitorOrder, ours: int) -> int:
        return min(room(self._disk, ours), order.cap_bytes or sys.maxsize)

    def _round(self, order: JanitorOrder, disk_used: int) -> JanitorReport:
        blocks = self._dated_blocks()
        held: Counter[str] = Counter()
        hashes: defaultdict[str, set[int]] = defaultdict(set)  # Each rank has a file for each.
        for block in blocks:
            held[block.weights] += block.size
            hashes[block.weights].add(block.hash)
        cap = self._cap(order, total := held.total())
        report = JanitorReport(cap, {name: held[name] // len(hashes[name]) for name in held}, {})
        if total > _HIGH * cap:
            dropped: defaultdict[str, array[int]] = defaultdict(lambda: array("Q"))
            for block in sorted(blocks):
                if held.total() <= _LOW * cap:
                    break
                with suppress(OSError):
                    Path(block.path).unlink(missing_ok=True)
                    held[block.weights] -= block.size
                    dropped[block.weights].append(block.hash)
            report.dropped = {name: each.tobytes() for name, each in dropped.items()}
        report.dropped |= dict.fromkeys(set(+self._held) - set(hashes))
        for name in report.dropped.keys() - set(+held) - set(order.in_use):
            remove_empty_folders(self._disk / name)
        for name in self._recency.keys() - set(order.in_use):
            del self._recency[name]
        self._held, self._disk_used = held, disk_used - (total - held.total())
        return report

    def _dated_blocks(self) -> list[BlockFile]:
        now = time.time_ns()
        dates = {
            name: {block: now - rank * _RANK_NS for rank, block in enumerate(recency.ranking())}
            for name, recency in self._recency.items()
        }
        blocks = []
        for block in find_blocks(self._disk):
            if used_ns := dates.get(block.weights, {}).get(block.hash):
                with suppress(OSError):
                    os.utime(block.path, ns=(used_ns, used_ns))
            blocks.append(block._replace(used_ns=used_ns) if used_ns else block)
        return blocks


def framed(message: JanitorOrder | JanitorReport | None) -> bytes:
    content = msgpack.encode(message)
    return len(content).to_bytes(LENGTH_BYTES) + content


def _sync(disk: Path) -> None:
    with suppress(OSError):  # The older mark then stands, which only costs more blocks at a reboot.
        sync_blocks(disk)


def _keep_syncing(disk: Path) -> None:
    while True:
        time.sleep(_SYNC_S)
        _sync(disk)


def _main(disk: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The gateway ends us, by closing our input.
    threading.Thread(target=_keep_syncing, args=[disk], daemon=True).start()
    janitor, orders, reports = Janitor(disk), sys.stdin.buffer, sys.stdout.buffer
    while length := int.from_bytes(orders.read(LENGTH_BYTES)):
        order = msgpack.decode(orders.read(length), type=JanitorOrder)
        report = janitor.handle(order)
        if order.last:
            _sync(disk)
        reports.write(framed(report))
        reports.flush()


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
