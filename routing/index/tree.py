"""Which cache was sent which prefixes: a radix tree over runs of keys, least recently used out.

Keys are chained, so one key names a whole prefix. Nodes therefore need no pointers: each is filed
under its first key, and a walk looks up the prompt's next key. Keys stay packed in `bytes`, and
nodes and runs are hidden from the garbage collector, so neither the work of a request nor a
collection grows with the number of blocks.

Invariant: in each tier a run is never newer than the runs that hold its prefix. Dropping the
oldest run, tail first, thus never leaves a hole.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Generic, TypeVar

from msgspec import Struct

KEY = 8  # A packed key has this many bytes. All positions in this module count keys.

# A run takes as much memory as this many blocks, so the cap on blocks also bounds tiny runs.
_BLOCKS_PER_RUN, _FEWEST_RUNS = 80, 4096

V = TypeVar("V")


class KeyRun(Struct, Generic[V], gc=False, eq=False):
    """The part of a prompt in one tier that no later prompt there has used."""

    tier: str
    keys: bytes
    start: int
    tokens_per_key: float
    time: float
    value: V
    tail_tokens: float = 0  # It takes this much cache beyond the last key, as for the output.

    @property
    def end(self) -> int:
        return self.start + len(self.keys) // KEY


class Node(Struct, Generic[V], gc=False, eq=False):
    """Consecutive keys. Each tier in `holders` holds all of them."""

    keys: bytes
    holders: dict[str, KeyRun[V]]


# A path pairs each node with the depth that the prompt reaches in it.
Path = list[tuple[Node[V], int]]


class LruRuns(Generic[V]):
    """One tier's runs, oldest first, and the cache space that they stand for."""

    def __init__(self) -> None:
        self.runs: OrderedDict[KeyRun[V], None] = OrderedDict()
        self.tokens = 0.0


class PrefixTree(Generic[V]):
    def __init__(self) -> None:
        self.blocks = 0  # A block counts once for each tier that holds it.
        self.lrus: dict[str, LruRuns[V]] = {}
        self.nodes: dict[bytes, Node[V]] = {}
        self.runs: OrderedDict[KeyRun[V], None] = OrderedDict()

    def walk(self, keys: bytes) -> Path[V]:
        """Return the nodes that hold the leading keys of a prompt."""
        path: Path[V] = []
        at = 0
        while (node := self.nodes.get(keys[at : at + KEY])) is not None:
            at += common_keys(node.keys, 0, keys, at // KEY) * KEY
            path.append((node, at // KEY))
        return path

    def add(self, run: KeyRun[V], path: Path[V] | None = None) -> None:
        """Make `run`, which starts at the root, the newest holder of all its keys.

        `path` may give the `walk` of those keys, if the tree has not changed since.
        """
        keys, depth = run.keys, 0
        above: Node[V] | None = None
        for node, end in self.walk(keys) if path is None else path:
            self._split(node, end - depth)
            if (older := node.holders.get(run.tier)) is not None:
                self._take_front(older, end - depth)
            node.holders[run.tier] = run
            above, depth = self._join(above, node), end
        if rest := keys[depth * KEY :]:
            node = self.nodes[rest[:KEY]] = Node(rest, {run.tier: run})
            self._join(above, node)
        self._file(run)

    def load(
        self, runs: Iterable[KeyRun[V]], nodes: Iterable[tuple[bytes, Iterable[KeyRun[V]]]]
    ) -> None:
        """Fill an empty tree with a snapshot's runs, oldest first, and with its nodes."""
        for run in runs:
            self._file(run)
        for keys, holders in nodes:
            if by_name := {run.tier: run for run in holders}:
                self.nodes[keys[:KEY]] = Node(keys, by_name)

    def weigh(self, run: KeyRun[V], tokens_per_key: float, tail_tokens: float) -> None:
        """Correct the size in tokens that was estimated for a run when it was added."""
        if run.keys:
            change = (tokens_per_key - run.tokens_per_key) * (len(run.keys) // KEY)
            self.lrus[run.tier].tokens += change + tail_tokens - run.tail_tokens
            run.tokens_per_key, run.tail_tokens = tokens_per_key, tail_tokens

    def cut(self, run: KeyRun[V], depth: int) -> None:
        """Forget the run beyond `depth`. No older run in its tier may continue that part."""
        keep = max(0, depth - run.start) * KEY
        if keep >= len(run.keys):
            return
        at = 0
        while at < len(run.keys):
            first = run.keys[at : at + KEY]
            node = self.nodes[first]
            if at < keep:
                self._split(node, (keep - at) // KEY)
            else:
                del node.holders[run.tier]
                if not node.holders:
                    del self.nodes[first]
            at += len(node.keys)
        self._shrink(run, run.keys[:keep])

    def shorten(self, run: KeyRun[V], tokens: float) -> None:
        """Take some of `tokens` off the end of a tier's oldest run."""
        if run.tail_tokens:
            self.weigh(run, run.tokens_per_key, 0)
        else:
            self.cut(run, run.end - 1 - int(tokens / run.tokens_per_key))

    def fit(self, blocks: int) -> None:
        """Drop the oldest runs until the tree has at most `blocks`."""
        while self.blocks > blocks:
            run = next(iter(self.runs))
            self.cut(run, run.end - (self.blocks - blocks))
        while len(self.runs) > _FEWEST_RUNS and len(self.runs) > blocks // _BLOCKS_PER_RUN:
            self.cut(next(iter(self.runs)), 0)

    def forget(self, tier: str, until: float) -> None:
        """Drop the tier's runs that were last used at or before `until`."""
        runs = self.lrus[tier].runs
        while runs and (run := next(iter(runs))).time <= until:
            self.cut(run, 0)

    def _file(self, run: KeyRun[V]) -> None:
        lru, blocks = self.lrus[run.tier], len(run.keys) // KEY
        self.runs[run] = lru.runs[run] = None
        self.blocks += blocks
        lru.tokens += run.tail_tokens + blocks * run.tokens_per_key

    def _split(self, node: Node[V], length: int) -> None:
        if rest := node.keys[length * KEY :]:
            self.nodes[rest[:KEY]] = Node(rest, node.holders.copy())
            node.keys = node.keys[: length * KEY]

    def _join(self, above: Node[V] | None, node: Node[V]) -> Node[V]:
        """Merge nodes with the same holders, so that a long conversation stays one node."""
        if above is None or above.holders != node.holders:
            return node
        del self.nodes[node.keys[:KEY]]
        above.keys += node.keys
        return above

    def _take_front(self, run: KeyRun[V], length: int) -> None:
        run.start += length
        self._shrink(run, run.keys[length * KEY :])

    def _shrink(self, run: KeyRun[V], keys: bytes) -> None:
        lru, change = self.lrus[run.tier], (len(keys) - len(run.keys)) // KEY
        self.blocks += change
        lru.tokens += change * run.tokens_per_key
        run.keys = keys
        if not keys:
            del self.runs[run], lru.runs[run]
            lru.tokens -= run.tail_tokens


def held(path: Path[V], tier: str) -> tuple[KeyRun[V] | None, int]:
    """Return the tier's deepest run on the path, and the depth to which it matches."""
    for node, depth in reversed(path):
        if (run := node.holders.get(tier)) is not None:
            return run, depth
    return None, 0


def common_keys(one: bytes, start: int, other: bytes, other_start: int) -> int:
    """Count the keys that agree from those places on.

    Equal keys mean equal prefixes, so a bisection finds the first that differs.
    """
    start, other_start = start * KEY, other_start * KEY
    low, high = 0, min(len(one) - start, len(other) - other_start) // KEY
    middle = high - 1  # Most often all of them agree.
    while low < high:
        at = middle * KEY
        if other.startswith(one[start + at : start + at + KEY], other_start + at):
            low = middle + 1
        else:
            high = middle
        middle = (low + high) // 2
    return low
