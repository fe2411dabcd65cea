"""Runs one rank's core in real time, on the event loop."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from prefixgate.replicas.sim.choice import SimChoice
from prefixgate.replicas.sim.engine import SimEngine
from prefixgate.replicas.sim.flags import Flags
from prefixgate.replicas.sim.metrics import SimMetrics
from prefixgate.replicas.sim.tiers import open_tiers
from prefixgate.replicas.sim.work import StepResult

if TYPE_CHECKING:
    from prefixgate.replicas.sim.events import Publisher

_TIMER_S = 0.001  # The resolution of the loop's timers.
_TURN_S = 0.002  # How long overdue steps may keep sockets waiting.
_FROZEN_S = 1.0  # A longer delay is not caught up with: the process was stopped, or hung.


class Driver:
    def __init__(self, flags: Flags, rank: int = 0) -> None:
        """Raises StartError."""
        block_bytes = flags.engine.block_size * flags.sim_token_bytes
        tiers = open_tiers(flags.kv_transfer_config, flags.source, block_bytes, flags.sim_speed)
        self.engine: SimEngine[SimChoice] = SimEngine(flags.engine, tiers)
        self.metrics = SimMetrics(flags, tiers.host.capacity if tiers else 0, rank)
        self.events: Publisher | None = None
        self.held = False  # By a pause or a sleep, which unlike a hang was asked for.
        self._held_at = 0.0
        self._paused = False
        self._behind = False  # The last turn left steps undone, as is usual with no delay.
        self._last_turn_at = 0.0
        self._lost_s = 0.0  # How far the engine's time is behind the clock.
        self._last_step_at = 0.0
        self._timer: asyncio.Handle | None = None
        self._due = math.inf

    def add(self, choices: Iterable[SimChoice]) -> None:
        now, due = self._now(), self.engine.wake_at
        if self._behind and due is not None:
            now = min(now, due)  # Or it would wait for all the overdue steps, however many.
        for choice in choices:
            self.engine.add(choice.request, now)
        self._set_timer()

    def remove(self, choices: Iterable[SimChoice]) -> None:
        now = self._now()
        for choice in choices:
            self.engine.remove(choice.request, now)
        self._set_timer()

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self._set_timer()

    def hold(self, held: bool) -> None:
        if held and not self.held:
            self._held_at = time.monotonic()
        elif self.held and not held:
            self._lost_s += time.monotonic() - self._held_at
        self.held = held
        self._set_timer()

    def when_idle(self, then: Callable[[], None]) -> None:
        if self.engine.wake_at is None:
            then()
        else:
            self.hold(False)
            asyncio.get_running_loop().call_later(_TIMER_S, self.when_idle, then)

    def reset_cache(self, host_too: bool = False, running_too: bool = False) -> bool:
        if running_too:
            self.engine.preempt_all()
        cleared = self.engine.cache.clear()
        if cleared and host_too and self.engine.tiers:
            self.engine.tiers.host.clear()
        if cleared and self.events:
            self.events.record_cleared()
        return cleared

    def _now(self) -> float:
        return (self._held_at if self.held else time.monotonic()) - self._lost_s

    def _set_timer(self) -> None:
        due = None if self._paused or self.held else self.engine.wake_at
        if not self._paused:
            self.metrics.record_state(self.engine)
        if due is not None and self._timer and self._due <= due:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if due is None:
            return
        loop, self._due = asyncio.get_running_loop(), due
        if (wait := due - self._now()) > 0:
            self._timer = loop.call_later(wait + _TIMER_S / 2, self._turn)
        else:
            self._timer = loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._timer = None
        late = self._now() - max(self._due + _TURN_S, self._last_turn_at)
        self.metrics.late_s += max(0, late)
        if late > _FROZEN_S:
            self._lost_s += late
        now = self._last_turn_at = self._now()
        self._behind = False
        flushes: set[Callable[[], None]] = set()
        for step in self.engine.advance(now):
            self._deliver(step)
            flushes.update([request.tag.flush for request in step.emitted])
            if self._now() > now + _TURN_S:
                self._behind = True
                break
        for flush in flushes:
            flush()
        self._set_timer()

    def _deliver(self, step: StepResult[SimChoice]) -> None:
        now, metrics = step.ended_at, self.metrics
        if self.events:
            self.events.publish(step.events)
        first = len(step.started)
        metrics.record_tokens(first, len(step.emitted) - first, now - self._last_step_at)
        self._last_step_at = now
        for request in step.started:
            metrics.record_first_token(request.tag, now)
        for request in step.emitted:
            choice = request.tag
            choice.take_step()
            metrics.record_drafts(len(choice.new_ids) - 1)
            if choice.finish_reason:
                self.engine.remove(request, now)
                metrics.record_finish(choice, choice.finish_reason, now)
            choice.on_token(choice)
