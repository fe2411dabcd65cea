"""Where texts part inside a chunk. Keys cannot show that, but the engines' hit counts do."""

from collections import deque

_REMEMBERED = 4096
_OPENINGS = 4  # An opening is believed once this many unrelated prompts in a row have hit it.
# Tokens are not spread evenly over a text: nearly so as a rule, but not if scripts are mixed.
_UNEVEN, _MIXED = 1.1, 4


class Partings:
    def __init__(self) -> None:
        self._shared: dict[int, int] = {}  # Tokens, by the last key that the prompts share.
        self._openings: deque[tuple[int, int]] = deque(maxlen=_OPENINGS)  # Seed, and tokens.
        self._doubted: dict[int, int] = {}
        self.shared_after = self._shared.get

    def note(self, key: int, cached: int, whole: int, chunk: int) -> None:
        """`whole` tokens were estimated up to `key`, and a chunk has about `chunk`.

        A count far from that may be an eviction, so it is believed only if it comes twice.
        """
        if whole - chunk < cached <= whole * _UNEVEN + chunk or self._doubted.get(key) == cached:
            _remember(self._shared, key, cached)
        elif whole / _MIXED < cached < (whole + chunk) * _MIXED:
            _remember(self._doubted, key, cached)

    def note_unmatched(self, seed: int, cached: int, most: int) -> None:
        self._openings.append((seed, cached if cached <= most else 0))

    def opening(self, seed: int) -> int:
        """The tokens that even unrelated prompts share, such as a template's own preamble."""
        openings = self._openings
        if len(openings) < _OPENINGS or not openings[0][1]:
            return 0
        return min([tokens if seen == seed else 0 for seen, tokens in openings])


def _remember(counts: dict[int, int], key: int, tokens: int) -> None:
    counts.pop(key, None)
    counts[key] = tokens
    if len(counts) > _REMEMBERED:
        del counts[next(iter(counts))]
