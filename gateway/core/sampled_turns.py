"""What was sampled in recent turns, kept so that any relay can check the turn that follows."""

from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct

from prefixgate.gateway.link.messages import SampledTurn

_MAX_BYTES = 32 << 20
_MAX_BYTES_A_HISTORY = 2 << 20  # All of a history's turns go out with one grant.
_OVERHEAD_BYTES = 600


class _Entry(Struct, gc=False):
    """Thousands are kept for minutes, so they hold nothing that the garbage collector must scan."""

    size: int = 0
    # It is None once a turn had to be left out, since its reply would then look like drift.
    turns: tuple[SampledTurn, ...] | None = ()


class SampledTurns:
    """The turns by the digest of their history. Many may have one, as the rollouts of a task do."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._entries: OrderedDict[int, _Entry] = OrderedDict()  # The first is the next to go.
        self._room = max_bytes

    def add(self, turn: SampledTurn) -> None:
        entry = self._entries.pop(turn.history, None) or _Entry()
        self._entries[turn.history] = entry
        self._room += entry.size
        if turn.replaces_shorter:
            entry.turns = tuple(old for old in entry.turns or () if _length(old) == _length(turn))
            entry.size = sum(map(_size, entry.turns))
        if entry.turns is not None:
            entry.turns += (turn,)
            entry.size += _size(turn)
            if entry.size > _MAX_BYTES_A_HISTORY:
                entry.turns, entry.size = None, _OVERHEAD_BYTES
        self._room -= entry.size
        while self._room < 0:
            self._room += self._entries.popitem(last=False)[1].size

    def before(self, history: int) -> Sequence[SampledTurn]:
        entry = self._entries.get(history)
        if entry is None or entry.turns is None:
            return ()
        if len(entry.turns) == 1:  # It has been continued now, so it is seldom needed again.
            self._entries.move_to_end(history, last=False)
        return entry.turns


def _length(turn: SampledTurn) -> int:
    return turn.head_bytes + len(turn.tail)


def _size(turn: SampledTurn) -> int:
    return (
        _OVERHEAD_BYTES + 40 * len(turn.head_digests) + len(turn.tail) + sum(map(len, turn.outputs))
    )
