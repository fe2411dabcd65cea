"""Decides for each job whether a prefill replica should compute its prompt. No I/O and no clock."""

from collections import deque
from statistics import median

from msgspec.structs import replace

from prefixgate.routing import tuning
from prefixgate.routing.messages import Job
from prefixgate.routing.picker import Pick, Picker
from prefixgate.routing.speed import prefill_work

_PULLS = 15  # The median of so many passes over a first handshake, or a decoder's bad moment.


def first_leg(job: Job, prefillers: frozenset[str]) -> Job:
    """The job of computing its prompt on one of these."""
    return replace(
        job,
        streamed=False,
        max_output=1,
        only=prefillers,
        rank=None,
        prefillers=frozenset(),
        first_leg=True,
    )


class Disaggregator:
    def __init__(self, prefill: Picker, *, always: bool) -> None:
        self._prefill, self.always = prefill, always
        self._pulls: deque[tuple[float, float]] = deque(maxlen=_PULLS)  # When, and seconds a token.

    def weigh(self, job: Job, choice: Pick, now: float) -> None:
        """Relieves the chosen decoder of the prefill, if that costs fewer seconds of delay."""
        lacking = choice.tokens - _at_hand(choice)
        if lacking < tuning.SPLIT_TOKENS and not self.always:
            return
        leg = self._prefill.choose(first_leg(job, job.prefillers - job.avoid), now)
        if leg is None:
            return
        # The prefill pool's speed stands for both, as the decoders see too few prefills to tell.
        decoder, prefiller, token_s = choice.replica, leg.replica, self._prefill.fleet.costs[0]
        work = prefill_work(choice.tokens, choice.tokens - lacking)
        # Its streams would sit out the prefill, and so would about one that comes meanwhile.
        stalled = tuning.SPLIT_STALL * (decoder.running - decoder.pulling + 1)
        plain = (decoder.pending_work(now) + decoder.queued_work + work * (1 + stalled)) * token_s
        ahead = prefiller.pending_work(now) + prefiller.queued_work
        split = (ahead + leg.work) * token_s * prefiller.speed.slowness
        split += prefiller.speed.load_s(leg.match.host, leg.match.disk)
        split += lacking * self._pull_s(token_s, now)
        choice.weighed = {"plain": round(plain, 6), "split": round(split, 6)}
        if self.always or split < plain:
            choice.pulled, choice.work = max(1, lacking), 0

    def learn(self, tokens: int, seconds: float, now: float) -> None:
        """From the time between a second leg's start and its first token."""
        if tokens >= tuning.SPLIT_TOKENS:
            self._pulls.append((now, max(0, seconds - tuning.JITTER_S) / tokens))

    def _pull_s(self, token_s: float, now: float) -> float:
        """Old figures lapse, or a link that was once slow would never be tried again."""
        recent = [seconds for at, seconds in self._pulls if now - at < tuning.PULLS_FRESH_S]
        return median([*recent, *[token_s * tuning.PULL_SHARE] * 2])


def _at_hand(choice: Pick) -> int:
    """A prompt that was only just sent to the decoder may still be with a prefill replica."""
    claims = choice.match.claims
    cached_prompt = claims[0].run.value if claims else None
    awaited = cached_prompt is not None and not cached_prompt.prefilled and cached_prompt.first < 0
    return 0 if awaited and choice.replica.pulling else choice.match.tokens
