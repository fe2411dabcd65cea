"""A prompt's stay on a replica, and what a later prompt shares with it."""

from math import inf

from msgspec import Struct

from prefixgate.routing import tuning
from prefixgate.routing.hashing import Prefix, Unit
from prefixgate.routing.index.extents import Extent
from prefixgate.routing.index.tree import KEY, Path
from prefixgate.routing.messages import Outcome


class Visit(Struct, gc=False, eq=False):
    replica: str
    depth: int  # In keys.
    size: int  # In the prefix's unit.
    width: int  # Of a key, in that unit.
    rest: int  # The prefix's.
    tokens: int  # An estimate, until the reply gives the count.
    output: int = 0
    ended_at: float = inf
    prefilled: bool = False
    # Where events have put its blocks:
    extent: Extent | None = None
    blocks: int = 0  # How far they reach on the way to `extent`,
    first: int = -1  # and the first that was stored for it, if any was.
    cached: int = 1 << 40  # Tokens that its reply found.

    @property
    def weights(self) -> tuple[float, float]:
        """The tokens in a key, and those after the last."""
        per_key = self.width * (self.tokens or 1) / (self.size or 1)
        return per_key, max(0, self.tokens - per_key * self.depth)

    def unseen(self, block: int) -> int:
        """For an extent that is not anchored: the blocks before its root. Both are upper bounds."""
        computed = (self.tokens + max(0, self.output - 1)) // block
        return max(0, min(self.cached // block - self.first, computed - self.blocks))


class Sizes:
    """Turns keys and bytes into tokens."""

    def __init__(self) -> None:
        self._bytes, self._tokens = 400.0, 100.0  # Decayed sums, for their ratio.
        self.output_reuse = 0.0  # Share of a reply that the next turn finds in the cache.

    def per_unit(self, prefix: Prefix) -> float:
        return 1 if prefix.unit is Unit.TOKENS else self._tokens / self._bytes

    def prompt_tokens(self, prefix: Prefix, path: Path[Visit]) -> int:
        """Exact for ids. Text is counted from the nearest earlier prompt, and a learned ratio."""
        if prefix.unit is Unit.TOKENS:
            return prefix.size
        ratio = self._tokens / self._bytes
        if not path:
            return int(prefix.size * ratio) + 1
        node, depth = path[-1]
        visit = next(reversed(node.holders.values())).value
        size = min(prefix.size, visit.size if depth == visit.depth else depth * visit.width)
        return int(visit.tokens * size / visit.size + (prefix.size - size) * ratio) + 1

    def learn(self, prefix: Prefix, visit: Visit, outcome: Outcome) -> None:
        visit.output = outcome.output_tokens or 0
        if outcome.cached_tokens is not None:
            visit.cached = outcome.cached_tokens
        if outcome.prompt_tokens and prefix.unit is Unit.BYTES and prefix.keys:
            visit.tokens = outcome.prompt_tokens
            self._bytes = self._bytes * tuning.RATIO_DECAY + prefix.size
            self._tokens = self._tokens * tuning.RATIO_DECAY + outcome.prompt_tokens

    def learn_reuse(self, earlier: Visit, cached: int, block: int) -> None:
        """From the hit of a prompt that went on from `earlier`."""
        if earlier.output >= block and cached > earlier.tokens - 2 * max(block, earlier.width):
            reused = cached - earlier.tokens > (earlier.output - block) / 2
            self.output_reuse += tuning.REUSE_RATE * (reused - self.output_reuse)


def shared_tokens(prefix: Prefix, visit: Visit, depth: int) -> tuple[int, bool]:
    """What two prompts with `depth` keys in common share, and whether one goes on from `visit`."""
    longer = depth == visit.depth and prefix.size > visit.size
    if prefix.unit is Unit.TOKENS:
        return depth * visit.width, longer
    if depth == visit.depth and prefix.size == visit.size and prefix.rest == visit.rest:
        return visit.tokens, False
    if longer and len(prefix.keys) > depth * KEY:
        return visit.tokens, True
    whole = min(visit.size, depth * visit.width)
    # They part somewhere in the next chunk.
    half = max(0, min(visit.width, prefix.size - whole, visit.size - whole)) // 2
    return visit.tokens * (whole + half) // visit.size, False
