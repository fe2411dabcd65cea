"""What the relays report of finished requests: recent requests, and their totals."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from random import random
from typing import Any, NamedTuple

from prefixgate.gateway.core.core import Core
from prefixgate.gateway.core.metrics import Metrics, ModelState, Snapshot
from prefixgate.gateway.core.peer import RelayPeer
from prefixgate.gateway.errors import ApiError, quoted
from prefixgate.gateway.link.messages import RecordSummary, ReloadStatus, Report
from prefixgate.gateway.records.record import Ending, ending_of

WINDOW_S = 60
SLICE_S = 2
_HISTORY_S = 120
_MAX_SAMPLES = 64  # This many of a replica's times are kept in one slice.

_KEPT = 1000  # Each ending has this many, so that a flood of one kind pushes out no other.
_EXACT = ("model", "replica", "key", "session")
_GROUPS = {
    **{ending.value: {ending} for ending in Ending},
    "errors": {Ending.REFUSED, Ending.FAILED},
    "4xx": {Ending.REFUSED},
    "5xx": {Ending.FAILED},
}


@dataclass(slots=True)
class _Tally:
    requests: int = 0
    errors: int = 0
    refused: int = 0
    retries: int = 0
    failed_attempts: int = 0
    prompt_tokens: int = 0  # Only of prompts whose hit the engine reported.
    cached_tokens: int = 0
    judged: int = 0  # The targets applied to this many requests,
    in_time: int = 0  # and this many met them.
    timed: int = 0
    first_token_ms: list[float] = field(default_factory=list)  # An even sample of the `timed`.


_Place = tuple[str | None, str | None]  # A model and a replica.
_Slice = dict[_Place, _Tally]


class Activity:
    """Traffic over the last minutes, in slices of a few seconds."""

    def __init__(self, now: float) -> None:
        self.totals = dict.fromkeys(Ending, 0)  # Of requests, since the start.
        self._started = now
        self._slices: deque[tuple[int, _Slice]] = deque(
            [(int(now // SLICE_S), {})], maxlen=_HISTORY_S // SLICE_S + 1
        )

    def add(self, record: RecordSummary, model: str | None, now: float) -> None:
        """`model` is a served one's name: the record's may be whatever a client sent."""
        tally = self._tally(model, record.replica, now)
        if record.prompt_tokens and record.cached_tokens is not None:
            tally.prompt_tokens += record.prompt_tokens
            tally.cached_tokens += record.cached_tokens
        if record.prompt_index:
            return
        tally.requests += 1
        self.totals[ending := ending_of(record)] += 1
        if ending is not Ending.SERVED:
            tally.errors += ending is Ending.FAILED
            tally.refused += ending is Ending.REFUSED
            tally.retries += max(record.attempts - 1, 0)
        if record.in_time is not None:
            tally.judged += 1
            tally.in_time += record.in_time
        if record.first_token_ms is not None and not record.background:
            tally.timed += 1
            if tally.timed <= _MAX_SAMPLES:
                tally.first_token_ms.append(record.first_token_ms)
            elif (place := int(random() * tally.timed)) < _MAX_SAMPLES:
                tally.first_token_ms[place] = record.first_token_ms

    def attempt_failed(self, model: str | None, replica: str, now: float) -> None:
        self._tally(model, replica, now).failed_attempts += 1

    def _tally(self, model: str | None, replica: str | None, now: float) -> _Tally:
        if (number := int(now // SLICE_S)) != self._slices[-1][0]:
            self._slices.append((number, {}))
        tallies, key = self._slices[-1][1], (model, replica)
        return tallies.get(key) or tallies.setdefault(key, _Tally())

    def window(self, now: float) -> "Window":
        """The last `WINDOW_S`."""
        first = int((now - WINDOW_S) // SLICE_S) + 1
        slices = [dict(tallies) for number, tallies in self._slices if number >= first]
        return Window(slices, seconds=max(now - max(first * SLICE_S, self._started), 1))

    def history(self, now: float) -> Iterator[dict[str, Any]]:
        """A summary of each whole slice, oldest first. The result may be read in a thread."""
        slices, current = dict(self._slices), int(now // SLICE_S)
        numbers = range(current - _HISTORY_S // SLICE_S, current)
        return (_summed(slices.get(number, {}).values(), SLICE_S) for number in numbers)


class Window:
    """Some slices of the traffic. Adding them up takes long for a large fleet, so use a thread."""

    def __init__(self, slices: list[_Slice], seconds: float) -> None:
        self._slices, self._seconds = slices, seconds

    def summary(self, model: str | None = None, replica: str | None = None) -> dict[str, Any]:
        """The traffic of one model, or of one replica, or else all of it."""
        return _summed(self._groups.get((model, replica), ()), self._seconds)

    @cached_property
    def _groups(self) -> dict[_Place, list[_Tally]]:
        groups = defaultdict(list)
        for tallies in self._slices:
            for (model, replica), tally in tallies.items():
                for group in {(None, None), (model, None), (None, replica)}:
                    groups[group].append(tally)
        return groups


def _summed(parts: Iterable[_Tally], seconds: float) -> dict[str, Any]:
    tallies = list(parts)
    requests, prompt = sum(t.requests for t in tallies), sum(t.prompt_tokens for t in tallies)
    # A sample stands for as many requests as were left out in its favour.
    times = sorted(
        (ms, t.timed / len(t.first_token_ms)) for t in tallies for ms in t.first_token_ms
    )
    timed, judged = sum(t.timed for t in tallies), sum(t.judged for t in tallies)
    return {
        "requests": requests,
        "errors": sum(t.errors for t in tallies),
        "refused": sum(t.refused for t in tallies),
        "retries": sum(t.retries for t in tallies),
        "failed_attempts": sum(t.failed_attempts for t in tallies),
        "requests_per_s": requests / seconds,
        "hit_rate": sum(t.cached_tokens for t in tallies) / prompt if prompt else None,
        "in_time": sum(t.in_time for t in tallies) / judged if judged else None,
        "first_token_p50_ms": _at_rank(times, 0.5 * timed),
        "first_token_p95_ms": _at_rank(times, 0.95 * timed),
    }


def _at_rank(times: list[tuple[float, float]], rank: float) -> float | None:
    for time, weight in times:
        rank -= weight
        if rank <= 0:
            return time
    return None


class RecentRequest(NamedTuple):
    serial: int
    summary: RecordSummary
    peer: RelayPeer  # Its relay, which has the rest of its record.


class RecentRequests:
    """The requests that the status page lists and searches."""

    def __init__(self) -> None:
        self._rings = defaultdict[Ending, deque[RecentRequest]](lambda: deque(maxlen=_KEPT))
        self._serials = count()

    def add(self, summary: RecordSummary, peer: RelayPeer) -> None:
        self._rings[ending_of(summary)].append(RecentRequest(next(self._serials), summary, peer))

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
        for _, summary, _ in self._newest_first(_GROUPS.get(status)):
            if (
                (not status.isdigit() or status == str(summary.status))
                and all(getattr(summary, name) == value for name, value in exact)
                and (not text or _mentions(summary, text))
            ):
                yield summary

    def _newest_first(self, endings: set[Ending] | None = None) -> Iterator[RecentRequest]:
        rings = (reversed(self._rings[ending]) for ending in endings or Ending)
        return heapq.merge(*rings, reverse=True)


def _clients_ids(summary: RecordSummary) -> tuple[str | None, ...]:
    return summary.request_id, summary.reply_id, summary.custom_id


def _mentions(it: RecordSummary, text: str) -> bool:
    """Three digits are a status: as part of a random id they would match by chance."""
    if len(text) == 3 and text.isdigit():
        return text in (str(it.status), *_clients_ids(it), it.key)
    said = (it.id, *_clients_ids(it), it.model, it.replica, it.key, it.session, it.route, it.error)
    return text in "\n".join([*filter(None, said), *it.warnings]).casefold()


class Traffic:
    def __init__(self, core: Core, now: float) -> None:
        self.activity = Activity(now)
        self.metrics: defaultdict[str, Metrics] = defaultdict(Metrics)  # By gateway.
        self.recent = RecentRequests()
        self._core = core

    def record_report(self, peer: RelayPeer, report: Report) -> None:
        self.metrics[peer.hello.gateway].observe(report)

    def record_unauthorized(self, peer: RelayPeer) -> None:
        self.metrics[peer.hello.gateway].unauthorized.add((), 1)

    def record_summary(self, peer: RelayPeer, message: RecordSummary, now: float) -> None:
        metrics = self.metrics[peer.hello.gateway]
        model = message.model if message.model in self._core.models else None
        self.recent.add(message, peer)
        self.activity.add(message, model, now)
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
