"""The real scheduler, told only what the gateway would learn over HTTP and from KV events."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from prefixgate.config.health import HealthSettings
from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.simulator.replica import Flight, Replica, Verdict
from prefixgate.replicas.sim.work import Removed, Request, Step, Stored
from prefixgate.routing.hashing import Prefix, string_prefix, token_prefix
from prefixgate.routing.messages import (
    BlocksRemoved,
    BlocksStored,
    CacheEvent,
    Expired,
    Job,
    Lease,
    Outcome,
    QueueFull,
    ReplicaInfo,
)
from prefixgate.routing.scheduler import Scheduler

_ROOT = 1
_PROGRESS_TOKENS = 32
_BYTES_PER_TOKEN = 4
_SHARED_GAUGES_S = HealthSettings().shared_load_interval_s


@dataclass(slots=True)
class _Sent:
    lease: Lease
    reported: int = 0  # Output tokens.


class GatewayRouter:
    """A block's ids, and its text, are its key followed by zeros."""

    def __init__(
        self, settings: RoutingSettings, replicas: list[Replica], block: int, gauges_s: float
    ) -> None:
        # A trace tells prompts apart by whole blocks, so smaller units would show nothing more.
        sizes = {"block_tokens": block, "chunk_bytes": block * _BYTES_PER_TOKEN}
        self._scheduler = Scheduler(replace(settings, **sizes))
        self._as_text = settings.hashing == "string"
        self._events = settings.kv_events == "auto"
        self._replicas = {str(replica.number): replica for replica in replicas}
        self._block = block
        self._gauges_s, self._gauges_at = gauges_s, 0.0
        self._waiting: dict[Job, Flight] = {}
        self._sent: dict[Flight, _Sent] = {}
        for name, replica in self._replicas.items():
            capacity = replica.engine.cache.capacity * block
            info = ReplicaInfo(name, True, 0, block, capacity, self._events)
            self._scheduler.replica_changed(info, 0.0)

    @property
    def wake_at(self) -> float:
        due = self._scheduler.next_due
        if due is None:
            return self._gauges_at if self._sent else inf
        return min(due, self._gauges_at)

    def arrive(self, flight: Flight, now: float) -> list[Verdict]:
        self._gauges_at = max(self._gauges_at, now)
        job = Job(self._prefix(flight), flight.call.streamed)
        try:
            lease = self._scheduler.submit(job, now)
        except QueueFull:
            return [(flight, None)]
        if lease is not None:
            return [self._send(flight, lease)]
        self._waiting[job] = flight
        return []

    def events_of(self, step: Step[Flight]) -> list[CacheEvent]:
        events = [e for e in step.events if isinstance(e, Stored | Removed)]
        return list(map(self._event, events)) if self._events else []

    def stepped(self, replica: Replica, step: Step[Flight], events: list[CacheEvent]) -> None:
        """Every gateway hears the events, but only its own requests' replies."""
        scheduler, now = self._scheduler, step.ended_at
        if events:
            scheduler.cache_events(str(replica.number), events, now)
        for request in step.started:
            if request.tag.call.streamed and request.tag in self._sent:
                scheduler.first_token(self._sent[request.tag].lease, now, self._json(request))
        for request in step.emitted:
            if (sent := self._sent.get(request.tag)) is None:
                continue
            if request.generated - sent.reported >= _PROGRESS_TOKENS and request.tag.call.streamed:
                sent.reported = request.generated
                scheduler.progress(sent.lease, request.generated, now)
        for request in step.finished:
            if (sent := self._sent.pop(request.tag, None)) is None:
                continue
            ids = None if request.tag.call.streamed else self._json(request)
            counts = request.prompt_tokens, request.cached_tokens, request.generated
            scheduler.done(sent.lease, Outcome(True, True, *counts, ids), now)

    def wake(self, now: float) -> list[Verdict]:
        if now >= self._gauges_at:
            fresh = self._scheduler.wants_fresh_load(now)
            self._gauges_at = now + min(self._gauges_s, _SHARED_GAUGES_S if fresh else inf)
            for name, replica in self._replicas.items():
                self._scheduler.engine_load(name, replica.gauges, now)
        verdicts: list[Verdict] = []
        for item in self._scheduler.due(now):
            flight = self._waiting.pop(item.job)
            verdicts.append(
                (flight, None) if isinstance(item, Expired) else self._send(flight, item)
            )
        return verdicts

    def _send(self, flight: Flight, lease: Lease) -> Verdict:
        self._sent[flight] = _Sent(lease)
        flight.expected_cached = lease.expected_cached_tokens
        return flight, self._replicas[lease.replica]

    def _ids(self, keys: Sequence[int], tokens: int) -> "array[int]":
        ids = array("I", bytes(4 * tokens))
        halves = array("I", array("Q", keys).tobytes())
        whole = len(keys) * self._block
        ids[0 : whole : self._block], ids[1 : whole : self._block] = halves[::2], halves[1::2]
        return ids

    def _prefix(self, flight: Flight) -> Prefix:
        tokens = flight.call.prompt_tokens
        ids = self._ids(flight.keys[: tokens // self._block], tokens)
        if self._as_text:
            return string_prefix(ids.tobytes(), self._block * _BYTES_PER_TOKEN, _ROOT)
        return token_prefix(ids, self._block, _ROOT)

    def _json(self, request: Request[Flight]) -> bytes | None:
        """The prompt's ids as a reply carries them, where the scheduler has a use for them."""
        if not (self._as_text and self._events):
            return None
        blocks, rest = divmod(request.prompt_tokens, self._block)
        halves = array("I", array("Q", request.keys[:blocks]).tobytes())
        form = (b"%d,%d," + b"0," * (self._block - 2)) * blocks + b"0," * rest
        return b"[" + form[:-1] % tuple(halves) + b"]"

    def _event(self, event: Stored[Flight] | Removed) -> CacheEvent:
        if isinstance(event, Removed):
            return BlocksRemoved([*event.keys])
        keys = event.keys if event.keys[-1] >= 0 else [key % 2**64 for key in event.keys]
        ids = self._ids(keys, len(keys) * self._block)
        return BlocksStored([*event.keys], event.parent, ids, self._block, _ROOT)
