"""Decides for each job whether a prefill engine should compute its prompt.

A job that is split has two legs. The first computes the prompt on a prefill engine. In the second,
the decoder pulls the prompt's blocks from there and writes the reply.
"""

from collections import deque
from statistics import median

from msgspec.structs import replace

from prefixgate.routing import tuning
from prefixgate.routing.messages import Job
from prefixgate.routing.picker import Pick, Picker
from prefixgate.routing.speed import prefill_work

# The median of this many transfers ignores a first handshake or a decoder's bad moment.
_PULLS = 15


def first_leg(job: Job, prefillers: frozenset[str]) -> Job:
    """Return the job that computes this job's prompt on one of `prefillers`."""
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
    """Compares the delay of a split with that of a prefill on the decoder."""

    def __init__(self, prefill: Picker, *, always: bool) -> None:
        self._prefill, self.always = prefill, always
        # Each recent transfer has its time and the seconds that it took for a token.
        self._pulls: deque[tuple[float, float]] = deque(maxlen=_PULLS)

    def weigh(self, job: Job, choice: Pick, now: float) -> None:
        """Mark `choice` as split if that costs fewer seconds of delay."""
        lacking = choice.tokens - _held_by_decoder(choice)
        if lacking < tuning.SPLIT_TOKENS and not self.always:
            return
        leg = self._prefill.choose(first_leg(job, job.prefillers - job.avoid), now)
        if leg is None:
            return
        # The prefill pool's speed stands for both, as the decoders see too few prefills to tell.
        decoder, prefiller, token_s = choice.engine, leg.engine, self._prefill.fleet.costs[0]
        work = prefill_work(choice.tokens, choice.tokens - lacking)
        # The decoder's streams would stall for the prefill, as would about one that arrives
        # meanwhile.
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
        """Record a transfer, timed from the start of a second leg to its first token."""
        if tokens >= tuning.SPLIT_TOKENS:
            self._pulls.append((now, max(0, seconds - tuning.JITTER_S) / tokens))

    def _pull_s(self, token_s: float, now: float) -> float:
        """Estimate the seconds that a token's transfer takes.

        Old transfers lapse, or a link that was once slow would never be tried again.
        """
        recent = [seconds for at, seconds in self._pulls if now - at < tuning.PULLS_FRESH_S]
        return median([*recent, *[token_s * tuning.PULL_SHARE] * 2])


def _held_by_decoder(choice: Pick) -> int:
    """Return the prompt's tokens that the decoder holds already.

    A match does not count if its prompt was only just sent, and may still be with a prefill engine.
    """
    claims = choice.match.claims
    prompt = claims[0].run.value if claims else None
    awaited = prompt is not None and not prompt.prefilled and prompt.first < 0
    return 0 if awaited and choice.engine.pulling else choice.match.tokens
