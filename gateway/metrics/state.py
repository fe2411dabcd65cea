"""What is already counted elsewhere, read when it is scraped."""

from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from prefixgate.gateway.link.messages import Standing, Tick
from prefixgate.replicas.replica import Replica, State

_VERSION = version("prefixgate")


class ModelState(NamedTuple):
    name: str
    retired: bool
    ready: bool
    queued: int
    index_blocks: int


class Snapshot(NamedTuple):
    """Requests are those of one gateway, so that the pages of a cluster add up."""

    models: list[ModelState]
    replicas: list[Replica]
    in_flight: Mapping[str, int]
    standing: Standing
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
        "Requests that wait in the gateway for a replica.",
        lambda model: model.queued,
    ),
    "index_blocks": (
        "Blocks of prompts in the prefix index.",
        lambda model: model.index_blocks,
    ),
}


class StateCollector(Collector):
    def __init__(self, state: Snapshot, ticks: Collection[Tick]) -> None:
        self._state, self._ticks = state, ticks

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
            "The same for each data-parallel rank of a replica that has several.",
            (*labels, "rank"),
            {
                (*key, str(engine.rank)): self._state.in_flight.get(engine.id, 0)
                for key, r in replicas.items()
                for engine in r.engines
                if engine.rank is not None
            },
        )
        yield _family(
            "tier_cached_tokens_total",
            "Cached tokens by the tier that held them, as the engine counts them.",
            (*labels, "tier"),
            {(*key, tier): n for key, r in replicas.items() for tier, n in r.tier_hits.items()},
        )
        yield _family(
            "tier_size_tokens",
            "What the tier can hold, where that is known. Replicas share a disk.",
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
        standing = self._state.standing
        written = sum(tick.log_written for tick in self._ticks)
        dropped = sum(tick.log_dropped for tick in self._ticks)
        yield _family("build_info", "Always 1.", ("version",), {(_VERSION,): 1})
        yield _family(
            "reloads_total",
            "Reloads of the settings file, by whether they were applied or refused.",
            ("result",),
            {("applied",): standing.applied, ("refused",): standing.refused},
        )
        for name, text, value in (
            ("event_loop_tasks", "Unfinished asyncio tasks.", self._state.tasks),
            ("settings_in_force", "1 if the settings file is in force.", not standing.problem),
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
