"""What is already counted elsewhere, read when it is scraped."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from prefixgate.gateway.pipeline.pool import Pool
from prefixgate.gateway.pipeline.pools import Pools
from prefixgate.gateway.reloading import Reloader
from prefixgate.gateway.tokenlog.writer import TokenLog
from prefixgate.replicas.replica import Replica, State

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
_OF_MODEL: dict[str, tuple[str, Callable[[Pool], float]]] = {
    "model_ready": ("1 if the model has a ready replica, else 0.", lambda pool: pool.ready),
    "queued_requests": (
        "Requests that wait in the gateway for a replica.",
        lambda pool: pool.scheduler.waiting,
    ),
    "index_blocks": (
        "Blocks of prompts in the prefix index.",
        lambda pool: pool.scheduler.indexed_blocks(),
    ),
}


class StateCollector(Collector):
    def __init__(self, pools: Pools, log: TokenLog, reloader: Reloader) -> None:
        self._pools = pools
        self._log = log
        self._reloader = reloader
        self._version = version("prefixgate")

    def collect(self) -> Iterator[Metric]:
        yield from self._of_replicas()
        for name, (text, read) in _OF_MODEL.items():
            values = {(pool.name,): read(pool) for pool in self._pools.serving}
            yield _family(name, text, ("model",), values)
        yield from self._of_gateway()

    def _of_replicas(self) -> Iterator[Metric]:
        labels = ("model", "replica")
        replicas = {(m.replica.model, m.replica.id): m.replica for m in self._pools.members()}
        for name, (text, read) in _OF_REPLICA.items():
            yield _family(name, text, labels, {key: read(r) for key, r in replicas.items()})
        yield _family(
            "requests_in_flight",
            "The gateway's requests that the replica has now.",
            labels,
            {key: self._pools.in_flight(r) for key, r in replicas.items()},
        )
        yield _family(
            "replica_state",
            "1 for the state that the replica is in, and 0 for the others.",
            (*labels, "state"),
            {(*key, s.value): r.state is s for key, r in replicas.items() for s in State},
        )

    def _of_gateway(self) -> Iterator[Metric]:
        log, reloader = self._log, self._reloader
        yield _family("build_info", "Always 1.", ("version",), {(self._version,): 1})
        yield _family(
            "reloads_total",
            "Reloads of the settings file, by whether they were applied or refused.",
            ("result",),
            {("applied",): reloader.applied, ("refused",): reloader.refused},
        )
        for name, text, value in (
            ("event_loop_tasks", "Unfinished asyncio tasks.", len(asyncio.all_tasks())),
            ("settings_in_force", "1 if the settings file is in force.", not reloader.problem),
            ("token_log_records_total", "Records written to the token log.", log.written),
            ("token_log_dropped_records_total", "Records lost to a slow or bad disk.", log.dropped),
        ):
            yield _family(name, text, (), {(): value})


def _family(name: str, text: str, labels: tuple[str, ...], values: Mapping[Any, float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"prefixgate_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
