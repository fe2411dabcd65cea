"""Watching a replica that should be up: its health, load, models, progress and KV events."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from time import monotonic

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.control.engine import EngineControl
from prefixgate.replicas.health.probe import Fault, Probe, ProbeFailure
from prefixgate.replicas.kv_events.follower import Followers
from prefixgate.replicas.kv_events.subscriber import EventSource, rank_numbers
from prefixgate.replicas.lifecycle import FleetContext, ReplicaWriter

_MISSES = 2  # Failed checks in a row; a single one can be chance.

_log = logging.getLogger(__name__)

_ANSWER_S = 5
_GENERATE_S = 20
_SURVEY_EVERY = 5  # Checks between looks at what seldom changes: adapters and event sources.
# A replica with no work has its metrics read only that often, and is surveyed more seldom still.
_QUIET_SURVEY_EVERY = 15
_MIN_PAUSE_S = 0.05  # However many requests fail, checks come no faster.


class Health(Enum):
    WELL = auto()
    UNSURE = auto()  # Leave it as it is.
    OUT = auto()  # Send it nothing new.
    LOST = auto()  # The requests that it holds will not finish.


class HealthTracker:
    """Tells a busy replica from a dead or hung one. It does no I/O, and is handed the time."""

    def __init__(self, now: float) -> None:
        self._signs: dict[str, object] = {}
        self._progress_at = now
        self._waiting_since = now  # The last time that it had no work, or proved itself.
        self._answered_at = now
        self._misses = 0

    def observe(self, now: float, name: str, value: object) -> bool:
        """Note a figure that changes only when the engine does work. True if it has."""
        if changed := self._signs.setdefault(name, value) != value:
            self._signs[name] = value
            self._progress_at = now
            self._misses = 0
        return changed

    def excuse(self, now: float) -> None:
        """It has nothing to do, or has just passed a real probe."""
        self._waiting_since = now

    def stalled_s(self, now: float) -> float:
        return now - max(self._progress_at, self._waiting_since)

    def judge(self, now: float, fault: Fault | None, stall_s: float) -> Health:
        """Call once for each check, after `observe`."""
        if fault is None:
            self._answered_at, self._misses = now, 0
            return Health.WELL
        if fault is Fault.OURS:
            return Health.UNSURE
        self._misses += 1
        repeated = self._misses >= _MISSES
        if fault is Fault.SILENT:
            if not repeated:
                return Health.UNSURE
            silent_s = now - max(self._answered_at, self._progress_at)
            return Health.LOST if silent_s >= stall_s else Health.OUT
        if fault is Fault.KEY:
            return Health.OUT
        return Health.LOST if repeated or fault is Fault.HUNG else Health.OUT


class Monitor:
    """Checks one replica: for one run of its engine or, if listed, while it is in service."""

    def __init__(
        self,
        writer: ReplicaWriter,
        context: FleetContext,
        engine: EngineControl,
        admit: Callable[[], None],
        events: EventSource | None = None,
    ) -> None:
        """`admit` is called after each check that the replica passes."""
        self._writer, self._replica, self._context = writer, writer.replica, context
        self.probe_failure: ProbeFailure | None = None  # What the last check found.
        self._probe = Probe(context.client, writer.replica)
        self._engine, self._admit_replica = engine, admit
        self._health = HealthTracker(monotonic())
        self._follower = Followers(writer, context, events)
        self._desired = context.desired(writer.replica.model)
        self._woken = asyncio.Event()
        self._checks = 0
        self._quiet_checks = 0  # Checks in a row that found no work and no cause for doubt.
        self._tokens = 0.0
        self._hits: dict[str, int] = {}
        self._engine_busy = self._has_gauges = self._new_engines = False
        self._doubted = False
        self._hung = False
        self._cache_lost = False

    def wake(self) -> None:
        self._doubted = True
        self._woken.set()

    def refused(self) -> None:
        self._cache_lost = True
        self._writer.take_out("It refuses connections.")
        self.wake()

    async def close(self) -> None:
        await self._follower.stop()

    async def check(self) -> bool:
        """Look once, and take the replica in or out. True if the requests it holds are lost."""
        self.probe_failure = probe_failure = await self._examine()
        self._observe_replies()
        fault = probe_failure.fault if probe_failure else None
        verdict = self._health.judge(monotonic(), fault, self._context.settings.health.stall_s)
        self._writer.update(key_refused=fault is Fault.KEY)
        if probe_failure is None:
            self._admit()
            return False
        self._cache_lost |= fault is Fault.UNREACHABLE
        if verdict is not Health.UNSURE:
            self._writer.take_out(probe_failure.text)
        return verdict is Health.LOST

    async def wait_for_next_check(self) -> None:
        health = self._context.settings.health
        period = min(health.interval_s, health.stall_s / 4)
        await asyncio.sleep(min(period, _MIN_PAUSE_S))
        with suppress(TimeoutError):
            async with asyncio.timeout(period - _MIN_PAUSE_S):
                await self._woken.wait()
        self._woken.clear()

    def _admit(self) -> None:
        if self._cache_lost:  # It refused a request during this very check.
            return
        if self._writer.barred:
            return
        self._admit_replica()

    @property
    def _answer_s(self) -> float:
        return min(_ANSWER_S, self._context.settings.health.stall_s / 2)

    async def _examine(self) -> ProbeFailure | None:
        """One check. It asks no more than it must, since a core may watch a thousand replicas."""
        replied, doubted = self._observe_replies(), self._doubted or bool(self.probe_failure)
        self._doubted = False
        has_work = self._engine_busy or self._context.observer.in_flight(self._replica)
        in_use = replied or doubted or has_work or not self._replica.state.up
        self._quiet_checks = 0 if in_use else self._quiet_checks + 1
        quiet = self._quiet_checks > _SURVEY_EVERY
        due = self._checks % (_QUIET_SURVEY_EVERY if quiet else _SURVEY_EVERY) == 0
        due |= not self._replica.state.up
        reads_metrics = not quiet or self._checks % _SURVEY_EVERY == 0
        # If replies and metrics both come, that says more than /health does.
        serving = replied and not (due or doubted)
        if not (serving and await self._read_metrics()):
            if probe_failure := await self._probe.health(self._answer_s):
                return probe_failure
            if reads_metrics and not serving:
                await self._read_metrics()
        self._checks += 1
        if self._cache_lost:
            self._cache_lost, due = False, True
            self._engine.forget()
            await self._follower.stop()
            self._writer.update(emptied=True)
        due, self._new_engines = due or self._new_engines, False
        if due and (probe_failure := await self._survey()):
            return probe_failure
        if reads_metrics or self._desired.model.control:
            await self._observe_engine()
        return await self._look_for_hang()

    async def _read_metrics(self) -> bool:
        metrics = await self._probe.metrics(self._answer_s)
        if metrics is None:
            return False
        if metrics.tokens is not None:
            self._cache_lost |= metrics.tokens < self._tokens  # It restarted between two checks.
            self._tokens = metrics.tokens
            self._health.observe(monotonic(), "tokens", metrics.tokens)
        if metrics.block_size:
            self._writer.update(block_size=metrics.block_size, cache_tokens=metrics.cache_tokens)
        if metrics.host_tokens or not self._replica.launched:
            self._writer.update(host_tokens=metrics.host_tokens)
        self._count_hits(metrics.hits)
        self._replica.drafts.update(metrics.generated, metrics.accepted)
        if load := metrics.load:
            # A long prefill counts no tokens until it ends, but it fills the cache as it goes.
            self._health.observe(monotonic(), "cache", load.kv_usage)
            self._engine_busy = metrics.busy
            self._has_gauges = True
            self._new_engines |= self._writer.set_engines(metrics.ranks)
            for engine in self._replica.engines:
                engine.load = metrics.ranks.get(engine.number, load)
                self._context.observer.engine_load(engine, engine.load)
        return True

    def _count_hits(self, hits: dict[str, int]) -> None:
        """Count the hits since our first reading. An engine that restarts counts from 0 again."""
        for tier, count in hits.items():
            before = self._hits.get(tier, 0) if self._hits else count
            self._replica.tier_hits[tier] += count - before if count >= before else count
        self._hits = hits or self._hits

    async def _survey(self) -> ProbeFailure | None:
        served = await self._probe.models(self._answer_s)
        if isinstance(served, ProbeFailure):
            return served
        if self._replica.openai:
            served = [_own_entry(self._desired.model, served or self._replica.served)]
        if served is not None and _identities(served) != _identities(self._replica.served):
            self._writer.update(served=served)
            renamed = served and all(entry["id"] != self._replica.model for entry in served)
            if renamed and not (self._replica.openai and self._desired.model.source):
                names = [entry["id"] for entry in served[:5]]
                message = (
                    "Replica %s serves %s, but its model's `name` is %r. Check the model's "
                    "`name` and `urls`."
                )
                _log.warning(message, self._replica.id, names, self._replica.model)
        if not self._has_gauges and (listing := await self._probe.event_sources(self._answer_s)):
            self._writer.set_engines(rank_numbers(listing))
        await self._follower.refresh(self._probe, self._answer_s)
        return None

    async def _look_for_hang(self) -> ProbeFailure | None:
        stall_s = self._context.settings.health.stall_s
        probe_s = min(_GENERATE_S, stall_s / 2)
        self._observe_replies()
        self._hung &= not self._engine.excused
        has_work = self._context.observer.in_flight(self._replica) or self._engine_busy
        if self._engine.excused or not has_work:
            self._health.excuse(monotonic())
        # The probe starts early, so that its time runs out together with `stall_s`.
        if not self._hung and self._health.stalled_s(monotonic()) < stall_s - probe_s:
            return None
        began = monotonic()
        if await self._probe.generates(probe_s):
            self._health.excuse(monotonic())
            self._hung = False
        elif not self._hung:
            await asyncio.sleep(began + probe_s - monotonic())
            await self._read_metrics()
            await self._observe_engine()  # A paused engine fails the probe too.
            self._observe_replies()
            stalled = self._health.stalled_s(monotonic()) >= probe_s
            self._hung = stalled and not self._engine.excused
        text = f"It is hung: it made no progress for {stall_s:g} s, and failed a probe."
        return ProbeFailure(Fault.HUNG, text) if self._hung else None

    async def _observe_engine(self) -> None:
        controlled = self._desired.model.controlled
        await self._engine.observe(self._answer_s, ask_version=controlled)

    def _observe_replies(self) -> bool:
        progress = self._context.observer.progress(self._replica)
        return self._health.observe(monotonic(), "replies", progress)


def _own_entry(model: ModelSettings, served: list[dict[str, object]]) -> dict[str, object]:
    """Pick the model's entry. A hosted API lists many others, which clients must not reach."""
    name = served[0]["id"] if len(served) == 1 and not model.source else model.weights
    entry = next((entry for entry in served if entry["id"] == name), None)
    entry = entry or {"id": name, "object": "model", "created": 0, "owned_by": "prefixgate"}
    return {key: value for key, value in entry.items() if key != "parent"}


def _identities(served: list[dict[str, object]]) -> list[tuple[object, ...]]:
    """vLLM stamps its entries with the time of the call, so they never compare equal."""
    return [(entry["id"], entry.get("root"), entry.get("max_model_len")) for entry in served]
