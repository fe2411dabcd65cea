"""The few figures that the gateway needs from an engine's /metrics."""

import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from prefixgate.routing.messages import EngineLoad

# The page has a thousand lines and is read every few seconds, so only these are parsed.
_SAMPLE = re.compile(
    rb"\nvllm:(num_requests_running|num_requests_waiting|(?:kv|gpu)_cache_usage_perc|"
    rb"(?:prompt|generation)_tokens_total|(?:external_)?prefix_cache_queries_total)"
    rb"(?:\{.*\})? +(\S+)"
)
_GAUGE_OF_RANK = re.compile(
    rb"\nvllm:(num_requests_running|num_requests_waiting|(?:kv|gpu)_cache_usage_perc)"
    rb'\{(?:.*,)?engine="(\d{1,4})".*\} +(\S+)'
)
_CACHE_INFO = re.compile(rb"\nvllm:cache_config_info\{(.*)\}")
_HOST_TOKENS = re.compile(
    rb'\nvllm:kv_offload_config_info\{.*cpu_kv_cache_size_tokens="(\d{1,15})"'
)
_BY_TIER = re.compile(rb'\nvllm:prompt_tokens_cached_by_source_total\{.*source="(\w+)".*\} +(\S+)')
_LOADS = re.compile(
    rb"\nvllm:kv_offload_((?:load|tiering_read)_(?:bytes|time))_total(?:\{.*\})? +(\S+)"
)
_TIER_NAMES = {b"device": "gpu", b"host": "host", b"disk": "disk"}  # Any other is `remote`.
_NUMERIC_LABEL = re.compile(rb'(\w+)="(\d{1,15})"')


@dataclass(slots=True, frozen=True)
class Metrics:
    """Whatever the page lacks is None."""

    load: EngineLoad | None
    tokens: float | None  # Prompt and generated tokens since the engine started.
    block_size: int | None
    cache_tokens: int | None
    host_tokens: int | None = None
    hits: dict[str, int] = field(default_factory=dict)  # Cached tokens so far, by tier.
    ranks: dict[int, EngineLoad] = field(default_factory=dict)  # By number, if there are several.

    @property
    def busy(self) -> bool:
        return self.load is not None and self.load.running + self.load.waiting > 0


def parse_metrics(page: bytes) -> Metrics:
    page = b"\n" + page
    samples = _by_name(_SAMPLE.findall(page))

    load = _load(samples)
    ranks = _loads_by_rank(page) if len(samples[b"num_requests_running"]) > 1 else {}
    tokens = samples[b"prompt_tokens_total"] + samples[b"generation_tokens_total"]

    info = _CACHE_INFO.search(page)
    labels = {name: int(value) for name, value in _NUMERIC_LABEL.findall(info[1] if info else b"")}
    block = labels.get(b"block_size", 0)
    blocks = labels.get(b"num_gpu_blocks", 0) // (len(ranks) or 1)  # vLLM sums it over the ranks.
    capacity = labels.get(b"kv_cache_size_tokens") or blocks * block

    sizes = [int(size) for size in _HOST_TOKENS.findall(page)]
    # An engine with any tier asks it for whatever the GPU lacks.
    asked_below = samples[b"external_prefix_cache_queries_total"]
    none = sum(samples[b"prefix_cache_queries_total"]) and asked_below and not sum(asked_below)
    host = sum(sizes) // (len(ranks) or 1) if sizes else 0 if none else None
    hits: Counter[str] = Counter()
    for source, counts in _by_name(_BY_TIER.findall(page)).items():
        hits[_TIER_NAMES.get(source, "remote")] += int(sum(counts))
    total = sum(tokens) if tokens else None
    return Metrics(load, total, block or None, capacity or None, host, dict(hits), ranks)


def _load(samples: defaultdict[bytes, list[float]]) -> EngineLoad | None:
    if not (running := samples[b"num_requests_running"]):
        return None
    usage = samples[b"kv_cache_usage_perc"] or samples[b"gpu_cache_usage_perc"] or [0]
    waiting = samples[b"num_requests_waiting"]
    return EngineLoad(int(sum(running)), int(sum(waiting)), min(max(usage), 1))


def _loads_by_rank(page: bytes) -> dict[int, EngineLoad]:
    found: defaultdict[int, list[tuple[bytes, bytes]]] = defaultdict(list)
    for name, number, value in _GAUGE_OF_RANK.findall(page):
        found[int(number)].append((name, value))
    loads = {number: load for number, each in found.items() if (load := _load(_by_name(each)))}
    return loads if len(loads) > 1 else {}


def load_speeds(page: bytes) -> dict[str, float]:
    """Bytes a second, for each tier that has loaded anything."""
    sums = {name: sum(each) for name, each in _by_name(_LOADS.findall(b"\n" + page)).items()}
    return {
        tier: sums.get(stem + b"_bytes", 0) / seconds
        for tier, stem in (("host", b"load"), ("disk", b"tiering_read"))
        if (seconds := sums.get(stem + b"_time"))
    }


def _by_name(found: list[tuple[bytes, bytes]]) -> defaultdict[bytes, list[float]]:
    samples: defaultdict[bytes, list[float]] = defaultdict(list)
    for name, text in found:
        with suppress(ValueError):
            if 0 <= (value := float(text)) < 2**63:
                samples[name].append(value)
    return samples
