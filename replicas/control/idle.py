"""Models that give up their GPUs while they are unused, and take turns at them.

The model that has waited longest claims GPUs first. The least recently used model in its way
yields them: at once if it is out of use, and otherwise when it has had a turn that was worth the
cost of waking it. This only decides. Each replica's supervisor puts its engine to sleep or wakes
it.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf

from prefixgate.replicas.control.controller import ModelController
from prefixgate.replicas.control.engine import Observed
from prefixgate.replicas.launch.gpus import GpuLedger, Need
from prefixgate.replicas.replica import State
from prefixgate.replicas.supervisor import Desired, ReplicaSupervisor

_log = logging.getLogger(__name__)

_TURN = 4  # Times what waking took, so that taking turns costs about a fifth of the time.
_LEAST_WAKE_S = 0.25


@dataclass(slots=True, eq=False)
class _IdleModel:
    """What is known of the use of a model that has `idle` in its settings."""

    controller: ModelController
    used_at: float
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
        precious = controller.model.idle.action == "stop" and not desired.restorable
        in_use = desired.orders.rest or desired.updating or desired.in_operation
        return bool(in_use or controller.wake_holds or precious)

    @property
    def awake(self) -> list[ReplicaSupervisor]:
        return [each for each in self.controller.supervisors if each.wanted and not each.idle]

    @property
    def idle(self) -> list[ReplicaSupervisor]:
        return [each for each in self.controller.supervisors if each.idle and not each.retiring]

    def may_yield(self, now: float) -> bool:
        unused = not self.busy and now - self.used_at >= self.wake_s
        return self.awake_at <= now and (unused or now - self.awake_at >= _TURN * self.wake_s)


class IdleScheduler:
    def __init__(self, ledger: GpuLedger, restart: Callable[[ReplicaSupervisor], None]) -> None:
        self._ledger, self._restart = ledger, restart
        self._models: list[_IdleModel] = []
        self._others: list[ModelController] = []  # The models that never idle.

    def follow(
        self, controllers: Iterable[ModelController], now: float, *, inherited: bool
    ) -> None:
        """A model that an earlier core had stopped is `inherited`, and stays stopped."""
        known = {model.controller: model for model in self._models}
        self._models, self._others = [], []
        for each in controllers:
            if each.model.idles:
                new = not (inherited and each.model.idle.action == "stop")
                self._models.append(known.get(each) or _IdleModel(each, now, new=new))
            else:
                self._others.append(each)

    def has_work(self) -> bool:
        left_idle = (each.idle for controller in self._others for each in controller.supervisors)
        return bool(self._models) or any(left_idle)

    def step(self, now: float, *, only_if_used: bool = False) -> None:
        """With `only_if_used` nothing but time and requests has changed, so most can be skipped."""
        models = [it for it in self._models if not (only_if_used and it.at_rest) or it.asked_for]
        for model in models:
            self._observe(model, now)
        claimed: set[str] = set()  # The GPUs that someone waits for, which later claims must leave.
        for controller in self._others:
            self._find_gpus_for(controller, claimed, now)
        for model in models:
            self._find_gpus_for(model.controller, claimed, now)
        for model in sorted(models, key=lambda model: model.wanted_at):
            first = min(model.idle, key=_cost_of_waking, default=None)
            waits = model.wanted_at <= now and first is not None
            model.controller.starved = bool(waits and first and self._is_starved(first))
            if waits and first and self._claim(first, claimed, now):
                model.wanted_at, model.waking_since, model.awake_at = inf, now, inf
                model.controller.waking = True
        for model in models:
            self._fill(model, claimed, now)
            down = all(map(self._has_given_up_gpus, model.controller.supervisors))
            model.at_rest = down and not model.controller.starved
            model.controller.announce()

    def _observe(self, model: _IdleModel, now: float) -> None:
        controller, observer = model.controller, model.controller.context.observer
        supervisors, asked = controller.supervisors, model.asked_for
        progress = sum(observer.progress(each.replica) for each in supervisors)
        model.busy = asked or any(observer.in_flight(each.replica) for each in supervisors)
        if model.busy or progress != model.progress or model.awake_at > now or model.pinned:
            model.used_at, model.progress = now, progress
        if model.awake_at > now and not any(each.converging for each in supervisors):
            # A first start takes far longer than waking from a sleep will.
            first_start = model.new and controller.model.idle.action == "sleep"
            model.wake_s = max(0 if first_start else now - model.waking_since, _LEAST_WAKE_S)
            model.awake_at, model.new, controller.waking = now, False, False
        unused = now - model.used_at >= (controller.model.idle.after_s or inf)
        for each in model.awake:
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
            if each.desired is Desired.IDLE:
                self._free_gpus(controller, each)
        model.wanted_at = min(model.wanted_at, now) if asked and controller.all_idle else inf

    def _go_idle(self, model: _IdleModel, supervisor: ReplicaSupervisor) -> None:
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
            if cannot_sleep or controller.model.idle.action == "stop":
                supervisor.scale_to_zero()

    def _has_given_up_gpus(self, supervisor: ReplicaSupervisor) -> bool:
        asleep = supervisor.idle and supervisor.engine.observed is Observed.ASLEEP
        down = asleep or supervisor.replica.state is State.STOPPED
        return down and not self._ledger.held(supervisor)

    def _find_gpus_for(self, controller: ModelController, claimed: set[str], now: float) -> None:
        """For replicas that are to run now: new ones, and those of a model that idles no more."""
        for each in controller.supervisors:
            if not each.idle:
                if each.wanted and not each.has_gpus:
                    self._make_room(each, each.need, claimed, now)
            elif not (controller.model.idles or controller.desired.orders.rest):
                self._claim(each, claimed, now)

    def _fill(self, model: _IdleModel, claimed: set[str], now: float) -> None:
        """A model that is in use gets its other replicas wherever GPUs are free."""
        first = model.new and model.awake_at == 0 and not model.awake
        in_use = model.awake and (model.busy or model.awake_at > now)
        if (first or in_use) and model.controller.desired.orders.rest != "asleep":
            for each in model.idle:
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
        if not self._make_room(supervisor, need, claimed, now) and supervisor.wanted:
            may_yield = [each for model in self._models for each in model.controller.supervisors]
            if self._ledger.fit(need, without=may_yield) is None:
                supervisor.scale_to_zero()  # Once stopped, it can start on other GPUs.
        return False

    def _is_starved(self, supervisor: ReplicaSupervisor) -> bool:
        """Whether it would find no GPUs even if every model that may yield them did."""
        yielding = [
            each
            for model in self._models
            for each in model.controller.supervisors
            if each.idle or not model.pinned or model.controller.wake_holds
        ]
        return self._ledger.fit(supervisor.need, without=yielding) is None

    def _make_room(
        self, supervisor: ReplicaSupervisor, need: Need, claimed: set[str], now: float
    ) -> bool:
        """Claim GPUs, and have the models on them yield. Returns False if none can become free."""
        need = need.besides(claimed)
        rivals = [
            (model, each)
            for model in self._models
            for each in model.controller.supervisors
            if self._ledger.held(each) and each.replica.model != supervisor.replica.model
            if each.idle or not model.pinned
        ]
        rivals.sort(key=lambda it: (not it[1].idle, not it[0].may_yield(now), it[0].used_at))
        for count in range(len(rivals) + 1):
            gpus = self._ledger.fit(need, without=[each for _, each in rivals[:count]])
            if gpus is not None:
                claimed.update(gpus)
                for model, each in rivals[:count]:
                    if model.may_yield(now) and not set(gpus).isdisjoint(self._ledger.held(each)):
                        self._go_idle(model, each)
                return True
        return False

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
