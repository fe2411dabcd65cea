"""The gateway's own metrics, and the counting of each request in them."""

import asyncio
from collections.abc import Callable, Iterable
from itertools import product
from time import monotonic

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from prefixgate.gateway.metrics.replicas import ReplicaMetrics
from prefixgate.gateway.metrics.series import Counters, Histograms, Labels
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
        self.replicas = ReplicaMetrics(pools)
        self.before_render: list[Callable[[], None]] = []  # They count what is still uncounted.
        self.registry = CollectorRegistry()
        self.registry.register(StateCollector(pools, log, reloader))
        ProcessCollector(registry=self.registry)
        self._pools = pools
        self._requests = self._counters(
            "requests",
            "Finished requests, by HTTP status; 499 if the client left.",
            (*_PER_REPLICA, "route", "status"),
        )
        self._warnings = self._counters(
            "warnings", "Prompts whose token-log record has this warning.", ("model", "warning")
        )
        self._of_model = {
            name: self._counters(name, text, ("model",)) for name, text in _MODEL_COUNTERS.items()
        }
        self._lag = self._histograms(
            "event_loop_lag_seconds", "How late the event loop ran a timer.", (), _LAG_S
        )
        self._lag.start(())
        self._of_replica: dict[str, Counters | Histograms] = {
            name: self._counters(name, text, _PER_REPLICA) for name, text in _COUNTERS.items()
        }
        for name, (text, bounds) in _HISTOGRAMS.items():
            self._of_replica[name] = self._histograms(name, text, _PER_REPLICA, bounds)

    def render(self) -> bytes:
        for catch_up in self.before_render:
            catch_up()
        self._forget_the_gone()
        # A series that starts at 0 lets `rate` and `increase` see its first count.
        for pool in self._pools.by_name.values():
            for counters in self._of_model.values():
                counters.start((pool.name,))
            for replica, family in product(pool.members, self._of_replica.values()):
                family.start((pool.name, replica))
        return generate_latest(self.registry)

    async def watch(self) -> None:
        """Measures the event loop's lag, and bounds the series even if nobody scrapes them."""
        fleet = self._pools.changed
        while True:
            due = monotonic() + _LAG_EVERY_S
            await asyncio.sleep(_LAG_EVERY_S)
            self._lag.add((), max(monotonic() - due, 0))
            if fleet.is_set():
                fleet = self._pools.changed
                self._forget_the_gone()

    def observe(self, call: Call, notes: Notes, total_s: float) -> None:
        model, lease = call.pool.name if call.pool else "", call.lease
        self._requests.add((model, lease.replica if lease else "", call.path, str(call.status)), 1)
        if call.attempts > 1:
            self._of_model["retries"].add((model,), len(call.warnings.get("retried", ())))
            self._of_model["failovers"].add((model,), len(call.warnings.get("resumed", ())))
        if lease is None:
            return
        families, key = self._of_replica, (model, lease.replica)
        families["queue_wait_seconds"].add(key, call.queue_s)
        families["request_duration_seconds"].add(key, total_s)
        output = max(notes.output_tokens or 0, 0)
        families["output_tokens"].add(key, output)
        if call.first_token_s is not None:
            families["time_to_first_token_seconds"].add(key, call.first_token_s)
            if output > 1:
                per_token = max(total_s - call.first_token_s, 0) / (output - 1)
                families["time_per_output_token_seconds"].add(key, per_token)
        if (prompt := notes.prompt_tokens or 0) > 0:
            expected = lease.expected_cached_tokens
            families["prompt_tokens"].add(key, prompt)
            families["expected_cached_tokens"].add(key, expected)
            if (cached := notes.cached_tokens) is not None:
                families["cached_tokens"].add(key, max(cached, 0))
                families["cache_prediction_error_ratio"].add(key, abs(expected - cached) / prompt)

    def warn(self, call: Call, warnings: Iterable[str]) -> None:
        model = call.pool.name if call.pool else ""
        for warning in warnings:
            self._warnings.add((model, warning), 1)
            if warning == "tokenizer_drift":
                self._of_model[warning].add((model,), 1)

    def _forget_the_gone(self) -> None:
        """Drops the series of replicas and models that have been removed."""
        models = {"", *self._pools.by_name}
        replicas = {(m.replica.model, m.replica.id) for m in self._pools.members()}
        replicas |= {(model, "") for model in models}
        for family in (self._requests, *self._of_replica.values()):
            for key in [key for key in family.series if key[:2] not in replicas]:
                del family.series[key]
        for family in (self._warnings, *self._of_model.values()):
            for key in [key for key in family.series if key[0] not in models]:
                del family.series[key]

    def _counters(self, name: str, text: str, labels: Labels) -> Counters:
        counters = Counters(f"prefixgate_{name}", text, labels)
        self.registry.register(counters)
        return counters

    def _histograms(
        self, name: str, text: str, labels: Labels, bounds: tuple[float, ...]
    ) -> Histograms:
        histograms = Histograms(f"prefixgate_{name}", text, labels, bounds)
        self.registry.register(histograms)
        return histograms
