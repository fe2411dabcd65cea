"""Where texts part inside a chunk. Keys cannot show that, but the engines' hit counts do."""

from collections import deque

_REMEMBERED = 4096
_OPENINGS = 4  # An opening is believed once this many unrelated prompts in a row have hit it.
_UNEVEN = 1.1  # Tokens are not spread evenly over a text.


class Partings:
    def __init__(self) -> None:
        self._shared: dict[int, int] = {}  # Tokens, by the last key that the prompts share.
        self._openings: deque[tuple[int, int]] = deque(maxlen=_OPENINGS)  # Root, and tokens.
        self.shared_after = self._shared.get

    def note(self, key: int, cached: int, whole: int, chunk: int) -> None:
        """`whole` tokens were estimated up to `key`, and a chunk has about `chunk`.

        A count far from that is an eviction, or a longer match that the index did not know of.
        """
        if whole - chunk < cached <= whole * _UNEVEN + chunk:
            self._shared.pop(key, None)
            self._shared[key] = cached
            if len(self._shared) > _REMEMBERED:
                del self._shared[next(iter(self._shared))]

    def note_unmatched(self, root: int, cached: int, chunk: int) -> None:
        self._openings.append((root, cached if cached <= chunk else 0))

    def opening(self, root: int) -> int:
        """The tokens that even unrelated prompts share, such as a template's own preamble."""
        openings = self._openings
        if len(openings) < _OPENINGS or not openings[0][1]:
            return 0
        return min([tokens if seen == root else 0 for seen, tokens in openings])
