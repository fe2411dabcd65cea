"""What the core makes of a failed attempt. There are three mechanisms:

- The retry budget keeps requests that fail everywhere from being multiplied.
- Outlier detection passes over a replica that fails requests which others serve.
- The quarantine refuses a request that crashes replicas.

`FailureJudge` tells each of them about a failure, and gives the relay its verdict.
"""

import asyncio
import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from itertools import count
from time import monotonic, time
from typing import NamedTuple

from prefixgate.config.settings import RetrySettings
from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.link.messages import AttemptFailed, RetryVerdict
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.health.probe import Fault, Probe, ProbeClient
from prefixgate.replicas.replica import Replica, State
from prefixgate.replicas.tasks import Tasks

_log = logging.getLogger(__name__)

_RETRY_BUDGET = 20.0
_EARNED_PER_SUCCESS = 0.1

_STRIKES = 3  # This many failures in a row make a replica an outlier.
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 16.0
_MAX_OPEN = 4096

_SAME_CRASH_S = 10  # Failures on one replica this close together have one cause.
_MAX_INCIDENTS = 1024
_MAX_BODIES = 1024
_PROBE_S = 5

_Life = tuple[str, int]  # A replica and its generation.


class RetryBudget:
    """Limits the retries of error replies.

    Only a retry that fails again spends the budget, so one bad replica cannot use it up. Once it
    is spent, retries go only to replicas whose last request succeeded.
    """

    def __init__(self) -> None:
        self._left = _RETRY_BUDGET
        self._trusted: set[str] = set()

    def record_success(self, replica: str) -> None:
        self._trusted.add(replica)
        self._left = min(self._left + _EARNED_PER_SUCCESS, _RETRY_BUDGET)

    def distrust(self, replica: str) -> None:
        self._trusted.discard(replica)

    def spend(self) -> None:
        self._left = max(self._left - 1, 0)

    def barred(self, replicas: Iterable[str]) -> set[str]:
        """Those of these replicas on which an error reply may not be retried now."""
        return set(replicas) - self._trusted if self._left < 1 else set()


@dataclass(slots=True)
class _Record:
    strikes: int = 0
    pause_s: float = _FIRST_PAUSE_S
    trial_at: float = 0.0  # From then on it may be given one request.


class FailureStreak(NamedTuple):
    """The attempts that a replica has failed since it last served one."""

    attempts: int
    cause: str  # This and `at`, which is in Unix time, are those of the latest.
    at: float


class OutlierDetector:
    """Finds the replicas of one model that fail requests which others then serve.

    A request that fails everywhere counts against nobody. A job still goes to a replica that it
    should avoid if no other is ready, so the fleet is never locked out.
    """

    def __init__(self) -> None:
        self.streaks: dict[str, FailureStreak] = {}  # These count whether or not others do better.
        self._records: dict[str, _Record] = {}
        self._open: OrderedDict[int, set[str]] = OrderedDict()  # By digest, those that failed it.

    def failed(self, replica: str, digest: int, cause: str) -> None:
        before = self.streaks.get(replica)
        self.streaks[replica] = FailureStreak(
            attempts=before.attempts + 1 if before else 1, cause=cause, at=time()
        )
        self._open.setdefault(digest, set()).add(replica)
        if len(self._open) > _MAX_OPEN:
            self._open.popitem(last=False)

    def served(self, replica: str, digest: int, now: float) -> None:
        if self._records or self.streaks:
            self._records.pop(replica, None)
            self.streaks.pop(replica, None)
        if self._open:
            for other in self._open.pop(digest, set()) - {replica}:
                self._strike(other, now)

    def forget(self, replica: str) -> None:
        self._records.pop(replica, None)
        self.streaks.pop(replica, None)
        for replicas in self._open.values():
            replicas.discard(replica)

    def is_passed_over(self, replica: str) -> bool:
        record = self._records.get(replica)
        return bool(record and record.strikes >= _STRIKES)

    def is_failing(self, replica: str) -> bool:
        """Only a served request ends this, since a broken replica may pass every health check."""
        streak = self.streaks.get(replica)
        return bool(streak and streak.attempts >= _STRIKES) or self.is_passed_over(replica)

    def to_avoid(self, now: float) -> set[str]:
        if not self._records:
            return set()
        return {name for name, record in self._records.items() if now < record.trial_at}

    def granted(self, replica: str, now: float) -> None:
        record = self._records.get(replica)
        if record and record.strikes >= _STRIKES and now >= record.trial_at:
            record.pause_s = min(2 * record.pause_s, _LONGEST_PAUSE_S)
            record.trial_at = now + record.pause_s

    def _strike(self, replica: str, now: float) -> None:
        record = self._records.setdefault(replica, _Record())
        record.strikes += 1
        if record.strikes == _STRIKES:
            record.trial_at = now + record.pause_s
            _log.warning(
                "Replica %s fails requests that others serve. It is passed over until one of "
                "its requests succeeds. `prefixgate failures` shows the errors.",
                replica,
            )


@dataclass(slots=True, eq=False)
class _Incident:
    """A replica failed some requests. It was a crash if the replica then proves dead."""

    id: int
    life: _Life
    victims: set[int]  # The digests of the bodies that it held.
    probe: asyncio.Task[bool]
    time: float
    placed: int = 0  # The number of victims that have been sent elsewhere.

    async def was_crash(self) -> bool:
        return await asyncio.shield(self.probe)

    def spread(self, others: list[str]) -> set[str]:
        """Which replicas to avoid, so that victims part and a guilty one is soon alone."""
        if len(self.victims) == 1:
            return set()
        self.placed += 1
        return set(others) - {others[self.placed % len(others)]}


class Quarantine:
    """Tells a request that crashes replicas from those that die with them, and then refuses it."""

    def __init__(self) -> None:
        self._refused_until: dict[int, float] = {}  # By the body's digest.
        self._ids = count(int(monotonic() * 1000) << 20)  # Relays remember those of earlier cores.
        self._incidents: OrderedDict[int, _Incident] = OrderedDict()
        self._latest: dict[str, _Incident] = {}  # By replica.
        self._excused: deque[_Life] = deque(maxlen=_MAX_INCIDENTS)
        self._probes = Tasks()

    def check(self, digest: int, now: float) -> None:
        """Raises ApiError for a body that is in quarantine."""
        if now < self._refused_until.get(digest, now):
            raise _poison()

    def excuse(self, replica: str, generation: int) -> None:
        """The gateway itself gave this replica up, so no request is to blame for its end."""
        self._excused.append((replica, generation))

    def record(
        self,
        failure: AttemptFailed,
        held: Iterable[int],
        is_dead: Callable[[], Coroutine[None, None, bool]],
    ) -> _Incident:
        """Add a failure to its replica's incident. `held` are the digests of its requests."""
        life, incident = (failure.replica, failure.generation), self._latest.get(failure.replica)
        if (
            incident is None
            or incident.life != life
            or monotonic() - incident.time > _SAME_CRASH_S
            or (incident.probe.done() and not incident.probe.result())
        ):
            incident = _Incident(
                id=next(self._ids),
                life=life,
                victims=set(held),
                probe=self._probes.start(is_dead()),
                time=monotonic(),
            )
            self._latest[failure.replica] = self._incidents[incident.id] = incident
            if len(self._incidents) > _MAX_INCIDENTS:
                self._incidents.popitem(last=False)
        incident.victims.add(failure.digest)
        return incident

    def incidents_of(self, failure: AttemptFailed, latest: _Incident) -> list[_Incident]:
        """The request's incidents, with one for each life of a replica, as none crashes twice."""
        earlier = filter(None, map(self._incidents.get, failure.incidents))
        return [*{each.life: each for each in (*earlier, latest)}.values()]

    async def refuse_if_guilty(
        self, failure: AttemptFailed, incidents: list[_Incident], seconds: float
    ) -> None:
        """Raises ApiError if the request is the only one that its last two crashes shared."""
        if len(incidents) < 2:
            return
        deaths = [incident for incident in incidents if await incident.was_crash()]
        crashes = [each for each in deaths if each.life not in self._excused][-2:]
        if len(crashes) == 2 and len(crashes[0].victims & crashes[1].victims) == 1:
            if len(self._refused_until) >= _MAX_BODIES:
                del self._refused_until[next(iter(self._refused_until))]
            self._refused_until[failure.digest] = monotonic() + seconds
            message = "Two replicas crashed on request %s. Its body is refused for %g s."
            _log.warning(message, failure.request_id, seconds)
            raise _poison()

    def close(self) -> None:
        self._probes.cancel()


class FailureJudge:
    def __init__(
        self, fleet: Fleet, client: ProbeClient, budget: RetryBudget, quarantine: Quarantine
    ) -> None:
        self._fleet, self._client = fleet, client
        self._budget, self._quarantine = budget, quarantine

    def living(self, name: str, generation: int) -> Replica | None:
        """A failure says nothing about the process that has since taken the replica's place."""
        replica = self._fleet.replicas.get(name)
        return replica if replica and replica.generation == generation else None

    def take_out(self, name: str, generation: int) -> None:
        if replica := self.living(name, generation):
            self._fleet.refused(replica)

    async def judge(
        self,
        failure: AttemptFailed,
        settings: RetrySettings,
        outliers: OutlierDetector | None,
        held: Iterable[int],
    ) -> RetryVerdict:
        """Decide whether and where to retry. Raises ApiError for a request that crashes replicas.

        `outliers` is of the replica's model, and `held` are the digests of the replica's requests.
        """
        replica = self.living(failure.replica, failure.generation)
        self._budget.distrust(failure.replica)
        suspect = None if failure.lost else replica
        incident = self._quarantine.record(failure, held, lambda: self._is_dead(suspect))
        if replica:
            self._fleet.suspect(replica)
            if outliers and replica.state is State.READY:
                outliers.failed(replica.id, failure.digest, failure.cause)
        incidents = self._quarantine.incidents_of(failure, incident)
        await self._quarantine.refuse_if_guilty(failure, incidents, settings.quarantine_s)

        if failure.answered and failure.deliveries > 1:
            self._budget.spend()
        if failure.deliveries >= settings.max_attempts:
            return RetryVerdict(retry=False)
        ids = [each.id for each in incidents]
        avoid = self._budget.barred(failure.untried) if failure.answered else set()
        if others := [name for name in failure.untried if name not in avoid]:
            return RetryVerdict(retry=True, avoid=[*avoid | incident.spread(others)], incidents=ids)
        # Trying again can still help if the replica died and will be replaced.
        if crashed := await incident.was_crash():
            self.take_out(failure.replica, failure.generation)
        return RetryVerdict(retry=crashed or not failure.answered, avoid=[*avoid], incidents=ids)

    async def _is_dead(self, replica: Replica | None) -> bool:
        """A slow replica is not dead. None stands for one that is known to have gone."""
        if replica is None:
            return True
        failure = await Probe(self._client, replica).health(_PROBE_S)
        return failure is not None and failure.fault in (Fault.UNREACHABLE, Fault.UNHEALTHY)


def _poison() -> ApiError:
    message = (
        "Two replicas crashed while serving this request, and it is all that they had in common. "
        "It will be refused for a while. Change the request, or see the replicas' logs."
    )
    return ApiError(500, message, cause="crashes_replicas")
