"""Takes the relays' messages and the fleet's news, and decides. It does no I/O."""

import logging
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

from prefixgate.config.settings import Settings
from prefixgate.gateway.core.failures import Quarantine
from prefixgate.gateway.core.limits import accounts_for
from prefixgate.gateway.core.model_pool import ModelPool, refuse
from prefixgate.gateway.core.peer import RelayPeer, Ticket
from prefixgate.gateway.errors import ApiError, model_removed
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.messages import ResponseOwner
from prefixgate.replicas.replica import AbandonCause, Engine, Pool, Replica
from prefixgate.routing.messages import CacheEvent, EngineLoad
from prefixgate.routing.scheduler import Scheduler

_MAX_RESPONSES = 200_000  # Beyond them, each replica and each usage file is asked.

_log = logging.getLogger(__name__)

_SHARED = (
    "The replicas of %s have load that this gateway did not send. If it comes from other gateways, "
    "joining them with `cluster` would give more hits and more capacity."
)
_REJOIN_S = 2.0  # A relay that has lost its link has told of its open requests by then.

# The budget is for retrying error replies. Only a retry that fails again spends it, so one bad
# replica cannot use it up, while requests that fail everywhere soon stop being multiplied.
_RETRY_BUDGET = 20.0
_EARNED_PER_SUCCESS = 0.1


class StoredResponses:
    """Which replica holds each stored response, and for which tenant."""

    def __init__(self) -> None:
        self._holders: OrderedDict[str, ResponseOwner] = OrderedDict()

    def record(self, response: str, holder: ResponseOwner) -> None:
        self._holders[response] = holder
        if len(self._holders) > _MAX_RESPONSES:
            self._holders.popitem(last=False)

    def holder(self, response: str) -> ResponseOwner | None:
        return self._holders.get(response)


class Core:
    """Also the fleet's `Observer`."""

    def __init__(
        self, settings: Settings, clock: Callable[[], float], wake_at: Callable[[float], None]
    ) -> None:
        """`wake_at` asks for a call of `start_due` at that time. Raises SettingsError."""
        self.settings = settings
        self.peers: set[RelayPeer] = set()  # Those that have been welcomed.
        self.quarantine = Quarantine()
        self.stored = StoredResponses()
        self.retry_budget = _RETRY_BUDGET
        self.trusted: set[str] = set()  # The replicas whose last request succeeded.
        self.given_up: deque[tuple[str, int]] = deque(maxlen=1024)  # Lives that we ended.
        self._clock, self._wake_at = clock, wake_at
        self._accounts = accounts_for(settings.server.api_keys, {})
        self._progress: Counter[str] = Counter()
        self._unsure_until = 0.0
        self._advised = settings.cluster is not None
        self._handlers: dict[type, Callable[[RelayPeer, Any, float], None]] = {
            m.Admit: self._admit,
            m.Submit: self._submit,
            m.FirstToken: self._first_token,
            m.Done: self._done,
            m.Heartbeat: self._heartbeat,
            m.ResponseStored: lambda _, told, now: self.stored.record(told.response, told.holder),
        }
        self.models = self.prepare(settings)  # Retired ones too, until their last replica has gone.

    def prepare(self, settings: Settings) -> dict[str, ModelPool]:
        """Raises SettingsError if a policy cannot start. Changes nothing."""
        return {
            model.name: ModelPool(model, settings.routing_for(model), self._wake_at)
            for model in settings.models
        }

    def commit(self, settings: Settings, prepared: dict[str, ModelPool]) -> None:
        self.settings = settings
        self._accounts = accounts_for(settings.server.api_keys, self._accounts)
        old = self.models
        self.models = prepared | old  # In the settings' order.
        for name, model in old.items():
            if new := prepared.get(name):
                model.configure(new.model, new.routing, self._clock())
            else:
                model.retire()
                self._forget_if_empty(model)

    @property
    def serving(self) -> list[ModelPool]:
        return [model for model in self.models.values() if not model.retired]

    def replicas(self) -> Iterator[Replica]:
        for model in self.models.values():
            yield from model.replicas.values()

    def tickets_on(self, replica: Replica) -> set[Ticket]:
        return self.models[replica.model].running[replica.id]

    def welcome(self, peer: RelayPeer) -> None:
        self.peers.add(peer)
        for model in self.serving:
            peer.link.send(model.hold)
        peer.link.send(m.Welcome([*map(m.ReplicaView.of, self.replicas())]))

    def drop(self, peer: RelayPeer) -> None:
        """Its link has closed, which releases all that it held."""
        self.peers.discard(peer)
        if peer.tickets:
            self.expect_relays()
        # Those that wait go first, or they would be granted the room that the others leave.
        tickets = sorted(peer.tickets, key=lambda id_: peer.tickets[id_].lease is not None)
        for id_ in (*tickets, *peer.admitted):
            self._done(peer, m.Done(id_), self._clock())

    def expect_relays(self) -> None:
        """Requests may be running that it has not heard of, so no replica is idle for now."""
        self._unsure_until = self._clock() + _REJOIN_S

    def broadcast(self, message: m.Message) -> None:
        for peer in list(self.peers):
            peer.link.send(message)

    def handle(self, peer: RelayPeer, message: m.Message, now: float) -> None:
        self._handlers[type(message)](peer, message, now)

    def charge(self, charge: m.Charge, now: float) -> None:
        """Raises ApiError, and charges nothing, if it is refusable and the key has nothing left."""
        if account := self._accounts.get(charge.account):
            if charge.refusable:
                account.check_tokens(now)
            account.charge(charge.tokens, now)

    def key_names(self) -> set[str]:
        return {account.client.name for account in self._accounts.values()}

    def export(self) -> dict[str, bytes]:
        return {name: scheduler.export(self._clock()) for name, _, scheduler in self._pools()}

    def restore(self, indexes: dict[str, bytes]) -> None:
        """Takes over another core's index of the replicas that are known by now."""
        for name, model, scheduler in self._pools():
            if name in indexes:
                for engine, mark in scheduler.restore(indexes[name], self._clock()).items():
                    model.engines.by_id[engine].rewind.to(mark)

    def _pools(self) -> Iterator[tuple[str, ModelPool, Scheduler]]:
        for name, model in self.models.items():
            for scheduler in model.schedulers:
                yield str(Pool(name, scheduler is model.prefill)), model, scheduler

    def start_due(self, now: float) -> None:
        for model in self.models.values():
            model.start_due(now)

    def _admit(self, peer: RelayPeer, admit: m.Admit, now: float) -> None:
        if (account := self._accounts.get(admit.account)) is None:
            peer.link.send(m.Admitted(admit.id))
            return
        refusal = None
        try:
            if not admit.running:
                account.admit(now)
            account.open_requests += 1
            peer.admitted[admit.id] = account
        except ApiError as error:
            refusal = m.Refusal.of(error)
        peer.link.send(m.Admitted(admit.id, account.headers(now), refusal))

    def _submit(self, peer: RelayPeer, submit: m.Submit, now: float) -> None:
        ticket = Ticket(peer, submit)
        if (model := self.models.get(submit.model)) is None:
            refuse(ticket, model_removed(submit.model))
            return
        peer.tickets[submit.id] = ticket
        if submit.running_at is not None:
            model.adopt(ticket, now)
            return
        try:
            if submit.charge:
                self.charge(submit.charge, now)
            self.quarantine.check(submit.digest, now)
            model.submit(ticket, now)
        except ApiError as error:
            refuse(ticket, error)

    def _first_token(self, peer: RelayPeer, first: m.FirstToken, now: float) -> None:
        ticket = peer.tickets.get(first.id)
        if ticket and ticket.lease and (model := self.models.get(ticket.submit.model)):
            model.scheduler.first_token(ticket.lease, now)
            model.start_due(now)

    def _heartbeat(self, peer: RelayPeer, heartbeat: m.Heartbeat, now: float) -> None:
        for id_, tokens in heartbeat.output:
            ticket = peer.tickets.get(id_)
            if ticket and ticket.lease and (model := self.models.get(ticket.submit.model)):
                self._progress[ticket.replica] += 1
                model.scheduler.progress(ticket.lease, tokens, now)

    def _done(self, peer: RelayPeer, done: m.Done, now: float) -> None:
        if account := peer.admitted.pop(done.id, None):
            account.open_requests -= 1
        ticket = peer.tickets.pop(done.id, None)
        if ticket is None or (model := self.models.get(ticket.submit.model)) is None:
            return
        if ticket.lease and done.outcome and done.outcome.completed:
            self._progress[ticket.replica] += 1
            self.trusted.add(ticket.replica)
            self.retry_budget = min(self.retry_budget + _EARNED_PER_SUCCESS, _RETRY_BUDGET)
        model.finish(ticket, done.outcome, now)

    def replica_changed(self, replica: Replica) -> None:
        self.broadcast(
            m.ReplicaChanged(m.ReplicaView.of(replica))
        )  # First, since grants may follow.
        self.models[replica.model].replica_changed(replica, self._clock())

    def replica_removed(self, replica: Replica) -> None:
        model = self.models[replica.model]
        model.replica_removed(replica, self._clock())
        self.trusted.discard(replica.id)
        self.broadcast(m.ReplicaRemoved(replica.model, replica.id))
        self._forget_if_empty(model)

    def engine_load(self, engine: Engine, load: EngineLoad) -> None:
        model, now = self.models[engine.replica.model], self._clock()
        model.scheduler_of(engine.replica).engine_load(engine.id, load, now)
        if model.scheduler.shares_replicas and not self._advised:
            self._advised = True
            _log.warning(_SHARED, model.name)
        model.start_due(now)

    def cache_events(self, engine: Engine, events: list[CacheEvent]) -> None:
        model, now = self.models[engine.replica.model], self._clock()
        model.scheduler_of(engine.replica).cache_events(engine.id, events, now)
        model.start_due(now)

    def in_flight(self, replica: Replica) -> int:
        return len(self.tickets_on(replica)) or int(self._clock() < self._unsure_until)

    def progress(self, replica: Replica) -> int:
        return self._progress[replica.id]

    def abandon(self, replica: Replica, cause: AbandonCause) -> None:
        if cause is not AbandonCause.CRASH:
            self.given_up.append((replica.id, replica.generation))
        self.broadcast(m.Abandon(replica.model, replica.url, cause))

    def _forget_if_empty(self, model: ModelPool) -> None:
        if model.retired and not model.replicas:
            del self.models[model.name]
