"""Speculative decoding as a model: how many drafts a step verifies, and what it gains by them."""

from dataclasses import dataclass
from typing import NamedTuple, Self

# Up to about this many tokens, a data-centre GPU's step is bound by memory traffic, so verifying a
# draft costs little. Beyond it, drafts take compute from other sequences.
_FREE_TOKENS = 256
_ANY_BATCH = 65536
_BISECTIONS = 40

# Each entry has the smallest and the largest batch of a range, and the drafts for it.
Schedule = tuple[tuple[int, int, int], ...]


class Lookup(NamedTuple):
    """A rule that drafts what followed the longest earlier copy of the context's last tokens."""

    shortest: int  # A copy must have at least this many tokens,
    longest: int  # and no more than this many are compared.


SUFFIX = Lookup(1, 24)  # These are vLLM's own limits.
NGRAM = Lookup(2, 5)  # The gateway sets these. By itself vLLM wants five, which drafts too rarely.


def draft_schedule(drafts: int) -> Schedule:
    """Draft less as the batch grows, in the form of `num_speculative_tokens_per_batch_size`."""
    ranges, smallest = [], 1
    for count in dict.fromkeys([drafts, drafts // 2, drafts // 4, 1]):
        if count and (largest := _FREE_TOKENS // (count + 1)) >= smallest:
            ranges.append((smallest, largest, count))
            smallest = largest + 1
    return (*ranges, (smallest, _ANY_BATCH, 0))


@dataclass(frozen=True, slots=True)
class Drafting:
    """An engine's drafts. Each is accepted with the same chance, if the one before it was."""

    schedule: Schedule = ()
    acceptance: float = 0.0

    @classmethod
    def giving(cls, tokens_per_step: float, drafts: int) -> Self:
        """Return that which gives this many tokens a step with this many drafts."""
        if not drafts:
            return cls()
        low, high = 0.0, 1.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            too_few = _tokens_per_step(middle, drafts) < tokens_per_step
            low, high = (middle, high) if too_few else (low, middle)
        return cls(draft_schedule(drafts), high)

    def at(self, sequences: int) -> tuple[int, float]:
        """Return the drafts of each sequence in such a batch, and the tokens that it gains."""
        for _, largest, drafts in self.schedule:
            if sequences <= largest:
                return drafts, _tokens_per_step(self.acceptance, drafts)
        return 0, 1.0


def _tokens_per_step(acceptance: float, drafts: int) -> float:
    return sum(acceptance**position for position in range(drafts + 1))
