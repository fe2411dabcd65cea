"""How much host memory is really free, and each launched replica's share of it."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prefixgate.config.models import ModelSettings
from prefixgate.replicas.launch.runtime_dir import SHARED_MEMORY

GIB = 2**30
_ROOT = Path("/")
# Estimates. An engine's own processes take 3 to 4 GiB, and more for each further GPU.
_ENGINE_BYTES = 6 * GIB
_ENGINE_SHARED_BYTES = GIB // 4
_USABLE = 0.8  # The rest is for the gateway, the page cache and whatever else runs here.
# The files of cgroup v2 and v1: where they are mounted, the limit, and the use.
_CGROUPS = {
    "": ("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current"),
    "memory": ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes"),
}


def free_bytes() -> tuple[int, int]:
    """Return the free memory within this process's limits, and in /dev/shm, or 0 if unknown."""
    try:
        (kib,) = re.findall(r"MemAvailable: *(\d+)", (_ROOT / "proc/meminfo").read_text())
        return min(int(kib) * 1024, *_below_limits(), 2**62), shutil.disk_usage(SHARED_MEMORY).free
    except (OSError, ValueError):
        return 0, 0


def _below_limits() -> Iterator[int]:
    """Yield the room below each cgroup limit, from this process's own group up to the root."""
    groups = _ROOT / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in _CGROUPS:
            mount, limits, usage = _CGROUPS[controller]
            own = Path(name.lstrip("/"))
            for folder in (_ROOT / mount / group for group in (own, *own.parents)):
                for limit in limits:
                    with suppress(OSError, ValueError):  # "max" is no limit.
                        yield int((folder / limit).read_text()) - _in_use(folder, usage)


def _in_use(group: Path, usage: str) -> int:
    """Return a group's use of memory, without the page cache, which gives way."""
    figures = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    names = ("active_file", "inactive_file")
    cached = sum(int(figures.get(f"total_{name}", figures.get(name, 0))) for name in names)
    return int((group / usage).read_text()) - cached


@dataclass(slots=True, frozen=True)
class Demand:
    """What all the replicas that the settings launch claim of the host's memory."""

    engines: int = 0  # One for each replica, or for each of its GPUs if it has several.
    fixed_bytes: int = 0  # The sum of the tiers whose size is stated.
    weight: float = 0  # The GPUs of the replicas that share what is left.
    sleepers: tuple[ModelSettings, ...] = ()  # An entry for each replica that can be put to sleep.


@dataclass(slots=True)
class _Taken:
    engines: int
    tier_bytes: int
    shared: bool  # Whether its tier is a share of what is left.
    ready: bool = False  # Once it is ready, its memory no longer shows as free.


class MemoryLedger:
    """Divides the host's memory among the tiers of the launched replicas."""

    def __init__(self) -> None:
        self.demand = Demand()
        self._taken: dict[object, _Taken] = {}
        self._total: tuple[int, int] | None = None  # What would be free without our replicas.

    def share(self, weight: float, sleeping_bytes: int = 0) -> int:
        """Return the bytes for the tier of a replica with `weight` GPUs that is about to start.

        `sleeping_bytes` stay free for the weights that sleeping replicas move to host memory.
        """
        taken, demand = self._taken.values(), self.demand
        if self._total is None or all(each.ready for each in taken):
            # While an engine starts, nobody can tell how much it has taken so far.
            ready = [each for each in taken if each.ready]
            tiers, engines = sum(e.tier_bytes for e in ready), sum(e.engines for e in ready)
            memory, shared = free_bytes()
            self._total = memory + tiers + engines * _ENGINE_BYTES, shared + tiers
        memory, shared = self._total
        room = min(
            int((memory - demand.engines * _ENGINE_BYTES - sleeping_bytes) * _USABLE),
            int((shared - demand.engines * _ENGINE_SHARED_BYTES) * _USABLE),
        )
        room -= demand.fixed_bytes
        left = room - sum(each.tier_bytes for each in taken if each.shared)
        return max(0, min(int(room * weight / max(demand.weight, weight)), left))

    def take(self, holder: object, engines: int, tier_bytes: int, *, shared: bool) -> None:
        self._taken[holder] = _Taken(engines, tier_bytes, shared)

    def mark_allocated(self, holder: object) -> None:
        if holder in self._taken:
            self._taken[holder].ready = True

    def release(self, holder: object) -> None:
        self._taken.pop(holder, None)
