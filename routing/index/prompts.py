"""The prompts that were sent to each engine, and the hot prefixes that many of them share."""

from collections import OrderedDict
from math import inf

from msgspec import Struct

from prefixgate.routing import tuning
from prefixgate.routing.index.extents import Extent
from prefixgate.routing.index.tree import KEY, Path
from prefixgate.routing.messages import Outcome
from prefixgate.routing.prompt.hashing import Prefix, Unit

_REMEMBERED = 4096


class CachedPrompt(Struct, gc=False, eq=False):
    """One prompt that was sent to one engine. Snapshots store its fields in this order."""

    engine: str
    depth: int  # It has this many keys.
    size: int  # This is its length in the prefix's unit, which is tokens or bytes.
    width: int  # One key covers this many of that unit.
    rest: int  # This is the hash of the text after its last key.
    tokens: int  # It is an estimate until the reply gives the count.
    output: int = 0
    ended_at: float = inf
    prefilled: bool = False
    # The next three fields say where events have put its blocks.
    extent: Extent | None = None
    blocks: int = 0  # They reach this far on the way to `extent`.
    first: int = -1  # This is the first block that was stored for it, or -1 if none was.
    cached: int = 1 << 40  # Its reply found this many tokens cached.

    @property
    def weights(self) -> tuple[float, float]:
        """The tokens that one key stands for, and the tokens after the last key."""
        per_key = self.width * (self.tokens or 1) / (self.size or 1)
        return per_key, max(0, self.tokens - per_key * self.depth)

    def unseen(self, block: int) -> int:
        """Estimate the blocks before the root of an extent that is not anchored.

        The reply's hit and the prompt's length each give an upper bound.
        """
        computed = (self.tokens + max(0, self.output - 1)) // block
        return max(0, min(self.cached // block - self.first, computed - self.blocks))


class Sizes:
    """Estimates the tokens in a prompt, from what replies have reported."""

    def __init__(self) -> None:
        self._bytes, self._tokens = 400.0, 100.0  # Only the ratio of these decaying sums matters.
        self.output_reuse = 0.0  # The next turn finds this share of a reply in the cache.

    def per_unit(self, prefix: Prefix) -> float:
        return 1 if prefix.unit is Unit.TOKENS else self._tokens / self._bytes

    def prompt_tokens(self, prefix: Prefix, path: Path[CachedPrompt]) -> int:
        """Count ids exactly. Estimate a text from the nearest earlier prompt and a ratio."""
        if prefix.unit is Unit.TOKENS:
            return prefix.size
        ratio = self._tokens / self._bytes
        if not path:
            return int(prefix.size * ratio) + 1
        node, depth = path[-1]
        prompt = next(reversed(node.holders.values())).value
        if depth == prompt.depth and prefix.size == prompt.size:
            # One token too many would promise a block that the engine computes again.
            return prompt.tokens
        shared = min(prefix.size, prompt.size if depth == prompt.depth else depth * prompt.width)
        return int(prompt.tokens * shared / prompt.size + (prefix.size - shared) * ratio) + 1

    def learn(self, prefix: Prefix, prompt: CachedPrompt, outcome: Outcome) -> None:
        prompt.output = outcome.output_tokens or 0
        if outcome.cached_tokens is not None:
            prompt.cached = outcome.cached_tokens
        if outcome.prompt_tokens and prefix.unit is Unit.BYTES and prefix.keys:
            prompt.tokens = outcome.prompt_tokens
            self._bytes = self._bytes * tuning.RATIO_DECAY + prefix.size
            self._tokens = self._tokens * tuning.RATIO_DECAY + outcome.prompt_tokens

    def learn_reuse(self, earlier: CachedPrompt, cached: int, block: int) -> None:
        """Learn from the hit of a prompt that continued `earlier` whether replies are reused."""
        if earlier.output >= block and cached > earlier.tokens - 2 * max(block, earlier.width):
            reused = cached - earlier.tokens > (earlier.output - block) / 2
            self.output_reuse += tuning.REUSE_RATE * (reused - self.output_reuse)


def shared_tokens(prefix: Prefix, prompt: CachedPrompt, depth: int) -> tuple[int, bool]:
    """Return the tokens that two prompts share, and whether `prefix` continues the other.

    They have `depth` keys in common.
    """
    longer = depth == prompt.depth and prefix.size > prompt.size
    if prefix.unit is Unit.TOKENS:
        return depth * prompt.width, longer
    if depth == prompt.depth and prefix.size == prompt.size and prefix.rest == prompt.rest:
        return prompt.tokens, False
    if longer and len(prefix.keys) > depth * KEY:
        return prompt.tokens, True
    # They part somewhere in the next chunk, unless the shorter of the two ends first.
    whole = depth * prompt.width
    if whole >= prompt.size:
        return prompt.tokens, False
    rest = (prefix.size if prefix.size < prompt.size else prompt.size) - whole
    half = 0 if rest < 0 else (rest if rest < prompt.width else prompt.width) // 2
    return prompt.tokens * (whole + half) // prompt.size, False


def branch_point(prefix: Prefix, path: Path[CachedPrompt]) -> bytes | None:
    """Return the last shared key, if the prompt parts from earlier ones and continues none."""
    if not path:
        return None
    node, depth = path[-1]
    for run in node.holders.values():
        prompt = run.value
        if prompt.depth == depth and prompt.ended_at < inf and prompt.size <= prefix.size:
            return None
    return prefix.keys[(depth - 1) * KEY : depth * KEY]


class HotPrefixes:
    """Finds the points at which many prompts part, such as the end of a system prompt."""

    def __init__(self) -> None:
        # Each point has its count of prompts, their decayed sum, and the clock at the last one.
        self._points: OrderedDict[bytes, tuple[int, float, int]] = OrderedDict()
        self._clock = 0  # It counts new conversations.
        self._heat = 0.0

    def record(self, key: bytes | None, mostly_new: bool, engines: int) -> None:
        """Count a prompt that parted from the others after `key`, or that matched nothing."""
        decay = _decay(engines)
        count, heat, when = (0, 0.0, 0) if key is None else self._points.pop(key, (0, 0.0, 0))
        # A lone branch late in a prompt is only a conversation whose last turn was rewritten.
        if count or mostly_new:
            self._clock += 1
            self._heat = self._heat * decay + 1
        if key is not None:
            self._points[key] = count + 1, heat * decay ** (self._clock - when) + 1, self._clock
            if len(self._points) > _REMEMBERED:
                self._points.popitem(last=False)

    def wants_copy(self, key: bytes, tokens: int, mostly_new: bool, copies: int, of: int) -> bool:
        """Say whether the prefix has fewer copies than its share of new conversations needs."""
        if mostly_new and tokens <= tuning.TRIVIAL_TOKENS:
            return True
        count, heat, when = self._points.get(key, (0, 0.0, 0))
        if count <= tokens // tuning.TOKENS_PER_PROOF:
            return False
        share = heat * _decay(of) ** (self._clock - when) / (self._heat + 1)
        return copies < share * of


def _decay(engines: int) -> float:
    return 1 - 1 / (tuning.HOT_WINDOW * engines)
