"""One gateway's Prometheus metrics, which the core keeps from what that gateway's relays report.

Every label's value comes from the settings or the fleet, never from a client.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from importlib.metadata import version
from itertools import accumulate, product
from operator import attrgetter
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from prefixgate.gateway.link.messages import RecordSummary, RelayStats, ReloadStatus, Report
from prefixgate.gateway.link.shared_page import SharedPage
from prefixgate.replicas.replica import Replica, State
from prefixgate.replicas.tasks import in_thread

Labels = tuple[str, ...]

_VERSION = version("prefixgate")

_PER_REPLICA = ("model", "replica")
_WAIT_S = (0.001, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_S = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1)
_SHARE = (0, 0.01, 0.05, 0.1, 0.25, 0.5, 1)
_LAG_S = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5)

_COUNTERS = {
    "prompt_tokens": "Prompt tokens, as the engines counted them.",
    "cached_tokens": "Prompt tokens that the engines found in their caches.",
    "expected_cached_tokens": "Prompt tokens that the gateway expected to be cached.",
    "output_tokens": "Tokens that the engines generated.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("Time from a request's arrival to its first token.", _WAIT_S),
    "time_per_output_token_seconds": ("Mean time between a reply's tokens.", _TOKEN_S),
    "queue_wait_seconds": ("Time that a request waited in the gateway for a replica.", _WAIT_S),
    "request_duration_seconds": ("Time from a request's arrival to its reply's end.", _WAIT_S),
    "cache_prediction_error_ratio": (
        "Difference between expected and reported cached tokens, as a share of the prompt.",
        _SHARE,
    ),
}
_KEY_COUNTERS = {
    "key_requests": "Requests that count as the key's usage.",
    "key_prompt_tokens": "Their prompt tokens.",
    "key_cached_tokens": "The key's prompt tokens that the engines found in their caches.",
    "key_output_tokens": "Their generated tokens.",
}
_MODEL_COUNTERS = {
    "requests_in_time": "Requests that were served within the model's targets.",
    "requests_late": "Requests that missed the targets, failed, or found the queue full.",
    "tokenizer_drift": "Prompts for which the engine made other ids than the gateway.",
    "retries": "Attempts made afresh, after one failed before the client had any of the reply.",
    "failovers": "Streams that were continued on another attempt, after theirs broke.",
}

_LEAST = ("process_start_time_seconds", "process_max_fds")


class Counters(Collector):
    """Counters for one thread. prometheus_client still writes the page.

    Its own metrics take a lock for each sum and walk a histogram's buckets in Python, which made
    them a tenth of a small request's cost.
    """

    def __init__(self, name: str, text: str, labels: Labels) -> None:
        self.series: defaultdict[Labels, float] = defaultdict(int)
        self._name, self._text, self._labels = name, text, labels

    def add(self, key: Labels, amount: float) -> None:
        self.series[key] += amount

    def start(self, key: Labels) -> None:
        self.series.setdefault(key, 0)

    def copy(self) -> "Counters":
        twin = Counters(self._name, self._text, self._labels)
        twin.series = self.series.copy()
        return twin

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._text, labels=self._labels)
        for key, value in self.series.items():
            family.add_metric(key, value)
        yield family


class Histograms(Collector):
    def __init__(self, name: str, text: str, labels: Labels, bounds: tuple[float, ...]) -> None:
        # The count in each bucket, then that beyond the last bound, then the sum.
        self.series: dict[Labels, list[float]] = {}
        self._name, self._text, self._labels = name, text, labels
        self._bounds = tuple(map(float, bounds))

    def add(self, key: Labels, value: float) -> None:
        counts = self.series.get(key) or self.start(key)
        counts[bisect_left(self._bounds, value)] += 1
        counts[-1] += value

    def start(self, key: Labels) -> list[float]:
        return self.series.setdefault(key, [0] * (len(self._bounds) + 2))

    def copy(self) -> "Histograms":
        twin = Histograms(self._name, self._text, self._labels, self._bounds)
        twin.series = {key: list(counts) for key, counts in self.series.items()}
        return twin

    def collect(self) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        names = [*map(floatToGoString, self._bounds), "+Inf"]
        for key, (*counts, total) in self.series.items():
            family.add_metric(key, list(zip(names, accumulate(counts), strict=True)), total)
        yield family


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = list(families)

    def collect(self) -> list[Metric]:
        return self._families


def _page(collectors: list[Collector]) -> bytes:
    return b"".join(map(generate_latest, collectors))


class ModelState(NamedTuple):
    name: str
    retired: bool
    ready: bool
    queued: int
    background_queued: int
    index_blocks: int
    replicas_wanted: int


class Snapshot(NamedTuple):
    """The core's state. It counts only one gateway's requests, so that a cluster's pages add up."""

    models: list[ModelState]
    replicas: list[Replica]
    in_flight: Mapping[str, int]
    reload_status: ReloadStatus
    tasks: int
    keys: Collection[str]  # Their names.


# As in Prometheus, a name that ends in _total is a counter's.
_OF_REPLICA: dict[str, tuple[str, Callable[[Replica], float]]] = {
    "replica_ready": ("1 if the replica is ready, else 0.", lambda r: r.state is State.READY),
    "replica_restarts_total": ("Times that the replica was started again.", lambda r: r.restarts),
    "kv_events_followed": ("1 if the replica's KV events are followed.", lambda r: r.events),
    "kv_event_batches_total": ("Batches of KV events received.", lambda r: r.event_counts.batches),
    "kv_event_gaps_total": (
        "Times that batches of KV events went missing, whether or not a replay brought them back.",
        lambda r: r.event_counts.gaps,
    ),
    "kv_events_skipped_total": (
        "KV events, or whole batches, that were malformed or of an unknown type.",
        lambda r: r.event_counts.skipped,
    ),
}
_OF_MODEL: dict[str, tuple[str, Callable[[ModelState], float]]] = {
    "model_ready": ("1 if the model has a ready replica, else 0.", lambda model: model.ready),
    "queued_requests": (
        "Online requests that wait in the gateway for a replica.",
        lambda model: model.queued,
    ),
    "queued_background_requests": (
        "Batch lines and flex requests that wait in the gateway for spare capacity.",
        lambda model: model.background_queued,
    ),
    "replicas_wanted": (
        "Replicas that would meet the model's targets. All gateways of a cluster give the same.",
        lambda model: model.replicas_wanted,
    ),
    "index_blocks": (
        "Blocks of prompts in the prefix index.",
        lambda model: model.index_blocks,
    ),
}


class StateCollector(Collector):
    """Reads, at the time of a scrape, what is already counted elsewhere."""

    def __init__(self, state: Snapshot, relay_stats: Collection[RelayStats]) -> None:
        self._state, self._relay_stats = state, relay_stats

    def collect(self) -> Iterator[Metric]:
        yield from self._of_replicas()
        for name, (text, read) in _OF_MODEL.items():
            values = {(m.name,): read(m) for m in self._state.models if not m.retired}
            yield _family(name, text, ("model",), values)
        yield from self._of_gateway()

    def _of_replicas(self) -> Iterator[Metric]:
        labels = ("model", "replica")
        replicas = {(replica.model, replica.id): replica for replica in self._state.replicas}
        for name, (text, read) in _OF_REPLICA.items():
            yield _family(name, text, labels, {key: read(r) for key, r in replicas.items()})
        yield _family(
            "requests_in_flight",
            "The gateway's requests that the replica has now.",
            labels,
            {key: self._state.in_flight.get(r.id, 0) for key, r in replicas.items()},
        )
        yield _family(
            "rank_requests_in_flight",
            "The gateway's requests that one data-parallel rank has now, for a replica with "
            "several ranks.",
            (*labels, "rank"),
            {
                (*key, str(engine.rank)): self._state.in_flight.get(engine.id, 0)
                for key, r in replicas.items()
                for engine in r.engines
                if engine.rank is not None
            },
        )
        yield _family(
            "tokens_per_step",
            "The tokens that a sequence has lately gained in a step, if the replica speculates.",
            labels,
            {key: n for key, r in replicas.items() if (n := r.drafts.tokens_per_step)},
        )
        yield _family(
            "tier_cached_tokens_total",
            "Cached tokens by the tier that held them, as the engine counts them.",
            (*labels, "tier"),
            {(*key, tier): n for key, r in replicas.items() for tier, n in r.tier_hits.items()},
        )
        yield _family(
            "tier_size_tokens",
            "The tokens that the tier can hold, where that is known. Replicas may share one disk.",
            (*labels, "tier"),
            {(*key, tier): n for key, r in replicas.items() for tier, n in _sizes(r).items() if n},
        )
        yield _family(
            "replica_state",
            "1 for the state that the replica is in, and 0 for the others.",
            (*labels, "state"),
            {(*key, s.value): r.state is s for key, r in replicas.items() for s in State},
        )

    def _of_gateway(self) -> Iterator[Metric]:
        reload_status = self._state.reload_status
        written = sum(each.log_written for each in self._relay_stats)
        dropped = sum(each.log_dropped for each in self._relay_stats)
        yield _family("build_info", "Always 1.", ("version",), {(_VERSION,): 1})
        yield _family(
            "reloads_total",
            "Reloads of the settings file, by whether they were applied or refused.",
            ("result",),
            {("applied",): reload_status.applied, ("refused",): reload_status.refused},
        )
        for name, text, value in (
            ("event_loop_tasks", "Unfinished asyncio tasks.", self._state.tasks),
            ("settings_in_force", "1 if the settings file is in force.", not reload_status.problem),
            ("token_log_records_total", "Records written to the token log.", written),
            ("token_log_dropped_records_total", "Records lost to a slow or bad disk.", dropped),
        ):
            yield _family(name, text, (), {(): value})


def _sizes(replica: Replica) -> dict[str, int | None]:
    return {"gpu": replica.cache_tokens, "host": replica.host_tokens, "disk": replica.disk_tokens}


def _family(name: str, text: str, labels: tuple[str, ...], values: Mapping[Any, float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"prefixgate_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


class Metrics:
    """One gateway's metrics. The core keeps them, from what that gateway's relays tell it."""

    def __init__(self) -> None:
        # The latest of each relay, by pid. They stay when it ends, so that no counter falls.
        self.relay_stats: dict[int, RelayStats] = {}
        self.public_page, self.keys_page = SharedPage[bytes](), SharedPage[bytes]()
        self._public: list[Counters | Histograms] = []
        self._requests = self._counters(
            "requests",
            "Finished requests, by HTTP status; 499 if the client left.",
            (*_PER_REPLICA, "route", "status"),
        )
        self.splits = self._counters(
            "split_requests", "Requests whose prompts this prefill replica computed.", _PER_REPLICA
        )
        self._warnings = self._counters(
            "warnings", "Prompts whose token-log record has this warning.", ("model", "warning")
        )
        self._of_model = {
            name: self._counters(name, text, ("model",)) for name, text in _MODEL_COUNTERS.items()
        }
        self._of_key = [
            Counters(f"prefixgate_{name}", text, ("model", "key"))
            for name, text in _KEY_COUNTERS.items()
        ]
        self.unauthorized = self._counters(
            "unauthorized", "Requests with no key or a wrong one.", ()
        )
        self.unauthorized.start(())
        self._lag = self._histograms(
            "event_loop_lag_seconds", "How late the event loop ran a timer.", (), _LAG_S
        )
        self._lag.start(())
        self._of_replica: dict[str, Counters | Histograms] = {
            name: self._counters(name, text, _PER_REPLICA) for name, text in _COUNTERS.items()
        }
        for name, (text, bounds) in _HISTOGRAMS.items():
            self._of_replica[name] = self._histograms(name, text, _PER_REPLICA, bounds)

    async def render_public(self, state: Snapshot) -> bytes:
        """All but the series of keys. The figures are copied here, and formatted in a thread."""
        self.forget_the_gone(state)
        # A series that starts at 0 lets `rate` and `increase` see its first count.
        for model, counters in product(state.models, self._of_model.values()):
            counters.start((model.name,))
        for replica, family in product(state.replicas, self._of_replica.values()):
            family.start((replica.model, replica.id))
        for replica in filter(attrgetter("prefills"), state.replicas):
            self.splits.start((replica.model, replica.id))
        gauges = _Collected(StateCollector(state, self.relay_stats.values()).collect())
        return await in_thread(_page, [gauges, *(each.copy() for each in self._public)])

    async def render_keys(self) -> bytes:
        """The series that name keys, which only the admin port may show."""
        return await in_thread(_page, [each.copy() for each in self._of_key])

    def record_stats(self, pid: int, stats: RelayStats) -> None:
        self.relay_stats[pid] = stats
        if stats.lag_s is not None:
            self._lag.add((), stats.lag_s)

    def observe(self, report: Report) -> None:
        key = (report.model, report.replica)
        self._requests.add((*key, report.route, str(report.status)), 1)
        if report.retries or report.failovers:
            self._of_model["retries"].add(key[:1], report.retries)
            self._of_model["failovers"].add(key[:1], report.failovers)
        if report.in_time is not None:
            self._of_model["requests_in_time" if report.in_time else "requests_late"].add(
                key[:1], 1
            )
        if report.key:
            used = report.requests, report.prompt_tokens, report.cached_tokens, report.output_tokens
            for counters, count in zip(self._of_key, used, strict=True):
                counters.add((report.model, report.key), count or 0)
        if not report.replica:
            return
        families, output = self._of_replica, report.output_tokens
        families["output_tokens"].add(key, output)
        if not report.background:  # It waits by design, and must set off no alert.
            self._observe_times(key, report)
        if prompt := report.prompt_tokens:
            expected = report.expected_cached_tokens
            families["prompt_tokens"].add(key, prompt)
            families["expected_cached_tokens"].add(key, expected)
            if (cached := report.cached_tokens) is not None:
                families["cached_tokens"].add(key, max(cached, 0))
                families["cache_prediction_error_ratio"].add(key, abs(expected - cached) / prompt)

    def _observe_times(self, key: tuple[str, str], report: Report) -> None:
        families, output = self._of_replica, report.output_tokens
        families["queue_wait_seconds"].add(key, report.queue_s)
        families["request_duration_seconds"].add(key, report.total_s)
        if report.first_token_s is not None:
            families["time_to_first_token_seconds"].add(key, report.first_token_s)
            if output > 1:
                per_token = max(report.total_s - report.first_token_s, 0) / (output - 1)
                families["time_per_output_token_seconds"].add(key, per_token)

    def warn(self, model: str, summary: RecordSummary) -> None:
        for warning in summary.warnings:
            self._warnings.add((model, warning), 1)
            if warning == "tokenizer_drift":
                self._of_model[warning].add((model,), 1)

    def forget_the_gone(self, state: Snapshot) -> None:
        """Drops the series of replicas, models and keys that have been removed."""
        models = {"", *(model.name for model in state.models)}
        replicas = {(replica.model, replica.id) for replica in state.replicas}
        replicas |= {(model, "") for model in models}
        for family in (self._requests, self.splits, *self._of_replica.values()):
            for key in [key for key in family.series if key[:2] not in replicas]:
                del family.series[key]
        for family in self._of_key:
            for key in [k for k in family.series if k[0] not in models or k[1] not in state.keys]:
                del family.series[key]
        for family in (self._warnings, *self._of_model.values()):
            for key in [key for key in family.series if key[0] not in models]:
                del family.series[key]

    def _counters(self, name: str, text: str, labels: Labels) -> Counters:
        counters = Counters(f"prefixgate_{name}", text, labels)
        self._public.append(counters)
        return counters

    def _histograms(
        self, name: str, text: str, labels: Labels, bounds: tuple[float, ...]
    ) -> Histograms:
        histograms = Histograms(f"prefixgate_{name}", text, labels, bounds)
        self._public.append(histograms)
        return histograms


class Processes(Collector):
    """The standard `process_*` metrics, summed over a gateway's processes."""

    def __init__(self, pids: Collection[int]) -> None:
        self._pids = pids

    def collect(self) -> Iterator[Metric]:
        pages = (
            ProcessCollector(pid=pid.__int__, registry=CollectorRegistry()) for pid in self._pids
        )
        for families in zip(*filter(None, (list(page.collect()) for page in pages)), strict=False):
            family, values = families[0], [each.samples[0].value for each in families]
            total = min(values) if family.name in _LEAST else sum(values)
            family.samples = [family.samples[0]._replace(value=total)]
            yield family
