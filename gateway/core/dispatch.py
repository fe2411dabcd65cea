"""One model's scheduler, and the tickets that wait for it or hold its leases."""

from collections import defaultdict
from collections.abc import Callable

from prefixgate.config.engine_args import flag_values
from prefixgate.config.models import ModelSettings
from prefixgate.config.routing import RoutingSettings
from prefixgate.gateway.core.failing import Failing
from prefixgate.gateway.core.peer import Ticket
from prefixgate.gateway.errors import ApiError, model_removed, stranded, waited_too_long
from prefixgate.gateway.link.messages import Grant, Refusal, Refuse
from prefixgate.replicas.replica import Replica, State
from prefixgate.routing.messages import Job, Lease, Outcome, QueueFull, ReplicaInfo
from prefixgate.routing.scheduler import Scheduler

_NOTHING = Outcome()


class Dispatcher:
    def __init__(
        self, model: ModelSettings, routing: RoutingSettings, wake_at: Callable[[float], None]
    ) -> None:
        """`wake_at` asks for a call of `start_due` at that time. Raises SettingsError."""
        self.name, self.model, self.routing = model.name, model, routing
        self.scheduler = Scheduler(routing)
        self.retired = False  # It has left the settings, and its replicas are draining.
        self.replicas: dict[str, Replica] = {}
        self.waiting: dict[Job, Ticket] = {}
        self.running: defaultdict[str, set[Ticket]] = defaultdict(set)  # By replica.
        self.failing = Failing()
        self._slots = _slots(model)
        self._locked_out = False
        self._wake_at = wake_at

    @property
    def ready(self) -> bool:
        return any(replica.state is State.READY for replica in self.replicas.values())

    def configure(self, model: ModelSettings, routing: RoutingSettings, now: float) -> None:
        """Keeps the index, the queue and every open request."""
        self.model, self.routing, self.retired = model, routing, False
        self._slots = _slots(model)  # For each replica as it next changes.
        self.scheduler.configure(routing)
        self.start_due(now)

    def retire(self) -> None:
        self.retired = True
        self._refuse_waiting(model_removed(self.name))

    def submit(self, ticket: Ticket, now: float) -> None:
        """Raises ApiError."""
        if self.retired:
            raise model_removed(self.name)
        if self._locked_out:
            raise _key_refused(self.name)
        if failing := self.failing.to_avoid(now):
            ticket.submit.job.avoid |= failing
        try:
            lease = self.scheduler.submit(ticket.submit.job, now)
        except QueueFull as full:
            raise _queue_full(full.retry_after_s) from None
        if lease:
            self._grant(ticket, lease, now)
        else:
            self.waiting[ticket.submit.job] = ticket
            self.start_due(now)

    def adopt(self, ticket: Ticket, now: float) -> None:
        """Takes on an attempt that is already running."""
        submit = ticket.submit
        for replica in self.replicas.values():
            if replica.url == submit.running_at:
                self._hold(ticket, self.scheduler.adopt(submit.job, replica.id, now, submit.label))
                return

    def finish(self, ticket: Ticket, outcome: Outcome | None, now: float) -> None:
        if lease := ticket.lease:
            self.running[lease.replica].discard(ticket)
            if outcome and (outcome.completed or (outcome.prefilled and lease.job.resumed)):
                self.failing.served(lease.replica, ticket.submit.digest, now)
            self.scheduler.done(lease, outcome or _NOTHING, now)
        elif self.waiting.pop(ticket.submit.job, None):
            self.scheduler.withdraw(ticket.submit.job)
        self.start_due(now)

    def start_due(self, now: float) -> None:
        """Call after anything that may let a waiting job go."""
        if not self.waiting:
            return
        for result in self.scheduler.due(now):
            ticket = self.waiting.pop(result.job)
            if isinstance(result, Lease):
                self._grant(ticket, result, now)
            elif result.retry_after_s is not None:
                refuse(ticket, _queue_full(result.retry_after_s))
            else:
                refuse(ticket, stranded() if result.stranded else waited_too_long())
        if (due := self.scheduler.next_due) is not None:
            self._wake_at(due)

    def replica_changed(self, replica: Replica, now: float) -> None:
        self.replicas[replica.id] = replica
        if replica.state is not State.READY:  # The fleet has seen to it.
            self.failing.forget(replica.id)
        info = ReplicaInfo(
            replica.id,
            replica.routable,
            replica.generation,
            replica.block_size,
            replica.cache_tokens,
            replica.events,
            replica.url,
            replica.host_tokens,
            replica.disk,
            replica.disk_tokens,
            str(replica.pid or ""),
            self._slots,
        )
        self.scheduler.replica_changed(info, now)
        self._locked_out = all(each.key_refused for each in self.replicas.values())
        if self._locked_out:
            self._refuse_waiting(_key_refused(self.name))
        self.start_due(now)

    def replica_removed(self, replica: Replica, now: float) -> None:
        if self.replicas.pop(replica.id, None):
            self.running.pop(replica.id, None)
            self.failing.forget(replica.id)
            self.scheduler.replica_removed(replica.id, now)
            self.start_due(now)

    def _hold(self, ticket: Ticket, lease: Lease) -> None:
        ticket.lease = lease
        self.running[lease.replica].add(ticket)

    def _grant(self, ticket: Ticket, lease: Lease, now: float) -> None:
        self.failing.granted(lease.replica, now)
        self._hold(ticket, lease)
        ticket.peer.link.send(grant_of(ticket.submit.id, lease))

    def _refuse_waiting(self, error: ApiError) -> None:
        waiting, self.waiting = self.waiting, {}
        for job, ticket in waiting.items():
            self.scheduler.withdraw(job)
            refuse(ticket, error)


def grant_of(id_: int, lease: Lease) -> Grant:
    return Grant(
        id_,
        lease.replica,
        lease.expected_cached_tokens,
        lease.match,
        lease.decision,
        lease.label,
        lease.expected_tiers,
    )


def refuse(ticket: Ticket, error: ApiError) -> None:
    ticket.peer.link.send(Refuse(ticket.submit.id, Refusal.of(error)))


def _queue_full(retry_after_s: float) -> ApiError:
    message = "The gateway's queue is full. Try again after the time in Retry-After."
    return ApiError(429, message, retry_after_s=retry_after_s, cause="queue_full")


def _slots(model: ModelSettings) -> int | None:
    given = (flag_values(model.engine_args, "--max-num-seqs") or [""])[0]
    return int(given) if given.isdecimal() and len(given) < 10 else None


def _key_refused(model: str) -> ApiError:
    message = (
        f"The replicas of {model} refuse the gateway's authentication. The operator must put the "
        "model's `api_key` right."
    )
    return ApiError(502, message, cause="no_replica")
