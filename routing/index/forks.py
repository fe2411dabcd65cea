"""Hot prefixes: the points at which many prompts part, such as the end of a system prompt."""

from collections import OrderedDict
from math import inf

from prefixgate.routing import tuning
from prefixgate.routing.hashing import Prefix
from prefixgate.routing.index.tree import KEY, Path
from prefixgate.routing.index.visits import Visit

_REMEMBERED = 4096


def fork_of(prefix: Prefix, path: Path[Visit]) -> bytes | None:
    """The last shared key, if the prompt parts from earlier ones rather than continuing one."""
    if not path:
        return None
    node, depth = path[-1]
    for run in node.holders.values():
        visit = run.value
        if visit.depth == depth and visit.ended_at < inf and visit.size <= prefix.size:
            return None
    return prefix.keys[(depth - 1) * KEY : depth * KEY]


class Forks:
    def __init__(self) -> None:
        self._points: OrderedDict[bytes, tuple[int, float, int]] = (
            OrderedDict()
        )  # Count, heat, when
        self._clock = 0  # Counts new conversations.
        self._heat = 0.0

    def note(self, key: bytes | None, mostly_new: bool, replicas: int) -> None:
        """A prompt parted from the others after `key`, or matched nothing."""
        decay = _decay(replicas)
        count, heat, when = (0, 0.0, 0) if key is None else self._points.pop(key, (0, 0.0, 0))
        # A lone fork late in a prompt is a conversation whose last turn was rewritten.
        if count or mostly_new:
            self._clock += 1
            self._heat = self._heat * decay + 1
        if key is not None:
            self._points[key] = count + 1, heat * decay ** (self._clock - when) + 1, self._clock
            if len(self._points) > _REMEMBERED:
                self._points.popitem(last=False)

    def wants_copy(self, key: bytes, tokens: int, mostly_new: bool, copies: int, of: int) -> bool:
        """Whether the prefix has fewer copies than its share of new conversations calls for."""
        if mostly_new and tokens <= tuning.TRIFLE_TOKENS:
            return True
        count, heat, when = self._points.get(key, (0, 0.0, 0))
        if count <= tokens // tuning.TOKENS_PER_FORK:
            return False
        share = heat * _decay(of) ** (self._clock - when) / (self._heat + 1)
        return copies < share * of


def _decay(replicas: int) -> float:
    return 1 - 1 / (tuning.HOT_WINDOW * replicas)
