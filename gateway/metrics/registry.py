"""The gateway's own metrics, and the counting of each request in them."""

import asyncio
from collections.abc import Iterable
from time import monotonic
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from prefixgate.gateway.metrics.replicas import ReplicaMetrics
from prefixgate.gateway.metrics.state import StateCollector
from prefixgate.gateway.pipeline.call import Call
from prefixgate.gateway.pipeline.pools import Pools
from prefixgate.gateway.relay.notes import Notes
from prefixgate.gateway.reloading import Reloader
from prefixgate.gateway.tokenlog.writer import TokenLog

_PER_REPLICA = ("model", "replica")
_WAIT_S = (0.001, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_S = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1)
_SHARE = (0, 0.01, 0.05, 0.1, 0.25, 0.5, 1)
_LAG_S = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 5)
_LAG_EVERY_S = 0.25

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
_MODEL_COUNTERS = {
    "tokenizer_drift": "Prompts that the engine tokenised otherwise than the gateway.",
    "retries": "Attempts made afresh, after one failed before the client had any of the reply.",
    "failovers": "Streams that were continued on another attempt, after theirs broke.",
}


class Metrics:
    def __init__(self, pools: Pools, log: TokenLog, reloader: Reloader) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.replicas = ReplicaMetrics(pools)
        self.registry = CollectorRegistry()
        self.registry.register(StateCollector(pools, log, reloader))
        ProcessCollector(registry=self.registry)
        self._pools = pools
        self._requests = self._counter(
            "requests",
            "Finished requests, by HTTP status; 499 if the client left.",
            (*_PER_REPLICA, "route", "status"),
        )
        self._warnings = self._counter(
            "warnings", "Prompts whose token-log record has this warning.", ("model", "warning")
        )
        self._of_model = {
            name: self._counter(name, text, ("model",)) for name, text in _MODEL_COUNTERS.items()
        }
        self._lag = self._histogram(
            "event_loop_lag_seconds", "How late the event loop ran a timer.", (), _LAG_S
        )
        self._families: dict[str, Counter | Histogram] = {
            name: self._counter(name, text, _PER_REPLICA) for name, text in _COUNTERS.items()
        }
        for name, (text, buckets) in _HISTOGRAMS.items():
            self._families[name] = self._histogram(name, text, _PER_REPLICA, buckets)
        # Looking a series up by its labels costs more than counting in it.
        self._series: dict[tuple[str, str], dict[str, Any]] = {}
        self._request_series: dict[tuple[str, str, str, int], Counter] = {}
        self._warning_series: dict[tuple[str, str], Counter] = {}
        self._models: set[str] = set()  # Those that have series in `_of_model`.

    def render(self) -> bytes:
        self._forget_the_gone()
        # A series that starts at 0 lets `rate` and `increase` see its first count.
        for pool in self._pools.by_name.values():
            self._add_model(pool.name)
            for replica in pool.members:
                self._of(pool.name, replica)
        return generate_latest(self.registry)

    async def watch(self) -> None:
        """Measures the event loop's lag, and bounds the series even if nobody scrapes them."""
        fleet = self._pools.changed
        while True:
            due = monotonic() + _LAG_EVERY_S
            await asyncio.sleep(_LAG_EVERY_S)
            self._lag.observe(max(monotonic() - due, 0))
            if fleet.is_set():
                fleet = self._pools.changed
                self._forget_the_gone()

    def observe(self, call: Call, notes: Notes, total_s: float) -> None:
        model, lease = call.pool.name if call.pool else "", call.lease
        key = (model, lease.replica if lease else "", call.path, call.status)
        if key not in self._request_series:
            self._request_series[key] = self._requests.labels(*key)
        self._request_series[key].inc()
        if call.attempts > 1:
            self._count("retries", model, len(call.warnings.get("retried", ())))
            self._count("failovers", model, len(call.warnings.get("resumed", ())))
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
            if (model, warning) not in self._warning_series:
                self._warning_series[model, warning] = self._warnings.labels(model, warning)
            self._warning_series[model, warning].inc()
            if warning == "tokenizer_drift":
                self._count(warning, model, 1)

    def _forget_the_gone(self) -> None:
        """Drops the series of replicas and models that have been removed."""
        models = {"", *self._pools.by_name}
        replicas = {(m.replica.model, m.replica.id) for m in self._pools.members()}
        replicas |= {(model, "") for model in models}
        for key in self._series.keys() - replicas:
            del self._series[key]
            for family in self._families.values():
                family.remove(*key)
        for labels in [key for key in self._request_series if key[:2] not in replicas]:
            del self._request_series[labels]
            self._requests.remove(*labels)
        for key in [key for key in self._warning_series if key[0] not in models]:
            del self._warning_series[key]
            self._warnings.remove(*key)
        for model in self._models - models:
            self._models.remove(model)
            for counter in self._of_model.values():
                counter.remove(model)

    def _add_model(self, model: str) -> None:
        self._models.add(model)
        for counter in self._of_model.values():
            counter.labels(model)

    def _count(self, name: str, model: str, amount: int) -> None:
        self._add_model(model)
        self._of_model[name].labels(model).inc(amount)

    def _of(self, model: str, replica: str) -> dict[str, Any]:
        if (model, replica) not in self._series:
            self._series[model, replica] = {
                name: family.labels(model, replica) for name, family in self._families.items()
            }
        return self._series[model, replica]

    def _counter(self, name: str, text: str, labels: tuple[str, ...]) -> Counter:
        return Counter(name, text, labels, "prefixgate", registry=self.registry)

    def _histogram(
        self, name: str, text: str, labels: tuple[str, ...], buckets: tuple[float, ...]
    ) -> Histogram:
        return Histogram(name, text, labels, "prefixgate", registry=self.registry, buckets=buckets)
