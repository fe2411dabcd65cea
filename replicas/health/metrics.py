"""The few figures that the gateway needs from an engine's /metrics."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from prefixgate.routing.messages import EngineLoad

# The page has a thousand lines and is read every few seconds, so only these are parsed.
_SAMPLE = re.compile(
    rb"\nvllm:(num_requests_running|num_requests_waiting|(?:kv|gpu)_cache_usage_perc|"
    rb"prompt_tokens_total|generation_tokens_total)(?:\{.*\})? +(\S+)"
)
_CACHE_INFO = re.compile(rb"\nvllm:cache_config_info\{(.*)\}")
_NUMERIC_LABEL = re.compile(rb'(\w+)="(\d{1,15})"')


@dataclass(slots=True, frozen=True)
class Metrics:
    """Whatever the page lacks is None."""

    load: EngineLoad | None
    tokens: float | None  # Prompt and generated tokens since the engine started.
    block_size: int | None
    cache_tokens: int | None

    @property
    def busy(self) -> bool:
        return self.load is not None and self.load.running + self.load.waiting > 0


def parse_metrics(page: bytes) -> Metrics:
    page = b"\n" + page
    samples: defaultdict[bytes, list[float]] = defaultdict(list)
    for name, text in _SAMPLE.findall(page):
        with suppress(ValueError):
            if 0 <= (value := float(text)) < 2**63:
                samples[name].append(value)

    load = None
    if running := samples[b"num_requests_running"]:
        usage = samples[b"kv_cache_usage_perc"] or samples[b"gpu_cache_usage_perc"] or [0]
        waiting = samples[b"num_requests_waiting"]
        load = EngineLoad(int(sum(running)), int(sum(waiting)), min(max(usage), 1))
    tokens = samples[b"prompt_tokens_total"] + samples[b"generation_tokens_total"]

    info = _CACHE_INFO.search(page)
    labels = {name: int(value) for name, value in _NUMERIC_LABEL.findall(info[1] if info else b"")}
    block = labels.get(b"block_size", 0)
    capacity = labels.get(b"kv_cache_size_tokens") or labels.get(b"num_gpu_blocks", 0) * block
    return Metrics(load, sum(tokens) if tokens else None, block or None, capacity or None)
