"""Hot prefixes: the points at which many prompts part, such as the end of a system prompt."""

from collections import OrderedDict

_REMEMBERED = 4096
_WINDOW = 16  # Shares are taken over about this many new conversations for each replica.
_TOKENS_PER_FORK = 8192  # A longer prefix must prove itself more often before it is copied.
_TRIFLE_TOKENS = 128  # Such as a template's default system prompt: never worth crowding for.


class Forks:
    def __init__(self) -> None:
        self._points: OrderedDict[int, tuple[int, float, int]] = OrderedDict()  # Count, heat, when.
        self._clock = 0  # Counts new conversations.
        self._heat = 0.0

    def __contains__(self, key: int) -> bool:
        return key in self._points

    def note(self, key: int | None, mostly_new: bool, replicas: int) -> None:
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

    def wants_copy(self, key: int, tokens: int, mostly_new: bool, copies: int, of: int) -> bool:
        """Whether the prefix has fewer copies than its share of new conversations calls for."""
        if mostly_new and tokens <= _TRIFLE_TOKENS:
            return True
        count, heat, when = self._points.get(key, (0, 0.0, 0))
        if count <= tokens // _TOKENS_PER_FORK:
            return False
        share = heat * _decay(of) ** (self._clock - when) / (self._heat + 1)
        return copies < share * of


def _decay(replicas: int) -> float:
    return 1 - 1 / (_WINDOW * replicas)
