"""How many relays `server.workers: auto` stands for."""

import os
from contextlib import suppress
from math import ceil
from pathlib import Path

from prefixgate.config.server import MAX_WORKERS
from prefixgate.config.settings import Settings

_REPLICAS_A_RELAY = 6  # Busy ones, with room to spare: see docs/results.md.
_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def relays_for(settings: Settings, replicas: int | None = None) -> int:
    """Without `replicas`, for as many as the settings name. One CPU is left to the core."""
    if isinstance(settings.server.workers, int):
        return settings.server.workers
    if replicas is None:
        replicas = sum(len(m.urls) + (m.replicas or 0) * m.ranks for m in settings.models)
    wanted = min(ceil(replicas / _REPLICAS_A_RELAY), MAX_WORKERS)
    return max(1, min(wanted, _cpus() - 1)) if wanted > 1 else 1


def _cpus() -> int:
    cpus = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # No limit reads "max".
        quota, period = map(int, _CPU_LIMIT.read_text().split())
        cpus = min(cpus, ceil(quota / period))
    return cpus
