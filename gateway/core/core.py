"""The core's decisions, made from the relays' messages and the fleet's news."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from prefixgate.config.settings import Settings
from prefixgate.gateway.core.failures import Quarantine, RetryBudget
from prefixgate.gateway.core.fallbacks import Fallbacks
from prefixgate.gateway.core.model_pool import ModelPool, refuse
from prefixgate.gateway.core.peer import RelayPeer, Ticket
from prefixgate.gateway.core.quotas import Quotas
from prefixgate.gateway.errors import ApiError, model_removed
from prefixgate.gateway.keys import Client, clients_of
from prefixgate.gateway.link import messages as m
from prefixgate.gateway.link.messages import ResponseOwner
from prefixgate.replicas.replica import AbandonCause, Engine, Pool, Replica
from prefixgate.replicas.state_store import StateStore
from prefixgate.routing.messages import CacheEvent, EngineLoad
from prefixgate.routing.scheduler import Scheduler

_MAX_RESPONSES = 200_000  # Beyond them, each replica and each usage file is asked.

_log = logging.getLogger(__name__)

_SHARED = (
    "The replicas of %s have load that this gateway did not send. If it comes from other gateways, "
    "joining them with `cluster` would give more hits and more capacity."
)
_REJOIN_S = 2.0  # A relay that has lost its link has told of its open requests by then.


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


class PreparedCore(NamedTuple):
    """Settings, with all that the core builds from them."""

    settings: Settings
    models: dict[str, ModelPool]
    clients: list[Client]


class Core:
    """It holds the settings in force, and is the fleet's `Observer`."""

    def __init__(
        self,
        settings: Settings,
        store: StateStore,
        clock: Callable[[], float],
        wake_at: Callable[[float], None],
    ) -> None:
        """`wake_at` asks for a call of `start_due` at that time. Raises SettingsError."""
        self.peers: set[RelayPeer] = set()  # The relays that have been welcomed.
        self.models: dict[str, ModelPool] = {}  # A retired one stays until its replicas have gone.
        self.quotas = Quotas(store, self.broadcast)
        self.quarantine = Quarantine()
        self.retry_budget = RetryBudget()
        self.stored = StoredResponses()
        self._fallbacks = Fallbacks(lambda: self.models, wake_at)
        self._clock, self._wake_at = clock, wake_at
        self._progress: Counter[str] = Counter()
        self._unsure_until = 0.0
        self._advised = settings.cluster is not None
        self.commit(self.prepare(settings))

    def prepare(self, settings: Settings) -> PreparedCore:
        """Raises SettingsError if a policy cannot start. It changes nothing."""
        models = {
            model.name: ModelPool(model, settings.routing_for(model), self._wake_at)
            for model in settings.models
        }
        return PreparedCore(settings, models, clients_of(settings.server.api_keys))

    def commit(self, prepared: PreparedCore) -> None:
        self.settings = prepared.settings
        self.clients = prepared.clients
        self.key_names = {client.name for client in prepared.clients}
        self.quotas.configure(prepared.clients)
        old = self.models
        self.models = prepared.models | old  # In the settings' order.
        for name, model in old.items():
            if new := prepared.models.get(name):
                model.take_settings(new, self._clock())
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
        peer.link.send(self.quotas.all_debts(len(self.peers), self._clock()))
        self.quotas.set_relays(len(self.peers))

    def drop(self, peer: RelayPeer) -> None:
        """Its link has closed, which releases all that it held."""
        self.peers.discard(peer)
        if peer.tickets:
            self.expect_relays()
        # Those that wait go first, or they would be granted the room that the others leave.
        tickets = sorted(peer.tickets, key=lambda id_: peer.tickets[id_].lease is not None)
        for id_ in (*tickets, *peer.admitted):
            self.done(peer, m.Done(id_))

    def expect_relays(self) -> None:
        """Requests may be running that it has not heard of, so no replica is idle for now."""
        self._unsure_until = self._clock() + _REJOIN_S

    @property
    def expects_relays(self) -> bool:
        return self._clock() < self._unsure_until

    def broadcast(self, message: m.Message) -> None:
        for peer in list(self.peers):
            peer.link.send(message)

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
        self._fallbacks.send_due(now)

    # The relays' messages.

    def admit(self, peer: RelayPeer, admit: m.Admit) -> None:
        if (account := self.quotas.accounts.get(admit.account)) is None:
            peer.link.send(m.Admitted(admit.id))
            return
        refusal, now = None, self._clock()
        try:
            if not admit.running:
                self.quotas.admit(account, now)
            account.open_requests += 1
            peer.admitted[admit.id] = account
        except ApiError as error:
            refusal = m.Refusal.of(error)
        peer.link.send(m.Admitted(admit.id, account.debt(now), refusal))

    def submit(self, peer: RelayPeer, submit: m.Submit) -> None:
        ticket, now = Ticket(peer, submit, replace(submit.job)), self._clock()
        try:
            if submit.charge:
                self.quotas.charge(submit.charge, now)
            if (model := self.models.get(submit.model)) is None:
                raise model_removed(submit.model)
            peer.tickets[submit.id] = ticket
            if submit.running_at is not None:
                model.adopt(ticket, now)
                return
            self.quarantine.check(submit.digest, now)
            if submit.fallback:
                self._fallbacks.submit(model, ticket, submit.fallback, now)
            else:
                model.submit(ticket, now)
        except ApiError as error:
            refuse(ticket, error)
            return
        if submit.charge and ticket.lease is None:
            peer.link.send(m.Queued(submit.id))

    async def identify_session(self, asked: m.IdentifySession) -> str | None:
        model, job = self.models.get(asked.model), replace(asked.job)
        session = model.scheduler.sessions.identify(job, self._clock()) if model else None
        return session.id if session else None

    def preview(self, preview: m.Preview) -> m.Grant:
        """Raises ApiError."""
        model = self.models.get(preview.model)
        if model and (grant := model.preview(replace(preview.job), self._clock())):
            return grant
        raise ApiError(503, f"No replica of {preview.model} is ready. Try again later.")

    def first_token(self, peer: RelayPeer, first: m.FirstToken) -> None:
        ticket, now = peer.tickets.get(first.id), self._clock()
        if ticket and ticket.lease and (model := self.models.get(ticket.submit.model)):
            model.scheduler.first_token(ticket.lease, now)
            model.start_due(now)

    def record_output(self, peer: RelayPeer, output: list[tuple[int, int]]) -> None:
        now = self._clock()
        for id_, tokens in output:
            ticket = peer.tickets.get(id_)
            if ticket and ticket.lease and (model := self.models.get(ticket.submit.model)):
                self._progress[ticket.replica] += 1
                model.scheduler.progress(ticket.lease, tokens, now)

    def done(self, peer: RelayPeer, done: m.Done) -> None:
        if account := peer.admitted.pop(done.id, None):
            account.open_requests -= 1
        ticket = peer.tickets.pop(done.id, None)
        if ticket is None or (model := self.models.get(ticket.submit.model)) is None:
            return
        if ticket.lease and done.outcome and done.outcome.completed:
            self._progress[ticket.replica] += 1
            self.retry_budget.record_success(ticket.replica)
        model.finish(ticket, done.outcome, self._clock())

    # The fleet's news.

    def replica_changed(self, replica: Replica) -> None:
        # The relays hear of it first, since grants that name it may follow.
        self.broadcast(m.ReplicaChanged(m.ReplicaView.of(replica)))
        self.models[replica.model].replica_changed(replica, self._clock())

    def replica_removed(self, replica: Replica) -> None:
        model = self.models[replica.model]
        model.replica_removed(replica, self._clock())
        self.retry_budget.distrust(replica.id)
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
        return len(self.tickets_on(replica)) or int(self.expects_relays)

    def progress(self, replica: Replica) -> int:
        return self._progress[replica.id]

    def abandon(self, replica: Replica, cause: AbandonCause) -> None:
        if cause is not AbandonCause.CRASH:
            self.quarantine.excuse(replica.id, replica.generation)
        self.broadcast(m.Abandon(replica.model, replica.url, cause))

    def _forget_if_empty(self, model: ModelPool) -> None:
        if model.retired and not model.replicas:
            del self.models[model.name]
