"""Tells a request that kills replicas from the requests that merely die with them."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from weakref import WeakKeyDictionary

from xxhash import xxh3_64_intdigest

from prefixgate.gateway.errors import ApiError
from prefixgate.gateway.pipeline.call import Call
from prefixgate.gateway.pipeline.member import Member

_log = logging.getLogger(__name__)

_SAME_CRASH_S = 10  # Failures on one replica this close together have one cause.
_MAX_QUARANTINED = 1024


@dataclass(slots=True, eq=False)
class Incident:
    """A replica failed some requests. It was a crash if the replica then proves dead."""

    generation: int | None
    victims: set[int]  # Digests of the bodies that it held.
    probe: asyncio.Task[bool]
    time: float
    placed: int = 0  # Victims that have been sent elsewhere.

    async def was_crash(self) -> bool:
        return await asyncio.shield(self.probe)


class Crashes:
    def __init__(self) -> None:
        self._latest: WeakKeyDictionary[Member, Incident] = WeakKeyDictionary()
        self._quarantined: dict[int, float] = {}  # Digest to the end of its time.

    def note(self, call: Call, member: Member, *, certain: bool) -> Incident:
        incident = self._latest.get(member)
        if (
            incident is None
            or incident.generation != call.generation
            or monotonic() - incident.time > _SAME_CRASH_S
            or (incident.probe.done() and not incident.probe.result())
        ):
            victims = {_digest(attempt.call) for attempt in member.attempts}
            probe = asyncio.create_task(_died(member, certain))
            incident = self._latest[member] = Incident(call.generation, victims, probe, monotonic())
        incident.victims.add(_digest(call))
        return incident

    async def judge(self, call: Call, incidents: Sequence[Incident], quarantine_s: float) -> None:
        """Raises ApiError if `call` is the only request that its last two crashes had in common."""
        if len(incidents) < 2:
            return
        crashes = [incident for incident in incidents if await incident.was_crash()][-2:]
        if len(crashes) == 2 and len(crashes[0].victims & crashes[1].victims) == 1:
            if len(self._quarantined) >= _MAX_QUARANTINED:
                del self._quarantined[next(iter(self._quarantined))]
            self._quarantined[_digest(call)] = monotonic() + quarantine_s
            _log.warning(
                "Two replicas crashed on request %s. Its body is refused for %g s.",
                call.request_id,
                quarantine_s,
            )
            raise _poison()

    def admit(self, call: Call) -> None:
        if self._quarantined and (until := self._quarantined.get(_digest(call))):
            if monotonic() < until:
                raise _poison()
            del self._quarantined[_digest(call)]

    def close(self) -> None:
        for incident in self._latest.values():
            incident.probe.cancel()


async def _died(member: Member, certain: bool) -> bool:
    return certain or await member.is_dead()


def _digest(call: Call) -> int:
    if call.digest is None:
        call.digest = xxh3_64_intdigest(call.body.raw)
    return call.digest


def _poison() -> ApiError:
    message = (
        "Two replicas crashed while serving this request, and it is all that they had in common. "
        "It will be refused for a while. Change the request, or see the replicas' logs."
    )
    return ApiError(500, message, cause="crashes_replicas")
