"""Judges failed attempts, and tells a request that kills replicas from those that die with them."""

import asyncio
import logging
from collections import OrderedDict
from dataclasses import dataclass
from itertools import count
from time import monotonic

from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.failures import poison
from prefixgate.gateway.link.messages import AttemptFailed, RetryVerdict
from prefixgate.replicas.fleet import Fleet
from prefixgate.replicas.health.probe import Fault, Probe, ProbeClient
from prefixgate.replicas.replica import Replica, State
from prefixgate.replicas.tasks import Tasks

_log = logging.getLogger(__name__)

_SAME_CRASH_S = 10  # Failures on one replica this close together have one cause.
_MAX_INCIDENTS = 1024
_PROBE_S = 5


@dataclass(slots=True, eq=False)
class _Incident:
    """A replica failed some requests. It was a crash if the replica then proves dead."""

    id: int
    life: tuple[str, int]  # The replica and its generation.
    victims: set[int]  # Digests of the bodies that it held.
    probe: asyncio.Task[bool]
    time: float
    placed: int = 0  # Victims that have been sent elsewhere.

    async def was_crash(self) -> bool:
        return await asyncio.shield(self.probe)

    def spread(self, others: list[str]) -> set[str]:
        """Which to avoid, so that victims go to each in turn and a guilty one is soon alone."""
        if len(self.victims) == 1:
            return set()
        self.placed += 1
        return set(others) - {others[self.placed % len(others)]}


class CrashDetector:
    def __init__(self, core: Core, fleet: Fleet, client: ProbeClient) -> None:
        self._core, self._fleet, self._client = core, fleet, client
        self._ids = count(int(monotonic() * 1000) << 20)  # Relays remember those of earlier cores.
        self._incidents: OrderedDict[int, _Incident] = OrderedDict()
        self._latest: dict[str, _Incident] = {}
        self._probes = Tasks()

    async def judge(self, failure: AttemptFailed) -> RetryVerdict:
        """Raises ApiError if the request is the only one that its last two crashes shared."""
        core, replica = self._core, self._living(failure.replica, failure.generation)
        core.trusted.discard(failure.replica)
        incident = self._record(failure, replica)
        if replica:
            self._fleet.suspect(replica)
            if replica.state is State.READY:
                core.models[replica.model].outliers.failed(replica.id, failure.digest)
        # One for each life of a replica, which cannot crash twice.
        earlier = filter(None, map(self._incidents.get, failure.incidents))
        incidents = [*{each.life: each for each in (*earlier, incident)}.values()]
        await self._quarantine_if_guilty(failure, incidents)

        ids, others, avoid = [each.id for each in incidents], failure.untried, set[str]()
        if failure.answered and failure.deliveries > 1:
            core.retry_budget = max(core.retry_budget - 1, 0)
        if failure.deliveries >= core.settings.retry.max_attempts:
            return RetryVerdict(retry=False)
        if failure.answered and core.retry_budget < 1:
            avoid = set(others) - core.trusted
            others = [name for name in others if name not in avoid]
        if others:
            return RetryVerdict(True, [*avoid | incident.spread(others)], ids)
        # Trying again can still help if the replica died and will be replaced.
        if crashed := await incident.was_crash():
            self.take_out(failure.replica, failure.generation)
        return RetryVerdict(crashed or not failure.answered, [*avoid], ids)

    def take_out(self, name: str, generation: int) -> None:
        if replica := self._living(name, generation):
            self._fleet.refused(replica)

    def close(self) -> None:
        self._probes.cancel()

    def _living(self, name: str, generation: int) -> Replica | None:
        """A failure says nothing about the process that has since taken the replica's place."""
        replica = self._fleet.replicas.get(name)
        return replica if replica and replica.generation == generation else None

    def _record(self, failure: AttemptFailed, replica: Replica | None) -> _Incident:
        life, incident = (failure.replica, failure.generation), self._latest.get(failure.replica)
        if (
            incident is None
            or incident.life != life
            or monotonic() - incident.time > _SAME_CRASH_S
            or (incident.probe.done() and not incident.probe.result())
        ):
            tickets = self._core.tickets_on(replica) if replica else ()
            victims = {ticket.submit.digest for ticket in tickets}
            probe = self._probes.start(self._is_dead(None if failure.lost else replica))
            incident = _Incident(next(self._ids), life, victims, probe, monotonic())
            self._latest[failure.replica] = self._incidents[incident.id] = incident
            if len(self._incidents) > _MAX_INCIDENTS:
                self._incidents.popitem(last=False)
        incident.victims.add(failure.digest)
        return incident

    async def _quarantine_if_guilty(
        self, failure: AttemptFailed, incidents: list[_Incident]
    ) -> None:
        if len(incidents) < 2:
            return
        deaths = [incident for incident in incidents if await incident.was_crash()]
        crashes = [each for each in deaths if each.life not in self._core.given_up][-2:]
        if len(crashes) == 2 and len(crashes[0].victims & crashes[1].victims) == 1:
            seconds = self._core.settings.retry.quarantine_s
            self._core.quarantine.add(failure.digest, monotonic() + seconds)
            message = "Two replicas crashed on request %s. Its body is refused for %g s."
            _log.warning(message, failure.request_id, seconds)
            raise poison()

    async def _is_dead(self, replica: Replica | None) -> bool:
        """Slow is not dead. None stands for one that is known to have gone."""
        if replica is None:
            return True
        probe_failure = await Probe(self._client, replica).health(_PROBE_S)
        return probe_failure is not None and probe_failure.fault in (
            Fault.UNREACHABLE,
            Fault.UNHEALTHY,
        )
