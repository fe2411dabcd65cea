"""Other gateways in front of the same replicas: whether there are any, and how to agree with them.

Gateways never talk. Each infers the others from the engines, and prefers the replica that a
rendezvous hash gives for the part of a prompt that it has not seen.
"""

from math import inf

from xxhash import xxh3_64_intdigest

from prefixgate.routing.load import ReplicaLoad
from prefixgate.routing.messages import Outcome

_REMEMBERED_S = 300.0
_WEIGHT = 1 / 128  # Of one reply in the share of unexpected hits.
_TELLING = 0.04  # A lone gateway's index is wrong less often than this.
_FIRST_GUESS = 0.025
_RANKED = 8
_NEAR_TIE, _OWN = 0.12, 0.2  # These four were tuned in the simulator.
_GAIN, _MOST = 30.0, 0.95
_SLACK, _SLACK_TOKENS = 0.1, 320  # Text is counted roughly, and a chunk's start has no key.


class Others:
    def __init__(self) -> None:
        self.ever = False  # Whether the replicas may hold prompts that this gateway did not send.
        self._until = -inf
        self._found = 0.0  # Share of the prompts new to us that a replica turned out to hold.

    def present(self, now: float) -> bool:
        return now < self._until

    def notice(self, now: float) -> None:
        """A replica has done work that this gateway did not send."""
        if not self.present(now):
            self._found = max(self._found, _FIRST_GUESS)
        self.ever, self._until = True, now + _REMEMBERED_S

    def learn(self, claimed: int, estimate: int, outcome: Outcome, now: float) -> None:
        """From a prompt new to us, of which we took `claimed` tokens in `estimate` for cached."""
        if outcome.cached_tokens is None or not outcome.prompt_tokens:
            return
        expected = claimed * max(1, outcome.prompt_tokens / max(1, estimate))
        found = outcome.cached_tokens > expected + _SLACK * outcome.prompt_tokens + _SLACK_TOKENS
        self._found += _WEIGHT * (found - self._found)
        if found and self._found > _TELLING:
            self.notice(now)

    def discounts(
        self, ranked: list[ReplicaLoad], unknown: float, exact: bool, now: float = inf
    ) -> dict[ReplicaLoad, float]:
        """Shares of a prefill. `unknown` is the share of the prompt that has no match anywhere.

        Small ones break near ties. The first replica may also hold what we cannot see. Where events
        show all, each gateway leans to the free replicas whose long prefills were its own, so that
        two seldom pick the same one before a step has shown either what the other did.
        """
        step = _NEAR_TIE * unknown / len(ranked)
        shares = {replica: step * (len(ranked) - rank) for rank, replica in enumerate(ranked)}
        if not (exact and ranked[0].info.events):
            shares[ranked[0]] = min(_MOST, shares[ranked[0]] + _GAIN * self._found)
        else:
            for replica in ranked:
                if replica.free_at <= now and not replica.outside_work(now):
                    shares[replica] += _OWN * unknown * replica.outside.share
        return shares


def rendezvous(key: int, replicas: list[ReplicaLoad]) -> list[ReplicaLoad]:
    """The first few for `key`, in an order that is the same at every gateway.

    It differs from key to key, so gateways do not all pick one idle replica. A replica that joins
    or leaves moves only its own keys.
    """
    return sorted(replicas, key=lambda replica: xxh3_64_intdigest(replica.address, key))[:_RANKED]
