"""How many processes a gateway has. Whether the core has its own is chosen once, at the start."""

import os
from contextlib import suppress
from math import ceil
from pathlib import Path
from typing import NamedTuple

from prefixgate.config.server import MAX_WORKERS
from prefixgate.config.settings import Settings
from prefixgate.replicas.plan import Planner

_ENGINES_A_RELAY = 6  # One relay carries this many busy engines with room to spare.
_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


class Layout(NamedTuple):
    relays: int
    apart: (
        bool  # The core and each relay have a process of their own. Only then can relays be added.
    )


async def choose_layout(settings: Settings) -> Layout:
    """A fleet that is discovered, or on Ray, may grow to any size, so it is split from the start.

    Raises SettingsError.
    """
    pools = [pool for model in settings.models for pool in (model, model.prefill_pool) if pool]
    engines = sum(len(pool.urls) + (pool.most_replicas or 0) * pool.ranks for pool in pools)
    auto = settings.server.workers == "auto"
    fills_gpus = any(pool.replicas is None and not pool.run_elsewhere for pool in pools)
    if auto and fills_gpus and _most_relays() > 1:
        plans = await Planner().plan(settings)
        engines = sum(len(plan.model.urls) + plan.count * plan.model.ranks for plan in plans)
    relays = relays_for(settings, engines)
    discovers = bool(settings.ray) or any(pool.dns or pool.kubernetes for pool in pools)
    return Layout(relays=relays, apart=relays > 1 or (auto and discovers))


def relays_for(settings: Settings, engines: int) -> int:
    if isinstance(settings.server.workers, int):
        return settings.server.workers
    wanted = ceil(engines / _ENGINES_A_RELAY)
    return min(wanted, _most_relays()) if wanted > 1 else 1


def _most_relays() -> int:
    """One CPU is left to the core."""
    return max(1, min(_cpus() - 1, MAX_WORKERS))


def _cpus() -> int:
    cpus = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # With no limit, the file says "max".
        quota, period = map(int, _CPU_LIMIT.read_text().split())
        cpus = min(cpus, ceil(quota / period))
    return cpus
