"""Prefill on one replica that this gateway did not send, as its KV events and gauges show it.

An engine announces a long prompt one step's worth at a time, so a full step says that more follows.
"""

from collections.abc import Collection
from math import inf

from prefixgate.routing.messages import BlocksStored, EngineHash
from prefixgate.routing.speed import prefill_work

_PROMPT_TOKENS = 256  # Fewer in a step may be replies that grew by a block.
_HEAVY_STEP_S = 0.06  # Shorter ones are not waited for.
_FULL = 0.85  # Of the largest step, whose budget the running sequences share.
_LARGEST_STEP = 16384  # Tokens. A replay brings a whole cache at once.
_LONGEST_STREAK = 65536  # Beyond this it is waited for no more, so that nothing starves.
_LONGEST_PROMPT = 1 << 20
_FADE = 0.999
_SHARE_WEIGHT = 0.1


class OutsidePrefill:
    def __init__(self) -> None:
        self.busy_until = -inf  # Unless events say sooner that it is over.
        self.reply_began_at = -inf
        self.share = 0.0  # Of the recent full steps, what was this gateway's own.
        self.waiting = 0  # Requests behind it in the engine.
        self._step = 0.0  # Tokens in the largest step.
        self._streak = 0.0  # In the latest run of full steps.
        self._done = 0  # Of the prompt that the last step ended with,
        self._last_block: EngineHash | None = None  # up to here.
        self._ends_at = -inf

    def stepped(
        self,
        events: list[BlocksStored],
        ours: float,
        typical: Collection[float],
        token_s: float,
        now: float,
    ) -> int:
        """Returns the outside tokens in a full step. `typical` are the sizes of other prefills."""
        tokens, last = sum([len(event.token_ids) for event in events]), events[-1]
        goes_on = last.parent is not None and last.parent == self._last_block
        self._last_block = last.hashes[-1] if last.hashes else None
        self._done = len(last.token_ids) + (self._done if goes_on else 0)
        before = self._step  # A record step may only be the longest prompt yet.
        self._step = max(before * _FADE, min(tokens, _LARGEST_STEP))
        if tokens < max(_PROMPT_TOKENS, _FULL * self._step):
            if self._streak or tokens - ours > _PROMPT_TOKENS:
                self.reply_began_at = now
            self.end(now)
            return 0
        self._streak += tokens - ours
        done = min(self._done, self._streak, _LONGEST_PROMPT)
        # As much is left as of the prefills that got this far; with none to go by, as much again.
        so_far = prefill_work(int(done), 0)
        longer = [work - so_far for work in typical if work > so_far] if done else []
        left = (sum(longer) + min(so_far, _LONGEST_STREAK)) / (len(longer) + 1)
        self._ends_at = now + left * token_s
        heavy = _HEAVY_STEP_S / token_s <= tokens <= before / _FULL
        # Only one long prompt is waited for. After many short ones, ours may share the next step.
        waited_for = heavy and _FULL * tokens <= done and self._streak < done + _LONGEST_STREAK
        next_step_s = prefill_work(int(done) + tokens, int(done)) * token_s
        self.busy_until = now + 2 * next_step_s if waited_for else now
        self._ends_at = max(self._ends_at, now + next_step_s) if done else now
        self.share += _SHARE_WEIGHT * (ours / tokens - self.share)
        return int(min(tokens - ours, _LONGEST_STREAK))

    def end(self, now: float) -> None:
        self._streak, self._ends_at, self.busy_until = 0, now, now

    def expire(self, now: float) -> None:
        if now > max(self._ends_at, self.busy_until):
            self._streak = 0

    def work(self, typical: Collection[float], token_s: float, now: float) -> float:
        if now >= self._ends_at:
            return 0.0
        queued = self.waiting * sum(typical) / len(typical) if self.waiting and typical else 0
        return (self._ends_at - now) / token_s + queued
