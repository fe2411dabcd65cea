"""Models whose replicas follow their load, and the GPUs that pass between them.

Each such model has a range. Within it, its `Autoscaler` says when a replica should come or go, and
which other model should give up GPUs for it. An idle model is one whose range starts at 0: it loses
its last replica once it is unused, and its next request claims one.

That claim goes before any growth, and the model that has waited longest claims first. If no spare
replica can make room, the least recently used idle model in its way yields: at once if it is out of
use, and otherwise when it has had a turn that was worth the cost of waking it.

This only decides. Each replica's supervisor starts, drains, wakes or stops its engine.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import inf
from statistics import median
from typing import NamedTuple, Protocol

from prefixgate.replicas.control.controller import ModelController
from prefixgate.replicas.control.engine import Observed
from prefixgate.replicas.launch.gpus import GpuLedger, Need
from prefixgate.replicas.replica import State
from prefixgate.replicas.supervisor import Desired, ReplicaSupervisor
from prefixgate.replicas.wording import some
from prefixgate.routing.autoscaler import USUAL_START_S, Autoscaler, by_need, donors

_log = logging.getLogger(__name__)

# A busy model keeps its GPUs for this many times what waking took. Taking turns then costs about a
# fifth of the time.
_TURN = 4
_LEAST_WAKE_S = 0.25


class Demand(NamedTuple):
    """What the core has measured of a model's load."""

    need: float  # So many replicas would meet its targets.
    cache_values: Callable[[], Counter[str]]


def start_s_of(supervisors: Iterable[ReplicaSupervisor]) -> float:
    """Return how long a start of one of these takes."""
    times = [each.start_s for each in supervisors if each.start_s is not None]
    return median(times) if times else USUAL_START_S


class Pools(Protocol):
    """What scaling asks of the fleet."""

    def restart_now(self, supervisor: ReplicaSupervisor) -> None:
        """Restart it with today's settings."""

    def need_of(self, model: str) -> Need:
        """The GPUs that a further replica of the model would need."""

    def add_replica(self, model: str) -> ReplicaSupervisor:
        """Give the model a further replica, which is stopped until it is woken."""


@dataclass(slots=True, eq=False)
class _ScaledModel:
    """What is known of the use of a model that has `idle` or a range of replicas."""

    controller: ModelController
    used_at: float
    autoscaler: Autoscaler
    # For each engine, this gives the work that losing its cache would cause.
    cache_values: Callable[[], Counter[str]] = Counter
    lacks_gpus: bool = False  # It wants more replicas, and finds no GPUs for them.
    progress: int = 0  # The sum of its replicas' counts, which grow with their output.
    busy: bool = False
    at_rest: bool = False  # All its replicas have given up their GPUs.
    wanted_at: float = inf  # Since when it has waited for GPUs.
    waking_since: float = 0
    awake_at: float = 0  # Infinite while it is waking.
    wake_s: float = _LEAST_WAKE_S  # What its last waking took.
    new: bool = True  # It starts awake if it fits.

    @property
    def asked_for(self) -> bool:
        controller = self.controller
        queued = controller.context.requests.waiting(controller.model.name) > 0
        return controller.wake_holds > 0 or (queued and not controller.desired.orders.rest)

    @property
    def pinned(self) -> bool:
        """An operation is using it, or a stop would lose weights that only a trainer has."""
        controller, desired = self.controller, self.controller.desired
        precious = controller.model.idle_action == "stop" and not desired.restorable
        in_use = desired.orders.rest or desired.updating or desired.in_operation
        return bool(in_use or controller.wake_holds or precious)

    @property
    def awake(self) -> list[ReplicaSupervisor]:
        staying = (each for each in self.controller.supervisors if not each.retiring)
        return [each for each in staying if each.wanted and not each.idle]

    @property
    def scaled(self) -> list[ReplicaSupervisor]:
        """These are the replicas to which its range applies, whatever they are doing."""
        supervisors = self.controller.supervisors if self.controller.model.range else ()
        launched = (each for each in supervisors if each.replica.launched and not each.retiring)
        return [each for each in launched if not each.replica.prefills]

    @property
    def running(self) -> list[ReplicaSupervisor]:
        return [each for each in self.scaled if each.wanted and not each.idle]

    @property
    def steady(self) -> bool:
        """It must keep its size. A new replica could not get weights that only a trainer has."""
        return self.pinned or not self.controller.desired.restorable

    def cheapest_first(self) -> list[ReplicaSupervisor]:
        """Its running replicas, in the order in which they can best be spared."""
        values, newest_first = self.cache_values(), self.running[::-1]

        def cost(each: ReplicaSupervisor) -> tuple[bool, bool, int]:
            replica = each.replica
            value = sum(values[engine.id] for engine in replica.engines)
            return each.has_gpus, replica.state is State.READY, value

        return sorted(newest_first, key=cost)

    @property
    def idle(self) -> list[ReplicaSupervisor]:
        return [each for each in self.controller.supervisors if each.idle and not each.retiring]

    def may_yield(self, now: float) -> bool:
        unused = not self.busy and now - self.used_at >= self.wake_s
        return self.awake_at <= now and (unused or now - self.awake_at >= _TURN * self.wake_s)


# A replica that might give up its GPUs, and its model.
_Rival = tuple[_ScaledModel, ReplicaSupervisor]


class Scaling:
    def __init__(self, ledger: GpuLedger, pools: Pools) -> None:
        self._ledger, self._pools, self._restart = ledger, pools, pools.restart_now
        self._models: list[_ScaledModel] = []
        self._others: list[ModelController] = []  # The models of a fixed size.

    def follow(
        self, controllers: Iterable[ModelController], now: float, *, inherited: bool
    ) -> None:
        """A model that an earlier core had stopped is `inherited`, and stays stopped."""
        known = {model.controller: model for model in self._models}
        self._models, self._others = [], []
        for each in controllers:
            if not (each.model.idles or each.model.range):
                self._others.append(each)
                continue
            new = not (inherited and each.model.idle_action == "stop")
            model = known.get(each) or _ScaledModel(each, now, Autoscaler(0, 0, now), new=new)
            self._models.append(model)
            autoscaler, stated = model.autoscaler, each.model.range
            autoscaler.least, autoscaler.most = (stated.min, stated.max) if stated else (0, 0)
            autoscaler.shrink_after_s = stated.shrink_after_s if stated else None

    def observe(self, demands: Mapping[str, Demand], now: float) -> None:
        """Take note of what each model's load wants. A `step` should follow."""
        for model in self._models:
            if demand := demands.get(model.controller.model.name):
                supervisors = model.controller.supervisors
                listed = sum(
                    each.replica.state is State.READY
                    for each in supervisors
                    if not (each.replica.launched or each.replica.prefills)
                )
                model.autoscaler.start_s = start_s_of(supervisors)
                model.autoscaler.observe(max(0.0, demand.need - listed), now)
                model.cache_values = demand.cache_values

    def limit_of(self, name: str) -> str | None:
        """Say what keeps a model with a range from the replicas that its load wants."""
        for model in self._models:
            autoscaler = model.autoscaler
            if model.controller.model.name != name or not autoscaler.most:
                continue
            if autoscaler.lacking and model.steady:
                return "It keeps its size while it is paused or has weights that a trainer sent."
            if model.lacks_gpus:
                return "It finds no GPUs for more replicas, and no other model can spare any."
            if autoscaler.lacking and model.controller.all_idle and not model.asked_for:
                return "That load has ended, so it is idle until its next request."
            drained = [each.replica.id for each in model.scaled if each.desired is Desired.STOP]
            if autoscaler.lacking and drained and len(model.scaled) >= autoscaler.most:
                return f"Drained replicas count towards `replicas.max`: {', '.join(drained)}."
            if autoscaler.need > autoscaler.most:
                return f"`replicas.max` allows {autoscaler.most}."
        return None

    def has_work(self) -> bool:
        return bool(self._models) or self.needs_polling()

    def needs_polling(self) -> bool:
        """Nobody announces the first request of an idle model, or the end of its last one."""
        controllers = (*self._others, *(model.controller for model in self._models))
        return any(it.model.idles or any(e.idle for e in it.supervisors) for it in controllers)

    def step(self, now: float, *, only_if_used: bool = False) -> None:
        """With `only_if_used` nothing but time and requests has changed, so most can be skipped."""
        models = [it for it in self._models if not (only_if_used and it.at_rest) or it.asked_for]
        for model in models:
            self._observe(model, now)
            model.autoscaler.count = len(model.running)
            self._shrink(model, now)
        claimed: set[str] = set()  # The GPUs that someone waits for, which later claims must leave.
        for controller in self._others:
            self._find_gpus_for(controller, claimed, now)
        for model in models:
            self._find_gpus_for(model.controller, claimed, now)
        for model in sorted(models, key=lambda model: model.wanted_at):
            first = min(model.idle, key=_cost_of_waking, default=None)
            waits = model.wanted_at <= now and first is not None
            model.controller.starved = bool(waits and first and self._is_starved(first, now))
            if waits and first and self._claim(first, claimed, now):
                model.wanted_at, model.waking_since, model.awake_at = inf, now, inf
                model.controller.waking = True
        self._grow(models, claimed, now)
        for model in models:
            self._fill(model, claimed, now)
            down = all(map(self._has_given_up_gpus, model.controller.supervisors))
            model.at_rest = down and not model.controller.starved
            model.controller.announce()

    def _observe(self, model: _ScaledModel, now: float) -> None:
        controller, observer = model.controller, model.controller.context.observer
        supervisors, asked = controller.supervisors, model.asked_for
        progress = sum(observer.progress(each.replica) for each in supervisors)
        model.busy = asked or any(observer.in_flight(each.replica) for each in supervisors)
        if model.busy or progress != model.progress or model.awake_at > now or model.pinned:
            model.used_at, model.progress = now, progress
        if model.awake_at > now and not any(each.converging for each in supervisors):
            # A first start takes far longer than waking from a sleep will.
            first_start = model.new and controller.model.idle_action == "sleep"
            model.wake_s = max(0 if first_start else now - model.waking_since, _LEAST_WAKE_S)
            model.awake_at, model.new, controller.waking = now, False, False
        after_s = controller.model.idle.after_s or model.autoscaler.keep_s
        unused = controller.model.idles and now - model.used_at >= after_s
        for each in model.awake if controller.model.idles else ():
            engine = each.engine
            if engine.halted_by == "idle" and engine.fault:
                # It failed to wake. One that someone else runs keeps trying, and is not ready.
                if each.replica.launched and not each.leaving:
                    self._restart(each)
            elif engine.observed is Observed.ASLEEP and not (engine.halted_by or model.pinned):
                self._go_idle(model, each)  # Someone has put it to sleep directly.
            elif unused and each.replica.state is not State.STARTING:
                self._go_idle(model, each)
        for each in supervisors:
            if each.desired is Desired.IDLE and controller.model.idles:
                self._free_gpus(controller, each)
        waits = asked and controller.all_idle and controller.model.idles
        model.wanted_at = min(model.wanted_at, now) if waits else inf

    def _shrink(self, model: _ScaledModel, now: float) -> None:
        autoscaler = model.autoscaler
        if model.controller.model.idles:
            self._keep_one_to_wake(model)
        if model.steady:
            return
        for each in model.running:
            if not each.has_gpus and autoscaler.count > max(autoscaler.least, 1):
                self._shed(model, each, "finds no GPUs", now)
        if autoscaler.count and autoscaler.should_shrink(now):
            self._shed(model, model.cheapest_first()[0], "is not needed", now)

    def _keep_one_to_wake(self, model: _ScaledModel) -> None:
        """A stopped replica is needed only while no other could serve. A drained one cannot."""
        scaled = model.scaled
        stopped = [each for each in scaled if each.desired is Desired.SCALE_TO_ZERO]
        has_other = any(each.wanted for each in scaled)
        for each in stopped if has_other else stopped[1:]:
            self._remove(model, each)
        if not (stopped or has_other) and 0 < len(scaled) < model.autoscaler.most:
            self._pools.add_replica(model.controller.model.name)

    def _shed(
        self, model: _ScaledModel, supervisor: ReplicaSupervisor, why: str, now: float
    ) -> None:
        """Take one replica from a model that keeps others."""
        name = model.controller.model.name
        _log.info("Replica %s %s, so %s shrinks.", supervisor.replica.id, why, name)
        model.autoscaler.shrank(now)
        if model.controller.model.idle_action == "sleep" and supervisor.replica.state.up:
            self._go_idle(model, supervisor)
        else:
            self._remove(model, supervisor)

    def _remove(self, model: _ScaledModel, supervisor: ReplicaSupervisor) -> None:
        supervisor.retire()
        # This may be running within the fleet's own step, which would not hear of it at once.
        asyncio.get_running_loop().call_soon(model.controller.context.changes.notify)

    def _grow(self, models: list[_ScaledModel], claimed: set[str], now: float) -> None:
        """Give out the free GPUs one replica at a time, each to the model that needs it most."""
        for model in models:
            model.autoscaler.count, model.lacks_gpus = len(model.running), False
        able = {it.autoscaler: it for it in models if it.autoscaler.lacking and not it.steady}
        while needy := by_need(able):
            autoscaler, model = needy[0], able[needy[0]]
            idles = model.controller.model.idles
            if (autoscaler.count or not idles) and self._add_one(model, claimed, now):
                autoscaler.grew(now)
            else:
                del able[autoscaler]

    def _add_one(self, model: _ScaledModel, claimed: set[str], now: float) -> bool:
        """Wake or start a further replica, or else have other models make room for it."""
        name, autoscaler, scaled = model.controller.model.name, model.autoscaler, model.scaled
        idle = sorted((each for each in scaled if each.idle), key=_cost_of_waking)
        if any(self._begin_waking(each, claimed) for each in idle):
            return True
        leaving = sum(it.retiring and it.replica.launched for it in model.controller.supervisors)
        if len(scaled) + leaving < autoscaler.most:
            need = self._pools.need_of(name)
            if self._ledger.fit(need.besides(claimed)) is not None:
                wanted = autoscaler.count + autoscaler.lacking
                _log.info("%s should have %s, so it grows.", name, some(wanted, "replica"))
                return self._begin_waking(self._pools.add_replica(name), claimed)
        elif idle:
            need = _need_of(idle[0])
        else:
            return False  # Some are still draining, or the operator has drained them.
        pressure = autoscaler.pressure(autoscaler.count)
        model.lacks_gpus = not self._make_room(name, need, pressure, claimed, now)
        return False

    def _go_idle(self, model: _ScaledModel, supervisor: ReplicaSupervisor) -> None:
        if supervisor.wanted and not supervisor.idle:
            _log.info("Replica %s is idle, and gives up its GPUs.", supervisor.replica.id)
            supervisor.go_idle()
            model.controller.announce()  # First, so that the model is never seen as not ready.
            supervisor.refresh_state()

    def _free_gpus(self, controller: ModelController, supervisor: ReplicaSupervisor) -> None:
        """An idle replica frees them by sleeping or, if it cannot or is not to, by stopping."""
        engine, replica = supervisor.engine, supervisor.replica
        if engine.busy:
            return
        if engine.observed is Observed.ASLEEP:
            self._ledger.release(supervisor)
        elif replica.launched and not controller.context.observer.in_flight(replica):
            cannot_sleep = engine.fault or replica.state is State.FAILED
            if cannot_sleep or controller.model.idle_action == "stop":
                supervisor.scale_to_zero()

    def _has_given_up_gpus(self, supervisor: ReplicaSupervisor) -> bool:
        asleep = supervisor.idle and supervisor.engine.observed is Observed.ASLEEP
        down = asleep or supervisor.replica.state is State.STOPPED
        return down and not self._ledger.held(supervisor)

    def _find_gpus_for(self, controller: ModelController, claimed: set[str], now: float) -> None:
        """For replicas that are to run now: new ones, and those of a model that idles no more."""
        for each in controller.supervisors:
            if not each.idle:
                if each.wanted and not (each.has_gpus or each.retiring):
                    self._make_room(each.replica.model, each.need, inf, claimed, now)
            elif not (controller.model.idles or controller.desired.orders.rest):
                self._claim(each, claimed, now)

    def _fill(self, model: _ScaledModel, claimed: set[str], now: float) -> None:
        """A model that is in use gets the replicas of its fixed pools wherever GPUs are free."""
        first = model.new and model.awake_at == 0 and not model.awake
        in_use = model.awake and (model.busy or model.awake_at > now)
        if (first or in_use) and model.controller.desired.orders.rest != "asleep":
            scaled = () if first else model.scaled
            for each in (each for each in model.idle if each not in scaled):
                if not (first and each.wanted) and self._begin_waking(each, claimed) and first:
                    model.waking_since, model.awake_at = now, inf
        model.awake_at = model.awake_at or now

    def _claim(self, supervisor: ReplicaSupervisor, claimed: set[str], now: float) -> bool:
        """Wake the replica, or have others make room for it. Returns whether it is waking."""
        if self._begin_waking(supervisor, claimed):
            return True
        if _is_going_down(supervisor):
            return False
        need = _need_of(supervisor)
        if (
            not self._make_room(supervisor.replica.model, need, inf, claimed, now)
            and supervisor.wanted
        ):
            idling = (it.controller for it in self._models if it.controller.model.idles)
            may_yield = [each for controller in idling for each in controller.supervisors]
            if self._ledger.fit(need, without=may_yield) is None:
                supervisor.scale_to_zero()  # Once stopped, it can start on other GPUs.
        return False

    def _is_starved(self, supervisor: ReplicaSupervisor, now: float) -> bool:
        """Whether it would find no GPUs even if every model that may yield them did."""
        if self._ledger.fit(supervisor.need, without=[supervisor]) is not None:
            return False
        yielding = [each for _, each in self._spare(supervisor.replica.model, inf, now)]
        yielding += [
            each
            for model in self._models
            for each in model.controller.supervisors
            if each.idle
            or each.retiring
            or (model.controller.model.idles and (not model.pinned or model.controller.wake_holds))
        ]
        return self._ledger.fit(supervisor.need, without=yielding) is None

    def _make_room(
        self, name: str, need: Need, pressure: float, claimed: set[str], now: float
    ) -> bool:
        """Claim GPUs, and have the models on them yield. Returns False if none can become free."""
        need = need.besides(claimed)
        rivals: dict[ReplicaSupervisor, _ScaledModel] = {}
        more = self._rivals(name, pressure, now)
        while (gpus := self._ledger.fit(need, without=rivals)) is None:
            if (rival := next(more, None)) is None:
                return False
            rivals[rival[1]] = rival[0]
        claimed.update(gpus)
        for each, model in rivals.items():
            if each.idle or each.retiring or set(gpus).isdisjoint(self._ledger.held(each)):
                continue
            autoscaler = model.autoscaler
            if autoscaler.count > max(autoscaler.least, 1) and each in model.running:
                self._shed(model, each, f"gives its GPUs to {name}", now)
            elif model.may_yield(now) and model.controller.model.idles:
                self._go_idle(model, each)
        return True

    def _rivals(self, name: str, pressure: float, now: float) -> Iterator[_Rival]:
        """Yield the replicas whose GPUs a model may have, starting with the least missed."""
        holders = [
            (model, each)
            for model in self._models
            for each in model.controller.supervisors
            if self._ledger.held(each)
        ]
        yield from ((model, each) for model, each in holders if each.retiring)
        holders = [(model, each) for model, each in holders if each.replica.model != name]
        yield from ((model, each) for model, each in holders if each.idle)
        idling = [it for it in holders if it[0].controller.model.idles and not it[0].pinned]
        idling.sort(key=lambda it: (not it[0].may_yield(now), it[0].used_at))
        if pressure == inf:
            yield from self._spare(name, pressure, now)
            yield from idling
        else:
            yield from (it for it in idling if now - it[0].used_at >= it[0].autoscaler.keep_s)
            yield from self._spare(name, pressure, now)

    def _spare(self, name: str, pressure: float, now: float) -> Iterator[_Rival]:
        """Yield the replicas above other models' minimums that should make way for this one."""
        others = {
            it.autoscaler: it
            for it in self._models
            if it.autoscaler.count and it.controller.model.name != name and not it.steady
        }
        cheapest: dict[Autoscaler, Iterator[ReplicaSupervisor]] = {}
        for donor in donors(pressure, others, now):
            if donor not in cheapest:
                cheapest[donor] = iter(others[donor].cheapest_first())
            if each := next(cheapest[donor], None):
                yield others[donor], each

    def _begin_waking(self, supervisor: ReplicaSupervisor, claimed: set[str]) -> bool:
        if _is_going_down(supervisor):
            return False
        if self._ledger.take(supervisor, _need_of(supervisor).besides(claimed)) is None:
            return False
        _log.info("Waking replica %s.", supervisor.replica.id)
        supervisor.wake()
        if supervisor.replica.state is State.STOPPED:
            self._restart(supervisor)
        return True


def _is_going_down(supervisor: ReplicaSupervisor) -> bool:
    """It must finish giving up its GPUs before it may claim them again."""
    engine, replica = supervisor.engine, supervisor.replica
    still_awake = supervisor.wanted and engine.observed is not Observed.ASLEEP
    stuck = not replica.launched and (engine.fault or replica.state is State.FAILED)
    return supervisor.leaving or engine.busy or (still_awake and not stuck)


def _cost_of_waking(supervisor: ReplicaSupervisor) -> tuple[bool, bool, bool]:
    """Decoders come first, since they can serve alone, and a sleep ends sooner than a start."""
    replica = supervisor.replica
    return replica.prefills, replica.state is State.FAILED, not supervisor.wanted


def _need_of(supervisor: ReplicaSupervisor) -> Need:
    """A sleeping engine can wake only on the GPUs that it started on."""
    need = supervisor.need
    return Need(need.amount, supervisor.replica.gpus) if supervisor.wanted else need
