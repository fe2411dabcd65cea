"""The series of vLLM's /metrics that a router reads."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client import Metric

from prefixgate.replicas.sim.choice import SimChoice
from prefixgate.replicas.sim.engine import SimEngine
from prefixgate.replicas.sim.flags import Flags

_BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 40.0, 160.0)
_BOUND_LABELS = (*map(str, _BOUNDS_S), "+Inf")
_FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")


class _Histogram:
    def __init__(self) -> None:
        self.counts = [0] * len(_BOUND_LABELS)
        self.total = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(_BOUNDS_S, seconds)] += times
        self.total += seconds * times


class Page:
    """The series of all ranks, with each family's together."""

    def __init__(self, ranks: list["SimMetrics"]) -> None:
        self._ranks = ranks

    def collect(self) -> Iterator[Metric]:
        for family, *others in zip(*(rank.collect() for rank in self._ranks), strict=True):
            family.samples += [sample for other in others for sample in other.samples]
            yield family


class SimMetrics:
    """A Prometheus collector over plain numbers, which cost less a token than its own types."""

    def __init__(self, flags: Flags, host_blocks: int = 0, rank: int = 0) -> None:
        self._host_tokens = host_blocks * flags.engine.block_size
        self._from_host = self._from_disk = self._pulled = 0
        self._flags = flags
        self._labels = {"engine": str(rank), "model_name": flags.served_model_name[0]}
        self._running = self._waiting = self._preemptions = 0
        self._usage = 0.0
        self._prompt_tokens = self._queried = self._cached = self._generated = self._accepted = 0
        self._finished: Counter[str] = Counter(dict.fromkeys(_FINISH_REASONS, 0))
        self._first_token, self._between_tokens = _Histogram(), _Histogram()
        self._queue, self._prefill, self._whole = _Histogram(), _Histogram(), _Histogram()
        self.late_s = 0.0
        self.sleep_level: int | None = None
        self.adapter_loads = 0

    def record_state(self, engine: SimEngine[SimChoice]) -> None:
        """As in vLLM, gauges keep their last values while the engine is stuck."""
        self._running = len(engine.running)
        self._waiting = engine.held_back
        self._usage, self._preemptions = engine.usage, engine.preemptions

    def record_tokens(self, first: int, later: int, step_s: float) -> None:
        self._generated += first + later
        self._between_tokens.observe(step_s, later)

    def record_drafts(self, accepted: int) -> None:
        self._generated += accepted
        self._accepted += accepted

    def record_first_token(self, choice: SimChoice, now: float) -> None:
        request = choice.request
        self._prompt_tokens += request.prompt_tokens
        self._queried += request.prompt_tokens if request.hit_limit is None else 0
        self._cached += request.cached_tokens
        self._from_host += request.host_tokens
        self._from_disk += request.disk_tokens
        self._pulled += request.pulled_tokens
        self._first_token.observe(now - request.arrived_at)

    def record_finish(self, choice: SimChoice, reason: str, now: float) -> None:
        request = choice.request
        self._finished[reason] += 1
        self._whole.observe(now - request.arrived_at)
        if request.scheduled_at is not None and request.first_token_at is not None:
            self._queue.observe(request.scheduled_at - request.arrived_at)
            self._prefill.observe(request.first_token_at - request.scheduled_at)

    def collect(self) -> Iterator[Metric]:
        family, loaded = self._family, self._from_host + self._from_disk
        local = self._cached - loaded
        yield family("num_requests_running", "gauge", self._running)
        yield family("num_requests_waiting", "gauge", self._waiting)
        reasons = {"capacity": self._waiting, "deferred": 0}
        yield family("num_requests_waiting_by_reason", "gauge", reasons, "reason")
        yield family("kv_cache_usage_perc", "gauge", self._usage)
        yield family("prefix_cache_queries", "counter", self._queried)
        yield family("prefix_cache_hits", "counter", local)
        asked_below = self._queried - local if self._host_tokens else 0
        yield family("external_prefix_cache_queries", "counter", asked_below)
        yield family("external_prefix_cache_hits", "counter", loaded)
        yield family("num_preemptions", "counter", self._preemptions)
        yield family("prompt_tokens", "counter", self._prompt_tokens)
        sources = {
            "local_compute": self._prompt_tokens - self._cached - self._pulled,
            "local_cache_hit": local,
            "external_kv_transfer": loaded + self._pulled,
        }
        yield family("prompt_tokens_by_source", "counter", sources, "source")
        yield family("prompt_tokens_cached", "counter", self._cached)
        tiers = {"device": local, "host": self._from_host, "disk": self._from_disk}
        yield family("prompt_tokens_cached_by_source", "counter", tiers, "source")
        if self._host_tokens:
            sizes = {str(self._host_tokens): 1}
            yield family("kv_offload_config_info", "gauge", sizes, "cpu_kv_cache_size_tokens")
        yield family("generation_tokens", "counter", self._generated)
        if self._flags.speculative_config:
            yield family("spec_decode_num_accepted_tokens", "counter", self._accepted)
        yield family("request_success", "counter", self._finished, "finished_reason")
        yield self._histogram("time_to_first_token_seconds", self._first_token)
        yield self._histogram("inter_token_latency_seconds", self._between_tokens)
        yield self._histogram("e2e_request_latency_seconds", self._whole)
        yield self._histogram("request_queue_time_seconds", self._queue)
        yield self._histogram("request_prefill_time_seconds", self._prefill)
        yield self._cache_info()
        levels = {"awake": None, "weights_offloaded": 1, "discard_all": 2}
        states = {name: float(self.sleep_level == level) for name, level in levels.items()}
        yield family("engine_sleep_state", "gauge", states, "sleep_state")
        if self._host_tokens and self._flags.kv_transfer_config.folder:
            yield family(
                "kv_offload_tiering_chunk_queries", "counter", {"1:fs": asked_below}, "tier"
            )
        loads = Metric("sim:adapter_loads", "Adapters read into memory.", "counter")
        loads.add_sample("sim:adapter_loads_total", {}, self.adapter_loads)
        yield loads
        late_s = self.late_s / self._flags.data_parallel_size  # The ranks share one event loop.
        late = Metric("sim:late_seconds", "Time during which a step was overdue.", "counter")
        late.add_sample("sim:late_seconds_total", {"engine": self._labels["engine"]}, late_s)
        yield late

    def _family(
        self, name: str, kind: str, value: float | Mapping[str, float], label: str = ""
    ) -> Metric:
        metric = Metric(f"vllm:{name}", "Simulated.", kind)
        sample = metric.name + ("_total" if kind == "counter" else "")
        if isinstance(value, Mapping):
            for key, each in value.items():
                metric.add_sample(sample, {**self._labels, label: key}, each)
        else:
            metric.add_sample(sample, self._labels, value)
        return metric

    def _histogram(self, name: str, histogram: _Histogram) -> Metric:
        metric = Metric(f"vllm:{name}", "Simulated.", "histogram")
        for bound, count in zip(_BOUND_LABELS, accumulate(histogram.counts), strict=True):
            metric.add_sample(f"{metric.name}_bucket", {**self._labels, "le": bound}, count)
        metric.add_sample(f"{metric.name}_count", self._labels, sum(histogram.counts))
        metric.add_sample(f"{metric.name}_sum", self._labels, histogram.total)
        return metric

    def _cache_info(self) -> Metric:
        engine = self._flags.engine
        # vLLM's figures include the block that it keeps back.
        blocks = engine.cache_tokens // engine.block_size + 1
        labels = {
            "block_size": engine.block_size,
            "enable_prefix_caching": True,
            "engine": self._labels["engine"],
            "kv_cache_size_tokens": blocks * engine.block_size,
            "num_gpu_blocks": blocks * self._flags.data_parallel_size,
            "sliding_window": None,
        }
        metric = Metric("vllm:cache_config_info", "Simulated.", "gauge")
        metric.add_sample(metric.name, {key: str(value) for key, value in labels.items()}, 1)
        return metric
