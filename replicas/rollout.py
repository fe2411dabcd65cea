"""One pool's replicas, and the steps that bring them in line with its plan."""

import logging
import re
from collections import Counter
from itertools import count
from time import time

from prefixgate.replicas.adoption import Survivor
from prefixgate.replicas.discovery.sources import Sources
from prefixgate.replicas.launched import LaunchedOwner
from prefixgate.replicas.listed import ListedOwner
from prefixgate.replicas.owner import PARKED, Owner
from prefixgate.replicas.plan import Plan
from prefixgate.replicas.process.launch import Launch
from prefixgate.replicas.replica import Pool, Replica, State
from prefixgate.replicas.writer import Context, ReplicaWriter

_log = logging.getLogger(__name__)


class Rollout:
    def __init__(self, pool: Pool, context: Context, replicas: dict[str, Replica]) -> None:
        self.pool, self.name = pool, pool.model
        self.owners: list[Owner] = []
        self.ever_ready = False
        self.sources = Sources(context, self._list)
        self._context = context
        self._api_key: str | None = None  # Of the replicas that someone else runs.
        self._replicas = replicas  # The whole fleet's, by id.
        self._target: Launch | None = None
        self._rejected = ""  # Why the target failed to start, if so: it is not rolled any further.
        self._last_ready: Replica | None = None
        # Ids are used again, which bounds the metrics' labels; the generation tells holders apart.
        self._last_generation: dict[str, int] = {}

    def adopt(self, survivor: Survivor) -> None:
        """Call before `follow`, which counts it in, and rolls it if its settings are old."""
        replica = Replica(survivor.state.id, self.name, "", None, True, problem="It is starting.")
        replica.prefills = self.pool.prefills
        self._join(LaunchedOwner(ReplicaWriter(replica, self._changed), self._context, survivor))

    def follow(self, plan: Plan | None) -> None:
        """Add replicas and mark those that must go. `step` does the rest. None: the model goes."""
        target = plan.launch if plan else None
        if target != self._target:
            self._target, self._rejected = target, ""
        self._scale(plan.count if plan else 0, parked=bool(plan and plan.model.idles))
        self._api_key = plan.model.api_key if plan else None
        self.sources.follow(plan.model if plan else None)
        self._list()

    def _scale(self, wanted: int, *, parked: bool) -> None:
        """`parked`: new ones start only once they have been given GPUs."""
        launched = sorted(
            self.launched(), key=lambda o: (self._will_roll(o), o.replica.state is not State.READY)
        )
        for owner in launched[wanted:]:
            owner.retiring = True
        for _ in range(wanted - len(launched)):
            assert self._target is not None
            writer = self._new_writer(url="", launched=True)
            if parked or self._context.courses[self.name].orders.rest == "asleep":
                writer.replica.state, writer.replica.problem = State.STOPPED, PARKED
            self._join(LaunchedOwner(writer, self._context, self._target))

    def _list(self) -> None:
        """Follow the replicas that someone else runs, whichever source names them."""
        found = self.sources.found
        listed = {(o.replica.url, o.pod): o for o in self._staying() if isinstance(o, ListedOwner)}
        for url, pod in found.items():
            if (url, pod) not in listed:
                writer = self._new_writer(url, api_key=self._api_key)
                self._join(ListedOwner(writer, self._context, pod))
                if pod:
                    _log.info("Replica %s is the pod %s.", writer.replica.id, pod.name)
        for key, owner in listed.items():
            if key in found.items():
                owner.writer.update(api_key=self._api_key)
            else:
                owner.retiring = True
        self._context.changes.notify()

    def _new_writer(
        self, url: str, *, launched: bool = False, api_key: str | None = None
    ) -> ReplicaWriter:
        stem = id_stem(*self.pool)
        name = next(name for n in count() if (name := f"{stem}-{n}") not in self._replicas)
        replica = Replica(name, self.name, url, api_key, launched, problem="It is starting.")
        replica.prefills = self.pool.prefills
        replica.generation = self._last_generation.pop(name, -1) + 1
        replica.emptied_at = time() if launched else None
        return ReplicaWriter(replica, self._changed)

    def _join(self, owner: Owner) -> None:
        self.owners.append(owner)
        self._replicas[owner.replica.id] = owner.replica
        self._changed(owner.replica)

    def _changed(self, replica: Replica) -> None:
        """Settle who is routable before anyone hears of the change."""
        self._bar_strangers()
        self.ever_ready |= replica.state.up
        if ready := self.ready():
            # Without prefill replicas the decoders serve alone, so none is tried as the last.
            self._last_ready = None if self.pool.prefills else ready[0].replica
        if self._context.courses[self.name].orders.serial:  # It may be back with other weights.
            self._last_ready = None
        changed = [replica]
        for each, barred in ((owner.replica, owner.writer.barred) for owner in self.owners):
            last = each is self._last_ready and not each.launched and each.state is State.FAILED
            routable = each.state is State.READY or (last and not barred)
            if each.routable != routable and each is not replica:
                changed.append(each)
            each.routable = routable
        for each in changed:
            self._context.observer.replica_changed(each)
        self._context.changes.notify()

    def _bar_strangers(self) -> None:
        """The model's own name decides. If no replica lists it, the name that most list does."""
        names = {owner: _name_at(owner.replica) for owner in self._staying()}
        counts = Counter(filter(None, names.values()))
        right = (
            self.name if self.name in counts else max(counts, key=counts.__getitem__, default="")
        )
        for owner, name in names.items():
            owner.writer.barred = name not in (None, right) and not owner.replica.launched
        for owner, name in names.items():
            if owner.writer.barred and (
                owner.replica.state.up or owner.replica.state is State.STARTING
            ):
                owner.writer.take_out(f"serves {name!r}, while the model's others serve {right!r}")

    def _staying(self) -> list[Owner]:
        return [owner for owner in self.owners if not owner.retiring]

    def launched(self) -> list[LaunchedOwner]:
        return [owner for owner in self._staying() if isinstance(owner, LaunchedOwner)]

    def ready(self) -> list[Owner]:
        return [owner for owner in self.owners if owner.replica.state is State.READY]

    def restart(self, owner: Owner) -> None:
        if isinstance(owner, LaunchedOwner) and self._target:
            owner.launch = self._target
        owner.restart()

    def hopeless(self) -> str | None:
        """The explanation, if nothing has ever served and every launch has failed twice."""
        launched = [] if self.pool.prefills else self.launched()
        if self.ever_ready or not launched or any(owner.failures < 2 for owner in launched):
            return None
        return f"No replica of {self.name} could start. {launched[0].explanation}"

    def step(self) -> None:
        """Take whichever steps are safe now. Called after every change, so none has to wait."""
        for owner in [owner for owner in self.owners if owner.retiring]:
            self._retire(owner)
        if self._target:
            self._fall_back(self._target)
            self._roll(self._target)

    def _retire(self, owner: Owner) -> None:
        if owner.replica.state is State.STOPPED:
            self.owners.remove(owner)
            del self._replicas[owner.replica.id]
            self._last_generation[owner.replica.id] = owner.replica.generation
            owner.leave()
            self._context.observer.replica_removed(owner.replica)
            self._context.changes.notify()
        elif not self._is_covering(owner) or not self._expects_another():
            owner.drain()

    def _will_roll(self, owner: Owner) -> bool:
        stale = isinstance(owner, LaunchedOwner) and owner.launch != self._target
        return stale and not (owner.retiring or self._rejected)

    def _is_covering(self, owner: Owner) -> bool:
        """It is the only ready replica that is not about to go down."""
        return [o for o in self.ready() if o.wanted and not self._will_roll(o)] == [owner]

    def _expects_another(self) -> bool:
        return self.sources.pending or any(map(_will_serve, self._staying()))

    @property
    def problem(self) -> str | None:
        """Why the replicas do not run as the settings say."""
        if self._rejected and any(owner.launch != self._target for owner in self.launched()):
            return (
                f"{self.pool} did not start with its new settings, and runs with the old ones. "
                f"{self._rejected}"
            )
        return None

    def _fall_back(self, target: Launch) -> None:
        """Put a replica that cannot start with new settings back on those that worked."""
        launched = self.launched()
        for owner in launched:
            proven = owner.proven or next((o.proven for o in launched if o.proven), None)
            if (
                owner.wanted
                and owner.failed == owner.launch == target
                and proven not in (None, target)
            ):
                _log.warning(
                    "Replica %s did not start with the new settings of %s. It goes back to the "
                    "old ones, and no other replica is changed.",
                    owner.replica.id,
                    self.name,
                )
                assert proven is not None
                self._rejected, owner.launch = (
                    f"{owner.replica.id}: {owner.replica.problem}",
                    proven,
                )
                owner.restart()

    def _roll(self, target: Launch) -> None:
        launched = [owner for owner in self.launched() if owner.wanted]
        stale = [owner for owner in launched if owner.launch != target]
        if self._rejected or not stale or self._context.courses[self.name].orders.rest:
            return
        owner = min(stale, key=lambda owner: owner.replica.state is State.READY)
        fresh = [owner for owner in launched if owner.launch == target]
        unsettled = any(_is_coming(each) or each.replica.state is State.FAILED for each in fresh)
        if unsettled and owner.proven:  # One that never served has nothing to lose by going now.
            return
        _log.info("Restarting replica %s with the new settings of %s.", owner.replica.id, self.name)
        self.restart(owner)


def id_stem(model: str, prefills: bool = False) -> str:
    short = model.rstrip("/").rpartition("/")[2].lower()
    stem = re.sub(r"[^a-z0-9._]+", "-", short).strip("-.")[:48] or "replica"
    return f"{stem}-prefill" if prefills else stem


def _is_coming(owner: Owner) -> bool:
    """Worth waiting for. A new replica without GPUs is not: it may be waiting for ours."""
    blocked = isinstance(owner, LaunchedOwner) and not owner.has_gpus and not owner.proven
    return owner.coming and not blocked


def _will_serve(owner: Owner) -> bool:
    """One that has served comes back, if need be with its old settings. One that has no GPUs may
    be waiting for those of the very replica that covers for it."""
    if not isinstance(owner, LaunchedOwner):
        return owner.on_its_way
    return owner.has_gpus and (owner.on_its_way or (owner.wanted and owner.proven is not None))


def _name_at(replica: Replica) -> str | None:
    """What it calls the model. None if it has not said."""
    names = [str(entry["id"]) for entry in replica.served if not entry.get("parent")]
    return replica.model if replica.model in names else next(iter(names), None)
