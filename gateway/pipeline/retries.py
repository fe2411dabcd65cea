"""Decides whether a request whose attempt failed is tried again, and where not."""

import logging
from dataclasses import dataclass, field

from prefixgate.config.retry import RetrySettings
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.pipeline.call import Call
from prefixgate.gateway.pipeline.crashes import Crashes, Incident
from prefixgate.gateway.pipeline.member import Member
from prefixgate.gateway.pipeline.pool import Pool
from prefixgate.gateway.relay.failures import (
    Abandoned,
    Declined,
    Failed,
    NotHere,
    Refused,
    UpstreamError,
)
from prefixgate.gateway.relay.resume import Diverged
from prefixgate.replicas.fleet import Fleet

_log = logging.getLogger(__name__)

# The budget is for retrying error replies. Only a retry that fails again spends it, so one bad
# replica cannot use it up, while requests that fail everywhere soon stop being multiplied.
# Once it is spent, a retry may still go to a replica whose last request succeeded.
_BUDGET = 20.0
_EARNED_PER_SUCCESS = 0.1


@dataclass(slots=True)
class History:
    """Of one request's failed attempts."""

    avoid: frozenset[str] = frozenset()  # For the next attempt.
    tried: set[str] = field(default_factory=set)
    unreachable: set[tuple[str, int | None]] = field(default_factory=set)
    deliveries: int = 0
    # One for each life of a replica, which cannot crash twice.
    incidents: dict[tuple[str, int | None], Incident] = field(default_factory=dict)


class Retries:
    def __init__(self, fleet: Fleet) -> None:
        self.crashes = Crashes()
        self._fleet = fleet
        self._budget = _BUDGET

    def succeeded(self) -> None:
        self._budget = min(self._budget + _EARNED_PER_SUCCESS, _BUDGET)

    async def allow(
        self, call: Call, failure: UpstreamError, history: History, settings: RetrySettings
    ) -> bool:
        """Notes the failure. Raises ApiError if there is more to tell the client than that."""
        pool, member = call.pool, call.member
        assert pool is not None
        assert member is not None
        _log.debug("Replica %s %s.", member.replica.id, failure)
        history.tried.add(member.replica.id)
        history.avoid = frozenset(history.tried)
        if isinstance(failure, Refused):
            self._take_out(call, member)
            _note_unreachable(call, member, history)
            return True
        if isinstance(failure, NotHere):
            return bool(_untried(pool, call, history))
        history.deliveries += 1
        member.trusted = False
        if isinstance(failure, Abandoned):
            _note_unreachable(call, member, history)
        if isinstance(failure, Diverged | Declined):
            return False

        incident = self.crashes.note(call, member, certain=isinstance(failure, Abandoned))
        history.incidents[member.replica.id, call.generation] = incident
        if _same_life(call, member):
            self._fleet.suspect(member.replica)
        await self.crashes.judge(call, [*history.incidents.values()], settings.quarantine_s)

        if isinstance(failure, Failed) and history.deliveries > 1:
            self._budget = max(self._budget - 1, 0)
        within_limit = history.deliveries < settings.max_attempts
        return within_limit and await self._has_prospects(call, failure, history, incident)

    async def _has_prospects(
        self, call: Call, failure: UpstreamError, history: History, incident: Incident
    ) -> bool:
        pool, member = call.pool, call.member
        assert pool is not None
        assert member is not None
        others = _untried(pool, call, history)
        if isinstance(failure, Failed) and self._budget < 1:
            history.avoid |= {id_ for id_ in others if not pool.members[id_].trusted}
            others = [id_ for id_ in others if id_ not in history.avoid]
        if others:
            history.avoid |= _spread(incident, others)
            return True
        # Trying again can still help if the replica died and will be replaced.
        if await incident.was_crash():
            self._take_out(call, member)
            return True
        return not isinstance(failure, Failed)

    def _take_out(self, call: Call, member: Member) -> None:
        if _same_life(call, member):
            self._fleet.refused(member.replica)


def _note_unreachable(call: Call, member: Member, history: History) -> None:
    """The last replica standing keeps being offered. Raises ApiError the second time."""
    life = (member.replica.id, call.generation)
    if life in history.unreachable:
        message = (
            f"No replica of {member.replica.model} can be reached. Try again later; the operator "
            "can see why with `prefixgate status`."
        )
        raise ApiError(503, message, retry_after_s=2, cause="no_replica")
    history.unreachable.add(life)


def _same_life(call: Call, member: Member) -> bool:
    """A failure says nothing about the process that has since taken the replica's place."""
    return member.replica.generation == call.generation


def _untried(pool: Pool, call: Call, history: History) -> list[str]:
    ids = (member.replica.id for member in pool.routable(call.only))
    return [id_ for id_ in ids if id_ not in history.tried]


def _spread(incident: Incident, others: list[str]) -> set[str]:
    """Which to avoid, so that victims go to each in turn and a guilty one is soon alone."""
    if len(incident.victims) == 1:
        return set()
    incident.placed += 1
    return set(others) - {others[incident.placed % len(others)]}
