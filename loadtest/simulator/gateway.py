"""Drives the real scheduler, and tells it only what the gateway would learn in life."""

import dataclasses
from array import array
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from msgspec import Raw, msgpack
from msgspec.structs import replace

from prefixgate.config.models import Targets
from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.simulator.engines import FleetSpec, Flight, SimReplica, Verdict
from prefixgate.replicas.sim.tiers import LruStore, Moved
from prefixgate.replicas.sim.work import RemovedKeys, SimRequest, StepResult, StoredKeys
from prefixgate.routing.disaggregation import first_leg
from prefixgate.routing.messages import (
    BlocksCopied,
    BlocksRemoved,
    BlocksStored,
    CacheEvent,
    DiskDropped,
    Expired,
    Job,
    Lease,
    Medium,
    Outcome,
    QueueFull,
    ReplicaInfo,
)
from prefixgate.routing.prompt.hashing import Prefix, Unit, pack, token_prefix
from prefixgate.routing.scheduler import Scheduler

_ROOT = 1
_PROGRESS_TOKENS = 32
_BYTES_PER_TOKEN = 4
_DISK = "folder"


@dataclass(slots=True)
class _Sent:
    lease: Lease
    reported: int = 0  # The scheduler has been told of this many output tokens.


class GatewayRouter:
    """Turns simulated requests, steps and cache changes into the scheduler's messages.

    A trace has no token ids, so each block is given its key followed by zeros.
    """

    def __init__(
        self,
        settings: RoutingSettings,
        replicas: list[SimReplica],
        fleet: FleetSpec,
        targets: Targets,
        gauges_s: float,
    ) -> None:
        self._targets = targets
        block = self._block = replicas[0].engine.config.block_size
        # A trace tells prompts apart by whole blocks, so smaller units would show nothing more.
        sizes = {"block_tokens": block, "chunk_bytes": block * _BYTES_PER_TOKEN}
        decode, prefill = (Scheduler(replace(settings, **sizes)) for _ in range(2))
        decode.split_with(prefill, always=fleet.split == "always")
        self._pools = [decode, prefill] if fleet.prefill_replicas else [decode]
        self._prefillers = frozenset(str(each.number) for each in replicas[fleet.replicas :])
        self._as_text = settings.hashing == "string"
        self._events = settings.kv_events == "auto"
        self._replicas = {str(replica.number): replica for replica in replicas}
        self._gauges_s, self._gauges_at = gauges_s, 0.0
        # These have had their first leg, and go to their decoders next.
        self._handovers: deque[tuple[float, Flight, SimReplica]] = deque()
        self._verdicts: list[Verdict] = []
        self._waiting: dict[Job, Flight] = {}
        self._sent: dict[Flight, _Sent] = {}
        for replica in replicas:
            self.announce(replica, 0.0, ready=True)
        self.scheduler = decode

    def announce(self, replica: SimReplica, now: float, *, ready: bool) -> None:
        name = str(replica.number)
        self._pool_of(name).replica_changed(self._info(name, replica, ready), now)

    def remove(self, replica: SimReplica, now: float) -> None:
        name = str(replica.number)
        self._pool_of(name).replica_removed(name, now)

    @property
    def wake_at(self) -> float:
        times = [self._handovers[0][0] if self._handovers else inf]
        if self._waiting or self._sent:
            times.append(self._gauges_at)
        for pool in self._pools if self._waiting else ():
            if (due := pool.next_due) is not None:
                times.append(due)
        return min(times)

    def arrive(self, flight: Flight, now: float) -> list[Verdict]:
        self._gauges_at = max(self._gauges_at, now)
        self._submit(flight, now)
        return self._take_verdicts()

    def stepped(self, replica: SimReplica, step: StepResult[Flight]) -> None:
        scheduler, now = self._pool_of(str(replica.number)), step.ended_at
        if step.events and self._events:
            events = [each for event in step.events for each in self._as_cache_events(event)]
            scheduler.cache_events(str(replica.number), events, now)
        for request in step.started:
            if request.tag.call.streamed:
                scheduler.first_token(self._sent[request.tag].lease, now)
        for request in step.emitted:
            sent = self._sent[request.tag]
            if request.generated - sent.reported >= _PROGRESS_TOKENS and request.tag.call.streamed:
                sent.reported = request.generated
                scheduler.progress(sent.lease, request.generated, now)
        for request in step.finished:
            lease = self._sent.pop(request.tag).lease
            scheduler.done(lease, _outcome(request), now)
            if flight := request.tag.second_leg:
                flight.remote_hit = request.cached_tokens
                flight.expected_cached = lease.expected_cached_tokens
                decoder = self._replicas[self._sent[flight].lease.replica]
                self._handovers.append((now, flight, decoder))

    def wake(self, now: float) -> list[Verdict]:
        while self._handovers and self._handovers[0][0] <= now:
            self._verdicts.append(self._handovers.popleft()[1:])
        if now >= self._gauges_at:
            self._gauges_at = now + self._gauges_s
            for name, replica in self._replicas.items():
                self._pool_of(name).engine_load(name, replica.gauges, now)
        for item in [item for pool in self._pools for item in pool.due(now)]:
            self._answer(
                self._waiting.pop(item.job), None if isinstance(item, Expired) else item, now
            )
        return self._take_verdicts()

    def preempt(self, now: float) -> list[Flight]:
        """Release the background flights that must give way. The caller stops them."""
        flights = []
        for lease in self.scheduler.background.take_preempted():
            flight = next(each for each, sent in self._sent.items() if sent.lease is lease)
            self.scheduler.done(self._sent.pop(flight).lease, Outcome(), now)
            flights.append(flight)
        return flights

    def _pool_of(self, replica: str) -> Scheduler:
        return self._pools[replica in self._prefillers]

    def _submit(self, flight: Flight, now: float, *, may_split: bool = True) -> None:
        call = flight.call
        job = Job(self._prefix(flight), call.streamed, account=call.account, weight=call.weight)
        job.background = job.gpu_only = call.background
        job.resumed, job.conversational = flight.resumed, not call.background
        job.session = f"{flight.salt}" if flight.salt else None  # Real agents name their sessions.
        job.in_time_s = self._targets.first_token_s
        if may_split and not call.background:
            job.prefillers = self._prefillers
        self._ask(flight, job, now)

    def _ask(self, flight: Flight, job: Job, now: float) -> None:
        try:
            if lease := self._pools[job.first_leg].submit(job, now):
                self._answer(flight, lease, now)
            else:
                self._waiting[job] = flight
        except QueueFull:
            self._answer(flight, None, now)

    def _answer(self, flight: Flight, lease: Lease | None, now: float) -> None:
        if lease is None and (second := flight.second_leg):
            self._pools[0].done(self._sent.pop(second).lease, Outcome(), now)
            self._submit(second, now, may_split=False)
        elif lease is None:
            self._verdicts.append((flight, None))
        else:
            self._sent[flight] = _Sent(lease)
            flight.expected_cached, flight.label = lease.expected_cached_tokens, lease.label
            self._dispatch(flight, lease, now)

    def _dispatch(self, flight: Flight, lease: Lease, now: float) -> None:
        if not lease.split:
            self._verdicts.append((flight, self._replicas[lease.replica]))
            return
        call = dataclasses.replace(flight.call, output_tokens=1, streamed=False)
        leg = Flight(call, flight.keys, flight.arrival, second_leg=flight)
        self._ask(leg, first_leg(lease.job, self._prefillers), now)

    def _take_verdicts(self) -> list[Verdict]:
        verdicts, self._verdicts = self._verdicts, []
        return verdicts

    def _info(self, name: str, replica: SimReplica, ready: bool) -> ReplicaInfo:
        block, tiers = self._block, replica.engine.tiers
        capacity = replica.engine.cache.capacity * block
        host = tiers.host.capacity * block if tiers else 0
        disk = tiers.disk.capacity * block if tiers and isinstance(tiers.disk, LruStore) else None
        folder = None if disk is None else _DISK
        return ReplicaInfo(
            id=name,
            ready=ready,
            block_size=block,
            cache_tokens=capacity,
            events=self._events,
            url=name,
            host_tokens=host,
            disk=folder,
            disk_tokens=disk,
            slots=replica.stated_slots,
        )

    def _ids(self, keys: Sequence[int], tokens: int) -> "array[int]":
        ids = array("I", bytes(4 * tokens))
        halves = array("I", array("Q", keys).tobytes())
        whole = len(keys) * self._block
        ids[0 : whole : self._block], ids[1 : whole : self._block] = halves[::2], halves[1::2]
        return ids

    def _prefix(self, flight: Flight) -> Prefix:
        tokens = flight.call.prompt_tokens
        keys = flight.keys[: tokens // self._block]
        if self._as_text:
            return Prefix(pack(keys), tokens * _BYTES_PER_TOKEN, Unit.BYTES, exact=False)
        return token_prefix(self._ids(keys, tokens), self._block, _ROOT)

    def _as_cache_events(self, event: StoredKeys[Flight] | RemovedKeys | Moved) -> list[CacheEvent]:
        if isinstance(event, RemovedKeys):
            return [BlocksRemoved(_unsigned(event.keys))]
        if isinstance(event, Moved):
            host = event.medium == "CPU"
            gone = (
                BlocksRemoved(event.removed, Medium.HOST)
                if host
                else DiskDropped(_DISK, event.removed)
            )
            copied = BlocksCopied(event.stored, Medium.HOST if host else Medium.DISK)
            return [each for each in (gone, copied) if each.hashes]
        hashes, flight, ids = _unsigned(event.keys), event.request.tag, Raw()
        in_prompt = (event.first + len(hashes)) * self._block <= flight.call.prompt_tokens
        if not (self._as_text or (in_prompt and flight.label)):  # Otherwise the ids are never read.
            ids = Raw(msgpack.encode(self._ids(hashes, len(hashes) * self._block).tolist()))
        parent = None if event.parent is None else event.parent % 2**64
        return [BlocksStored(hashes, parent, ids, self._block, _ROOT, flight.label)]


def _outcome(request: SimRequest[Flight]) -> Outcome:
    split = request.tag.remote_hit is not None
    return Outcome(
        completed=True,
        prefilled=True,
        prompt_tokens=request.prompt_tokens,
        cached_tokens=None if split else request.cached_tokens,
        output_tokens=request.generated,
        pull_s=(request.first_token_at or 0) - request.arrived_at if split else None,
    )


def _unsigned(keys: list[int]) -> list[int]:
    return keys if min(keys) >= 0 else [key % 2**64 for key in keys]
