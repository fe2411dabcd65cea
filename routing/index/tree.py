"""Which replica was sent which prefixes: a radix tree over runs of keys, least recently used out.

Keys are chained, so one key names a whole prefix. Nodes therefore need no pointers: each is filed
under its first key, and a walk looks up the prompt's next key. Keys stay packed in `bytes`, and
nodes and runs are hidden from the garbage collector, so neither the work of a request nor a
collection grows with the number of blocks.

Invariant: on each replica a run is never newer than the runs that hold its prefix. Dropping the
oldest run, tail first, thus never leaves a hole.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import Generic, TypeVar

from msgspec import Struct

KEY = 8  # Bytes in a packed key. All positions in this module count keys, not bytes.

_RUN_BYTES = 640  # A run, its node and their entries in the maps.
_BYTES_PER_BLOCK = 64  # Memory allowed for each block of the cap; binds only if runs are tiny.

V = TypeVar("V")


def pack(keys: Sequence[int]) -> bytes:
    return array("Q", keys).tobytes()


class Run(Struct, Generic[V], gc=False, eq=False):
    """The part of a prompt on a replica that no later prompt there has used."""

    replica: str
    keys: bytes
    start: int
    tokens_per_key: float
    time: float
    value: V
    tail_tokens: float = 0  # Cache space taken beyond the last key, such as the output.
    value_bytes: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.keys) // KEY


class Node(Struct, Generic[V], gc=False, eq=False):
    """Consecutive keys, all of which each holder holds."""

    keys: bytes
    holders: dict[str, Run[V]]


Path = list[tuple[Node[V], int]]  # Each node with the depth that the prompt reaches in it.


class Shelf(Generic[V]):
    """One replica's runs, oldest first, and the cache space that they stand for."""

    def __init__(self) -> None:
        self.runs: OrderedDict[Run[V], None] = OrderedDict()
        self.tokens = 0.0


class PrefixTree(Generic[V]):
    def __init__(self) -> None:
        self.blocks = 0  # A block counts once for each replica that holds it.
        self.shelves: dict[str, Shelf[V]] = {}
        self._nodes: dict[bytes, Node[V]] = {}
        self._runs: OrderedDict[Run[V], None] = OrderedDict()
        self._bytes = 0

    def walk(self, keys: bytes) -> Path[V]:
        path: Path[V] = []
        at = 0
        while (node := self._nodes.get(keys[at : at + KEY])) is not None:
            whole = keys.startswith(node.keys, at)
            at += len(node.keys) if whole else _common_bytes(node.keys, keys, at)
            path.append((node, at // KEY))
        return path

    def add(self, run: Run[V], path: Path[V] | None = None) -> None:
        """Makes `run`, which starts at the root, the newest holder of all its keys.

        `path` is their `walk`, if the tree has not changed since.
        """
        keys, depth = run.keys, 0
        above: Node[V] | None = None
        for node, end in self.walk(keys) if path is None else path:
            self._split(node, end - depth)
            if (older := node.holders.get(run.replica)) is not None:
                self._take_front(older, end - depth)
            node.holders[run.replica] = run
            above, depth = self._join(above, node), end
        if rest := keys[depth * KEY :]:
            node = self._nodes[rest[:KEY]] = Node(rest, {run.replica: run})
            self._join(above, node)
        self._runs[run] = self.shelves[run.replica].runs[run] = None
        self._bytes += _RUN_BYTES + run.value_bytes
        self.shelves[run.replica].tokens += run.tail_tokens
        self._count(run, len(keys) // KEY)

    def weigh(self, run: Run[V], tokens_per_key: float, tail_tokens: float, nbytes: int) -> None:
        """Corrects what was guessed of a run when it was added."""
        if run.keys:
            change = (tokens_per_key - run.tokens_per_key) * (len(run.keys) // KEY)
            self.shelves[run.replica].tokens += change + tail_tokens - run.tail_tokens
            self._bytes += nbytes - run.value_bytes
            run.tokens_per_key, run.tail_tokens = tokens_per_key, tail_tokens
            run.value_bytes = nbytes

    def cut(self, run: Run[V], depth: int) -> None:
        """Forgets the run beyond `depth`. No older run on its replica may continue that part."""
        keep = max(0, depth - run.start) * KEY
        if keep >= len(run.keys):
            return
        at = 0
        while at < len(run.keys):
            first = run.keys[at : at + KEY]
            node = self._nodes[first]
            if at < keep:
                self._split(node, (keep - at) // KEY)
            else:
                del node.holders[run.replica]
                if not node.holders:
                    del self._nodes[first]
            at += len(node.keys)
        self._shrink(run, run.keys[:keep])

    def shorten(self, run: Run[V], tokens: float) -> None:
        """Takes some of `tokens` off the end of a replica's oldest run."""
        if run.tail_tokens:
            self.weigh(run, run.tokens_per_key, 0, run.value_bytes)
        else:
            self.cut(run, run.end - 1 - int(tokens / run.tokens_per_key))

    def fit(self, blocks: int) -> None:
        while self.blocks > blocks:
            run = next(iter(self._runs))
            self.cut(run, run.end - (self.blocks - blocks))
        while self._bytes > max(blocks * _BYTES_PER_BLOCK, 1 << 20):
            self.cut(next(iter(self._runs)), 0)

    def forget(self, replica: str, until: float) -> None:
        """Drops the replica's runs that were last used at or before `until`."""
        runs = self.shelves[replica].runs
        while runs and (run := next(iter(runs))).time <= until:
            self.cut(run, 0)

    def _split(self, node: Node[V], length: int) -> None:
        if rest := node.keys[length * KEY :]:
            self._nodes[rest[:KEY]] = Node(rest, node.holders.copy())
            node.keys = node.keys[: length * KEY]

    def _join(self, above: Node[V] | None, node: Node[V]) -> Node[V]:
        """Keeps a conversation in one node however many turns it has."""
        if above is None or above.holders != node.holders:
            return node
        del self._nodes[node.keys[:KEY]]
        above.keys += node.keys
        return above

    def _take_front(self, run: Run[V], length: int) -> None:
        run.start += length
        self._shrink(run, run.keys[length * KEY :])

    def _shrink(self, run: Run[V], keys: bytes) -> None:
        self._count(run, (len(keys) - len(run.keys)) // KEY)
        run.keys = keys
        if not keys:
            shelf = self.shelves[run.replica]
            del self._runs[run], shelf.runs[run]
            shelf.tokens -= run.tail_tokens
            self._bytes -= _RUN_BYTES + run.value_bytes

    def _count(self, run: Run[V], blocks: int) -> None:
        self.blocks += blocks
        self.shelves[run.replica].tokens += blocks * run.tokens_per_key


def held(path: Path[V], replica: str) -> tuple[Run[V] | None, int]:
    """The replica's deepest run on the path, and the depth to which it matches."""
    for node, depth in reversed(path):
        if (run := node.holders.get(replica)) is not None:
            return run, depth
    return None, 0


def _common_bytes(node: bytes, keys: bytes, offset: int) -> int:
    """Equal keys mean equal prefixes, so the first difference can be found by bisection."""
    low, high = 1, min(len(node), len(keys) - offset) // KEY
    while low < high:
        middle = (low + high + 1) // 2
        at = (middle - 1) * KEY
        if keys.startswith(node[at : at + KEY], offset + at):
            low = middle
        else:
            high = middle - 1
    return low * KEY
