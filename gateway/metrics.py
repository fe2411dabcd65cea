"""Prometheus metrics. Every label's value comes from the settings or the fleet, never a client."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from prefixgate.gateway.pipeline.call import Call
from prefixgate.gateway.pipeline.pools import Pools
from prefixgate.gateway.relay.notes import Notes
from prefixgate.gateway.tokenlog.writer import TokenLog
from prefixgate.replicas.replica import State

_PER_REPLICA = ("model", "replica")
_WAIT_S = (0.001, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_S = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1)
_SHARE = (0, 0.01, 0.05, 0.1, 0.25, 0.5, 1)

_COUNTERS = {
    "prompt_tokens": "Prompt tokens, as the engines counted them.",
    "cached_tokens": "Prompt tokens that the engines found in their caches.",
    "expected_cached_tokens": "Prompt tokens that the gateway expected to be cached.",
    "output_tokens": "Generated tokens.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From arrival to the first token.", _WAIT_S),
    "time_per_output_token_seconds": ("Mean time between a reply's tokens.", _TOKEN_S),
    "queue_wait_seconds": ("Time in the gateway's queue.", _WAIT_S),
    "request_duration_seconds": ("From arrival to the end of the reply.", _WAIT_S),
    "cache_prediction_error_ratio": ("Expected against cached tokens, over the prompt.", _SHARE),
}


class Metrics:
    def __init__(self, pools: Pools, log: TokenLog) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.registry.register(_Snapshot(pools, log))
        ProcessCollector(registry=self.registry)
        labels = (*_PER_REPLICA, "route", "status")
        self._requests = self._counter("requests", "Finished requests.", labels)
        self._warnings = self._counter("warnings", "Token-log warnings.", ("model", "warning"))
        self._drift = self._counter(
            "tokenizer_drift", "Prompts that the engine tokenised otherwise.", ("model",)
        )
        self._retries = self._counter("retries", "Attempts made afresh.", ("model",))
        self._failovers = self._counter("failovers", "Streams moved to a replica.", ("model",))
        self._families: dict[str, Counter | Histogram] = {
            name: self._counter(name, text, _PER_REPLICA) for name, text in _COUNTERS.items()
        }
        for name, (text, buckets) in _HISTOGRAMS.items():
            self._families[name] = Histogram(
                name, text, _PER_REPLICA, "prefixgate", registry=self.registry, buckets=buckets
            )
        # Looking a series up by its labels costs more than counting in it.
        self._series: dict[tuple[str, str], dict[str, Any]] = {}
        self._request_series: dict[tuple[str, str, str, int], Counter] = {}

    def render(self) -> bytes:
        return generate_latest(self.registry)

    def observe(self, call: Call, notes: Notes, total_s: float) -> None:
        model, lease = call.pool.name if call.pool else "", call.lease
        key = (model, lease.replica if lease else "", call.path, call.status)
        if key not in self._request_series:
            self._request_series[key] = self._requests.labels(*key)
        self._request_series[key].inc()
        if call.attempts > 1:
            self._retries.labels(model).inc(len(call.warnings.get("retried", ())))
            self._failovers.labels(model).inc(len(call.warnings.get("resumed", ())))
        if lease is None:
            return
        series = self._of(model, lease.replica)
        series["queue_wait_seconds"].observe(call.queue_s)
        series["request_duration_seconds"].observe(total_s)
        output = max(notes.output_tokens or 0, 0)
        series["output_tokens"].inc(output)
        if call.first_token_s is not None:
            series["time_to_first_token_seconds"].observe(call.first_token_s)
            if output > 1:
                per_token = max(total_s - call.first_token_s, 0) / (output - 1)
                series["time_per_output_token_seconds"].observe(per_token)
        if (prompt := notes.prompt_tokens or 0) > 0:
            expected = lease.expected_cached_tokens
            series["prompt_tokens"].inc(prompt)
            series["expected_cached_tokens"].inc(expected)
            if (cached := notes.cached_tokens) is not None:
                series["cached_tokens"].inc(max(cached, 0))
                series["cache_prediction_error_ratio"].observe(abs(expected - cached) / prompt)

    def warn(self, call: Call, warnings: Iterable[str]) -> None:
        model = call.pool.name if call.pool else ""
        for warning in warnings:
            self._warnings.labels(model, warning).inc()
            if warning == "tokenizer_drift":
                self._drift.labels(model).inc()

    def _of(self, model: str, replica: str) -> dict[str, Any]:
        if (model, replica) not in self._series:
            self._series[model, replica] = {
                name: family.labels(model, replica) for name, family in self._families.items()
            }
        return self._series[model, replica]

    def _counter(self, name: str, text: str, labels: tuple[str, ...]) -> Counter:
        return Counter(name, text, labels, "prefixgate", registry=self.registry)


class _Snapshot(Collector):
    """What is already counted elsewhere, read when it is scraped."""

    def __init__(self, pools: Pools, log: TokenLog) -> None:
        self._pools = pools
        self._log = log

    def collect(self) -> Iterator[Metric]:
        yield from self._of_replicas()
        queued = GaugeMetricFamily("prefixgate_queued_requests", "Waiting.", labels=["model"])
        blocks = GaugeMetricFamily("prefixgate_index_blocks", "In the index.", labels=["model"])
        for name, pool in self._pools.by_name.items():
            queued.add_metric([name], pool.scheduler.waiting)
            blocks.add_metric([name], pool.scheduler.indexed_blocks())
        yield from (queued, blocks)
        log = self._log
        yield CounterMetricFamily("prefixgate_token_log_records", "Written.", log.written)
        yield CounterMetricFamily("prefixgate_token_log_dropped_records", "Lost.", log.dropped)
        tasks = len(asyncio.all_tasks())
        yield GaugeMetricFamily("prefixgate_event_loop_tasks", "Unfinished asyncio tasks.", tasks)

    def _of_replicas(self) -> Iterator[Metric]:
        labels = _PER_REPLICA
        ready = GaugeMetricFamily("prefixgate_replica_ready", "1 if it is.", labels=labels)
        busy = GaugeMetricFamily("prefixgate_requests_in_flight", "On a replica.", labels=labels)
        restarts = CounterMetricFamily("prefixgate_replica_restarts", "Restarts.", labels=labels)
        for member in self._pools.members():
            replica = member.replica
            values = [replica.model, replica.id]
            ready.add_metric(values, replica.state is State.READY)
            busy.add_metric(values, self._pools.in_flight(replica))
            restarts.add_metric(values, replica.restarts)
        yield from (ready, busy, restarts)
