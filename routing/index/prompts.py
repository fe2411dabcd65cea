"""The prompts that were sent to each replica, and the hot prefixes that many of them share."""

from collections import OrderedDict
from math import inf

from msgspec import Struct

from prefixgate.routing import tuning
from prefixgate.routing.index.extents import Extent
from prefixgate.routing.index.tree import KEY, Path
from prefixgate.routing.messages import Outcome
from prefixgate.routing.prompt.hashing import Prefix, Unit

_REMEMBERED = 4096


# A prompt's stay on a replica, and what a later prompt shares with it.


class CachedPrompt(Struct, gc=False, eq=False):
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

    def prompt_tokens(self, prefix: Prefix, path: Path[CachedPrompt]) -> int:
        """Exact for ids. Text is counted from the nearest earlier prompt, and a learned ratio."""
        if prefix.unit is Unit.TOKENS:
            return prefix.size
        ratio = self._tokens / self._bytes
        if not path:
            return int(prefix.size * ratio) + 1
        node, depth = path[-1]
        cached_prompt = next(reversed(node.holders.values())).value
        if depth == cached_prompt.depth and prefix.size == cached_prompt.size:
            # One token too many would promise a block that the engine computes again.
            return cached_prompt.tokens
        size = min(
            prefix.size,
            cached_prompt.size if depth == cached_prompt.depth else depth * cached_prompt.width,
        )
        return (
            int(cached_prompt.tokens * size / cached_prompt.size + (prefix.size - size) * ratio) + 1
        )

    def learn(self, prefix: Prefix, cached_prompt: CachedPrompt, outcome: Outcome) -> None:
        cached_prompt.output = outcome.output_tokens or 0
        if outcome.cached_tokens is not None:
            cached_prompt.cached = outcome.cached_tokens
        if outcome.prompt_tokens and prefix.unit is Unit.BYTES and prefix.keys:
            cached_prompt.tokens = outcome.prompt_tokens
            self._bytes = self._bytes * tuning.RATIO_DECAY + prefix.size
            self._tokens = self._tokens * tuning.RATIO_DECAY + outcome.prompt_tokens

    def learn_reuse(self, earlier: CachedPrompt, cached: int, block: int) -> None:
        """From the hit of a prompt that went on from `earlier`."""
        if earlier.output >= block and cached > earlier.tokens - 2 * max(block, earlier.width):
            reused = cached - earlier.tokens > (earlier.output - block) / 2
            self.output_reuse += tuning.REUSE_RATE * (reused - self.output_reuse)


def shared_tokens(prefix: Prefix, cached_prompt: CachedPrompt, depth: int) -> tuple[int, bool]:
    """What two prompts with `depth` keys in common share, and whether one goes on from
    `cached_prompt`."""
    longer = depth == cached_prompt.depth and prefix.size > cached_prompt.size
    if prefix.unit is Unit.TOKENS:
        return depth * cached_prompt.width, longer
    if (
        depth == cached_prompt.depth
        and prefix.size == cached_prompt.size
        and prefix.rest == cached_prompt.rest
    ):
        return cached_prompt.tokens, False
    if longer and len(prefix.keys) > depth * KEY:
        return cached_prompt.tokens, True
    whole = min(cached_prompt.size, depth * cached_prompt.width)
    # They part somewhere in the next chunk.
    half = max(0, min(cached_prompt.width, prefix.size - whole, cached_prompt.size - whole)) // 2
    return cached_prompt.tokens * (whole + half) // cached_prompt.size, False


def fork_of(prefix: Prefix, path: Path[CachedPrompt]) -> bytes | None:
    """The last shared key, if the prompt parts from earlier ones rather than continuing one."""
    if not path:
        return None
    node, depth = path[-1]
    for run in node.holders.values():
        cached_prompt = run.value
        if (
            cached_prompt.depth == depth
            and cached_prompt.ended_at < inf
            and cached_prompt.size <= prefix.size
        ):
            return None
    return prefix.keys[(depth - 1) * KEY : depth * KEY]


class HotPrefixes:
    """Hot prefixes: the points at which many prompts part, such as the end of a system prompt."""

    def __init__(self) -> None:
        self._points: OrderedDict[bytes, tuple[int, float, int]] = (
            OrderedDict()
        )  # Count, heat, when
        self._clock = 0  # Counts new conversations.
        self._heat = 0.0

    def record(self, key: bytes | None, mostly_new: bool, replicas: int) -> None:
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
