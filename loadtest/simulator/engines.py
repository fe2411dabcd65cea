"""The modelled replicas: two models of step time, and a cache with a sliding window."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Literal

from prefixgate.replicas.sim.engine import EngineConfig
from prefixgate.replicas.sim.tiers import PULL_TOKEN_S, LruStore, Tiers
from prefixgate.replicas.sim.timing import Batch, LinearStepTime

_WINDOW_TOKENS = 4096
_WINDOW_SHARE = 0.5  # Of the cache's size, kept beside it for windows.


@dataclass(frozen=True, slots=True)
class Fleet:
    replicas: int = 8
    cache_tokens: int = 430_000
    engine: Literal["linear", "roofline"] = "linear"
    sliding_window: bool = False
    speed: float = 1.0  # Of every engine, against the model's own.
    slow_replicas: int = 0  # This many run at a third of that speed.
    slots: int | None = None  # Sequences at once, if not the model's own; the gateway is told.
    host_tokens: int = 0  # Of each replica.
    disk_tokens: int = 0  # Shared.
    disk_speed: float = 1.0
    prefill_replicas: int = 0  # Beside `replicas`, and alike. A baseline uses them as any other.
    split: Literal["auto", "always"] = "auto"
    transfer_speed: float = 1.0

    @property
    def size(self) -> int:
        return self.replicas + self.prefill_replicas

    @property
    def pull_token_s(self) -> float:
        return PULL_TOKEN_S / self.speed / self.transfer_speed

    def tiers(self, block: int) -> list[Tiers | None]:
        """For each replica. A disk is read through host memory, so it brings some with it."""
        host = (self.host_tokens or (self.cache_tokens if self.disk_tokens else 0)) // block
        disk = LruStore(self.disk_tokens // block) if self.disk_tokens else None
        each = [Tiers(LruStore(host), disk) if host else None for _ in range(self.size)]
        for tiers in filter(None, each):
            tiers.host_token_s /= self.speed
            tiers.disk_token_s /= self.speed * self.disk_speed
        return each

    def config(self, replica: int, block: int, rng: Random) -> EngineConfig:
        speed = self.speed / 3 if replica < self.slow_replicas else self.speed
        if self.engine == "linear":
            linear = LinearStepTime().faster(prefill=speed, decode=speed)
            return EngineConfig(
                self.cache_tokens, block, 8192, self.slots or 256, linear, max_run_steps=64
            )
        roofline = _Roofline(speed, rng)
        return EngineConfig(
            self.cache_tokens, block, 2048, self.slots or 24, roofline, max_run_steps=16
        )


@dataclass(frozen=True, slots=True)
class _Roofline:
    """A step takes the longer of its compute and its memory traffic, give or take 15%."""

    speed: float
    rng: Random

    def __call__(self, batch: Batch) -> float:
        compute = 45e-6 * (batch.prefill_tokens + batch.sequences) + 7e-10 * batch.prefill_positions
        memory = 9e-3 + 35e-9 * batch.context_tokens
        return (1e-3 + max(compute, memory)) * self.rng.lognormvariate(0, 0.15) / self.speed


class Windows:
    """Where a sliding-window model can resume: a hit must end at a window that was kept.

    One is kept at the end of each prompt, and where a prompt parts from those in the cache.
    """

    def __init__(self, cache_tokens: int) -> None:
        self._room = max(1, int(cache_tokens * _WINDOW_SHARE / _WINDOW_TOKENS))
        self._kept: OrderedDict[int, None] = OrderedDict()

    def usable(self, keys: Sequence[int], cached: int) -> int:
        """How many of the `cached` leading blocks give a hit."""
        while cached and keys[cached - 1] not in self._kept:
            cached -= 1
        return cached

    def keep(self, keys: Sequence[int], *depths: int) -> None:
        for depth in filter(None, depths):
            self._kept[keys[depth - 1]] = None
            self._kept.move_to_end(keys[depth - 1])
        while len(self._kept) > self._room:
            self._kept.popitem(last=False)
