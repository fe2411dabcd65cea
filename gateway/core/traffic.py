"""What the relays report of finished requests: recent requests, and their totals."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from itertools import count
from math import inf
from typing import NamedTuple

from prefixgate.gateway.core.activity import Activity
from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.metrics import Metrics, ModelState, Snapshot
from prefixgate.gateway.core.peer import RelayPeer
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.link.messages import RecordSummary, RelayStats, ReloadStatus, Report
from prefixgate.gateway.records.record import Ending, ending_of

_KEPT = 1000  # Each ending has this many, so that a flood of one kind pushes out no other.
_EXACT = ("model", "key", "session")
_GROUPS = {
    **{ending.value: {ending} for ending in Ending},
    "errors": {Ending.REFUSED, Ending.FAILED},
    "4xx": {Ending.REFUSED},
    "5xx": {Ending.FAILED},
}


class RecentRequest(NamedTuple):
    serial: int
    summary: RecordSummary
    peer: RelayPeer  # Its relay, which has the rest of its record.


class RecentRequests:
    """The requests that the status page lists and searches."""

    def __init__(self) -> None:
        self._rings = defaultdict[Ending, deque[RecentRequest]](lambda: deque(maxlen=_KEPT))
        self._serials = count()

    def add(self, summary: RecordSummary, ending: Ending, peer: RelayPeer) -> None:
        self._rings[ending].append(RecentRequest(next(self._serials), summary, peer))

    def find(self, name: str) -> RecentRequest | None:
        """By its id, or else the newest that a client knows by that name, and may have chosen."""
        by_id = (it for it in self._newest_first() if it.summary.id == name)
        by_client = (it for it in self._newest_first() if name in _clients_ids(it.summary))
        return next(by_id, None) or next(by_client, None)

    def search(self, filters: dict[str, str]) -> Iterator[RecordSummary]:
        """Newest first. Raises ApiError."""
        status, text = filters.get("status", ""), filters.get("q", "").strip().casefold()
        if status and not (status in _GROUPS or (status.isascii() and status.isdigit())):
            known = ", ".join(_GROUPS)
            raise ApiError(400, f"`status` is a code or one of {known}, not {quoted(status)}.")
        exact = [(name, value) for name in _EXACT if (value := filters.get(name))]
        replica = filters.get("replica")
        for _, summary, _ in self._newest_first(_GROUPS.get(status)):
            if (
                (not status.isdigit() or status == str(summary.status))
                and all(getattr(summary, name) == value for name, value in exact)
                and (not replica or _was_tried_on(summary, replica))
                and (not text or _mentions(summary, text))
            ):
                yield summary

    def _newest_first(self, endings: set[Ending] | None = None) -> Iterator[RecentRequest]:
        rings = (reversed(self._rings[ending]) for ending in endings or Ending)
        return heapq.merge(*rings, reverse=True)


def _clients_ids(summary: RecordSummary) -> tuple[str | None, ...]:
    return summary.request_id, summary.reply_id, summary.custom_id


def _was_tried_on(it: RecordSummary, replica: str) -> bool:
    return replica in (it.replica, it.prefill_replica) or any(
        each.startswith(f"Replica {replica}: ") for each in it.failed_attempts
    )


def _mentions(it: RecordSummary, text: str) -> bool:
    """Three digits are a status: as part of a random id they would match by chance."""
    if len(text) == 3 and text.isdigit():
        return text in (str(it.status), *_clients_ids(it), it.key)
    said = (it.id, *_clients_ids(it), it.model, it.replica, it.key, it.session, it.route, it.error)
    return text in "\n".join([*filter(None, said), *it.warnings, *it.failed_attempts]).casefold()


class Traffic:
    def __init__(self, core: Core, now: float) -> None:
        self.activity = Activity(now)
        self.metrics: defaultdict[str, Metrics] = defaultdict(Metrics)  # By gateway.
        self.recent = RecentRequests()
        self.log_dropped_at = -inf  # A relay's token log last dropped a record then.
        self._core = core

    def record_report(self, peer: RelayPeer, report: Report) -> None:
        self.metrics[peer.hello.gateway].observe(report)

    def record_stats(self, peer: RelayPeer, stats: RelayStats, now: float) -> None:
        self.metrics[peer.hello.gateway].record_stats(peer.hello.pid, stats)
        if peer.stats and stats.log_dropped > peer.stats.log_dropped:
            self.log_dropped_at = now

    def record_unauthorized(self, peer: RelayPeer, now: float) -> None:
        self.metrics[peer.hello.gateway].unauthorized.add((), 1)
        self.activity.add_unauthorized(now)

    def record_summary(self, peer: RelayPeer, message: RecordSummary, now: float) -> None:
        metrics = self.metrics[peer.hello.gateway]
        model = message.model if message.model in self._core.models else None
        ending = ending_of(message)
        self.recent.add(message, ending, peer)
        self.activity.add(message, ending, model, now)
        if message.prefill_replica and model:
            metrics.splits.add((model, message.prefill_replica), 1)
        if message.warnings:
            metrics.warn(model or "", message)

    async def public_metrics(self, reload_status: ReloadStatus) -> bytes:
        metrics = self.metrics[reload_status.gateway]
        return await metrics.public_page.get(
            lambda: metrics.render_public(self._snapshot(reload_status))
        )

    async def key_metrics(self, gateway: str) -> bytes:
        metrics = self.metrics[gateway]
        return await metrics.keys_page.get(metrics.render_keys)

    def forget_the_gone(self) -> None:
        """Bounds the series even if nobody scrapes them."""
        present = {peer.hello.gateway for peer in self._core.peers}
        for gateway in list(self.metrics):
            if gateway in present:
                self.metrics[gateway].forget_the_gone(self._snapshot(ReloadStatus(gateway)))
            else:
                del self.metrics[gateway]

    def _snapshot(self, reload_status: ReloadStatus) -> Snapshot:
        core = self._core
        peers = [peer for peer in core.peers if peer.hello.gateway == reload_status.gateway]
        tickets = [ticket for peer in peers for ticket in peer.tickets.values()]
        queued = Counter((it.submit.model, it.job.background) for it in tickets if not it.lease)
        models = [
            ModelState(
                name=name,
                retired=it.retired,
                ready=it.ready,
                queued=queued[name, False],
                background_queued=queued[name, True],
                index_blocks=it.scheduler.indexed_blocks(),
                replicas_wanted=it.replicas_wanted,
            )
            for name, it in core.models.items()
        ]
        in_flight = Counter(ticket.replica for ticket in tickets if ticket.lease)
        # A replica with several ranks is counted under its own id, and under theirs.
        in_flight.update(
            t.lease.replica for t in tickets if t.lease and t.lease.replica != t.replica
        )
        tasks = sum(peer.stats.tasks for peer in peers if peer.stats)
        return Snapshot(
            models=models,
            replicas=list(core.replicas()),
            in_flight=in_flight,
            reload_status=reload_status,
            tasks=tasks,
            keys=core.key_names,
        )
