"""The prompts that a log has shown so far, in bounded memory: the least recently used go first.

A radix tree finds what shares a prompt's start. A table of anchors finds what shares its middle.
"""

from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from prefixgate.gateway.records.record import Ids, common_length

_WINDOW = 16  # Tokens in an anchor.
_STRIDE = 32  # Tokens from one anchor to the next, so that many probes in a row meet one.
_PROBED_AT = (0.9, 0.6, 0.3, 0.1, 0.0)  # Shares of the way through a prompt's unseen part.
_MAX_HOLDERS = 128
# Python's overhead, rounded up from tracemalloc's figures.
_NODE_BYTES = 1000
_HOLDER_BYTES = 500

_MAX_GROUPS = 4096
_ERROR = 0.02  # Of a distance, at most, once there are more prompts than groups.


@dataclass(slots=True, frozen=True)
class CacheIdentity:
    """Prompts can reuse each other's work only if all of this agrees."""

    replica: str
    generation: int | None
    emptied_at: float | None
    salt: str | None
    media: tuple[str, ...]


class Sighting(NamedTuple):
    record: str  # The latest that gave a cache some ids,
    sent_at: float  # and when it was sent.
    held_since: float  # By then, that cache had computed them for the first time.


@dataclass(slots=True, eq=False)
class HistoryNode:
    """A stretch of ids, and the caches that were given it after the stretches above it."""

    serial: int
    parent: "HistoryNode | None"
    key: object  # In its parent's `children`.
    ids: Ids
    record: str  # The latest whose prompt holds it.
    holders: dict[CacheIdentity, Sighting] = field(default_factory=dict)
    children: "dict[object, HistoryNode]" = field(default_factory=dict)
    turn: int = 0  # Of that prompt, in its model's `ReuseDistances`.
    size: int = 0  # What it was last counted as, in bytes.

    def prefix(self) -> Ids:
        """The ids from a prompt's start to this node's end."""
        parts = [self.ids]
        node = self
        while node.parent:
            node = node.parent
            parts.append(node.ids)
        return array("I", b"".join(reversed(parts)))


class PromptHistory:
    def __init__(self, max_bytes: int) -> None:
        self.forgot = False
        self._room = max_bytes * 15 // 16
        self._root = HistoryNode(0, None, None, array("I"), "")
        # Oldest first. A node is always newer than those below it, so the oldest is a leaf.
        self._nodes: OrderedDict[int, HistoryNode] = OrderedDict()
        self._serials = count(1)
        # A slot has the top 24 bits of an anchor's hash, then the serial of the anchor's node.
        self._anchors = array("Q", [0]) * (max_bytes // 16 // 8)

    def path(self, model: object, ids: Ids) -> list[HistoryNode]:
        """The nodes that make up exactly the longest start of `ids` that has been seen."""
        path: list[HistoryNode] = []
        node, at = self._root, 0
        while at < len(ids) and (child := node.children.get(_key(model, ids, at))):
            shared = common_length(child.ids, ids, 0, at)
            node = child if shared == len(child.ids) else self._split(node, child, shared)
            path.append(node)
            at += shared
        return path

    def resembling(self, ids: Ids, start: int) -> list[HistoryNode]:
        """Nodes that seem to hold some of `ids` beyond `start`, wherever in their own prompt."""
        span = len(ids) - start - _WINDOW - _STRIDE
        places = {start + int(max(span, 0) * share) // _STRIDE * _STRIDE for share in _PROBED_AT}
        found: dict[int, HistoryNode] = {}
        for place in sorted(places, reverse=True):
            for digest in _digests(ids, place, place + _STRIDE, 1):
                slot = self._anchors[digest % len(self._anchors)]
                if slot >> 40 == digest >> 40 and (node := self._nodes.get(slot % 2**40)):
                    found[node.serial] = node
                    break
        return list(found.values())

    def add(
        self,
        model: object,
        ids: Ids,
        path: list[HistoryNode],
        cache: CacheIdentity,
        seen: Sighting,
        turn: int,
    ) -> int:
        """Return a number by which `find` gives the end of these ids. `path` must be theirs."""
        at = sum(len(node.ids) for node in path)
        if at < len(ids):
            parent = path[-1] if path else self._root
            leaf = self._attach(parent, _key(model, ids, at), ids[at:], seen.record)
            path = [*path, leaf]
            for digest in _digests(ids, at, len(ids), _STRIDE):
                self._anchors[digest % len(self._anchors)] = digest >> 40 << 40 | leaf.serial
        holder_bytes = _HOLDER_BYTES + len(seen.record) + 100 * len(cache.media)
        for node in reversed(path):
            node.record, node.turn = seen.record, turn
            if (older := node.holders.pop(cache, None)) is None:
                if len(node.holders) == _MAX_HOLDERS:
                    del node.holders[next(iter(node.holders))]
                else:
                    self._charge(node, holder_bytes)
            held_since = min(seen.held_since, (older or seen).held_since)
            node.holders[cache] = Sighting(seen.record, seen.sent_at, held_since)
            self._nodes.move_to_end(node.serial)
        while self._room < 0 and self._nodes:
            self._forget_oldest()
        return path[-1].serial

    def find(self, serial: int) -> HistoryNode | None:
        return self._nodes.get(serial)

    def clear(self) -> None:
        while self._nodes:
            self._forget_oldest()

    def _attach(self, parent: HistoryNode, key: object, ids: Ids, record: str) -> HistoryNode:
        node = HistoryNode(next(self._serials), parent, key, ids, record)
        parent.children[key] = self._nodes[node.serial] = node
        self._charge(node, _NODE_BYTES + ids.itemsize * len(ids))
        return node

    def _split(self, parent: HistoryNode, tail: HistoryNode, at: int) -> HistoryNode:
        """The tail keeps its serial, so its anchors still lead to a prefix that holds them."""
        head = self._attach(parent, tail.key, tail.ids[:at], tail.record)
        head.holders, head.turn = dict(tail.holders), tail.turn
        self._charge(head, _HOLDER_BYTES * len(head.holders))
        self._charge(tail, -at * tail.ids.itemsize)
        tail.ids, tail.parent = tail.ids[at:], head
        tail.key = tail.ids[0]
        head.children[tail.key] = tail
        return head

    def _charge(self, node: HistoryNode, size: int) -> None:
        node.size += size
        self._room -= size

    def _forget_oldest(self) -> None:
        _, node = self._nodes.popitem(last=False)
        self._room += node.size
        if node.parent:
            del node.parent.children[node.key]
        self.forgot = True


def _key(model: object, ids: Ids, at: int) -> object:
    return ids[at] if at else (model, ids[0])


def _digests(ids: Ids, start: int, stop: int, step: int) -> Iterator[int]:
    places = range(start, min(stop, len(ids) - _WINDOW + 1), step)
    return (xxh3_64_intdigest(ids[at : at + _WINDOW]) for at in places)


# To still hold a prompt, a cache must have room for the distinct tokens used since that prompt was.


class ReuseDistances:
    """Counts each token under the last prompt that used it. Old prompts are counted in groups."""

    def __init__(self) -> None:
        self._firsts: list[int] = []  # The turn of each group's first prompt.
        self._tokens: list[int] = []
        self._turn = 0

    def since(self, turn: int) -> int:
        return sum(self._tokens[bisect_right(self._firsts, turn) :])

    def use_again(self, turn: int, tokens: int) -> None:
        """These tokens, last used in that turn, are part of the next prompt."""
        self._tokens[bisect_right(self._firsts, turn) - 1] -= tokens

    def add(self, tokens: int) -> int:
        """Returns this prompt's turn."""
        if len(self._tokens) >= _MAX_GROUPS:
            self._merge()
        self._turn += 1
        self._firsts.append(self._turn)
        self._tokens.append(tokens)
        return self._turn

    def _merge(self) -> None:
        firsts: list[int] = []
        groups: list[int] = []
        newer = 0  # Tokens in the groups before the one that is growing.
        for first, tokens in zip(reversed(self._firsts), reversed(self._tokens), strict=True):
            if groups and (not tokens or groups[-1] + tokens <= newer * _ERROR):
                firsts[-1], groups[-1] = first, groups[-1] + tokens
            else:
                newer += groups[-1] if groups else 0
                firsts.append(first)
                groups.append(tokens)
        self._firsts, self._tokens = firsts[::-1], groups[::-1]
