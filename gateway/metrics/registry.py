"""One gateway's metrics. The core keeps them, from what that gateway's relays tell it."""

from itertools import product
from operator import attrgetter

from prometheus_client import CollectorRegistry, generate_latest

from prefixgate.gateway.link.messages import Report, Summary, Tick
from prefixgate.gateway.metrics.series import Counters, Histograms, Labels
from prefixgate.gateway.metrics.state import Snapshot, StateCollector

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
    "key_cached_tokens": "Of those, the ones that were cached.",
    "key_output_tokens": "Their generated tokens.",
}
_MODEL_COUNTERS = {
    "tokenizer_drift": "Prompts that the engine tokenised otherwise than the gateway.",
    "retries": "Attempts made afresh, after one failed before the client had any of the reply.",
    "failovers": "Streams that were continued on another attempt, after theirs broke.",
}


class Metrics:
    def __init__(self) -> None:
        self.ticks: dict[int, Tick] = {}  # The latest of each relay, by pid. Its counts outlive it.
        self.registry = CollectorRegistry()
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
            self._counters(name, text, ("model", "key")) for name, text in _KEY_COUNTERS.items()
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

    def render(self, state: Snapshot) -> bytes:
        self.forget_the_gone(state)
        # A series that starts at 0 lets `rate` and `increase` see its first count.
        for model, counters in product(state.models, self._of_model.values()):
            counters.start((model.name,))
        for replica, family in product(state.replicas, self._of_replica.values()):
            family.start((replica.model, replica.id))
        for replica in filter(attrgetter("prefills"), state.replicas):
            self.splits.start((replica.model, replica.id))
        now = StateCollector(state, self.ticks.values())
        return generate_latest(now) + generate_latest(self.registry)

    def note_tick(self, pid: int, tick: Tick) -> None:
        self.ticks[pid] = tick
        if tick.lag_s is not None:
            self._lag.add((), tick.lag_s)

    def observe(self, report: Report) -> None:
        key = (report.model, report.replica)
        self._requests.add((*key, report.route, str(report.status)), 1)
        if report.retries or report.failovers:
            self._of_model["retries"].add(key[:1], report.retries)
            self._of_model["failovers"].add(key[:1], report.failovers)
        if report.key:
            used = report.requests, report.prompt_tokens, report.cached_tokens, report.output_tokens
            for counters, count in zip(self._of_key, used, strict=True):
                counters.add((report.model, report.key), count or 0)
        if not report.replica:
            return
        families, output = self._of_replica, report.output_tokens
        families["queue_wait_seconds"].add(key, report.queue_s)
        families["request_duration_seconds"].add(key, report.total_s)
        families["output_tokens"].add(key, output)
        if report.first_token_s is not None:
            families["time_to_first_token_seconds"].add(key, report.first_token_s)
            if output > 1:
                per_token = max(report.total_s - report.first_token_s, 0) / (output - 1)
                families["time_per_output_token_seconds"].add(key, per_token)
        if prompt := report.prompt_tokens:
            expected = report.expected_cached_tokens
            families["prompt_tokens"].add(key, prompt)
            families["expected_cached_tokens"].add(key, expected)
            if (cached := report.cached_tokens) is not None:
                families["cached_tokens"].add(key, max(cached, 0))
                families["cache_prediction_error_ratio"].add(key, abs(expected - cached) / prompt)

    def warn(self, model: str, summary: Summary) -> None:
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
        self.registry.register(counters)
        return counters

    def _histograms(
        self, name: str, text: str, labels: Labels, bounds: tuple[float, ...]
    ) -> Histograms:
        histograms = Histograms(f"prefixgate_{name}", text, labels, bounds)
        self.registry.register(histograms)
        return histograms
