"""What the relays have told of finished requests: metrics, recent requests and their figures."""

from collections import Counter, defaultdict

from prefixgate.gateway.core.activity import Activity
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.peer import Peer
from prefixgate.gateway.core.requests import Requests
from prefixgate.gateway.link.messages import Report, Standing, Summary, Unauthorized
from prefixgate.gateway.metrics import Metrics
from prefixgate.gateway.metrics.state import ModelState, Snapshot


class Traffic:
    def __init__(self, core: Core, now: float) -> None:
        self.activity = Activity(now)
        self.metrics: defaultdict[str, Metrics] = defaultdict(Metrics)  # By gateway.
        self.recent = Requests()
        self._core = core

    def note(self, peer: Peer, message: Report | Summary | Unauthorized, now: float) -> None:
        metrics = self.metrics[peer.hello.gateway]
        if isinstance(message, Report):
            metrics.observe(message)
            if message.charge:
                self._core.charge(message.charge, now)
            return
        if isinstance(message, Unauthorized):
            metrics.unauthorized.add((), 1)
            return
        model = message.model if message.model in self._core.models else None
        self.recent.add(message, peer)
        self.activity.add(message, model, now)
        if message.prefill_replica and model:
            metrics.splits.add((model, message.prefill_replica), 1)
        if message.warnings:
            metrics.warn(model or "", message)

    def attempt_failed(self, replica: str, now: float) -> None:
        model = next((it.model for it in self._core.replicas() if it.id == replica), None)
        self.activity.attempt_failed(model, replica, now)

    def render(self, standing: Standing) -> bytes:
        return self.metrics[standing.gateway].render(self._snapshot(standing))

    def forget_the_gone(self) -> None:
        """Bounds the series even if nobody scrapes them."""
        present = {peer.hello.gateway for peer in self._core.peers}
        for gateway in list(self.metrics):
            if gateway in present:
                self.metrics[gateway].forget_the_gone(self._snapshot(Standing(gateway)))
            else:
                del self.metrics[gateway]

    def _snapshot(self, standing: Standing) -> Snapshot:
        core = self._core
        peers = [peer for peer in core.peers if peer.hello.gateway == standing.gateway]
        tickets = [ticket for peer in peers for ticket in peer.tickets.values()]
        queued = Counter(ticket.submit.model for ticket in tickets if not ticket.lease)
        models = [
            ModelState(name, it.retired, it.ready, queued[name], it.scheduler.indexed_blocks())
            for name, it in core.models.items()
        ]
        in_flight = Counter(ticket.replica for ticket in tickets if ticket.lease)
        # A replica with several ranks is counted under its own id, and under theirs.
        in_flight.update(
            t.lease.replica for t in tickets if t.lease and t.lease.replica != t.replica
        )
        tasks = sum(peer.tick.tasks for peer in peers if peer.tick)
        return Snapshot(models, list(core.replicas()), in_flight, standing, tasks, core.key_names())
