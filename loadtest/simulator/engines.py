"""The modelled replicas: their step times, their caches, and the requests in flight on them."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Literal, Protocol

from prefixgate.loadtest.simulator.workload import TraceCall
from prefixgate.replicas.sim.engine import EngineConfig, SimEngine
from prefixgate.replicas.sim.tiers import PULL_TOKEN_S, LruStore, SimTiers
from prefixgate.replicas.sim.work import SimRequest, StepResult
from prefixgate.routing.messages import EngineLoad
from prefixgate.routing.profile import Batch, EngineProfile, LinearStepTime

_WINDOW_TOKENS = 4096
_WINDOW_SHARE = 0.5  # This share of the cache's size is kept beside it for windows.


@dataclass(frozen=True, slots=True)
class FleetSpec:
    """The size, speed and caches of a modelled fleet."""

    replicas: int = 8
    cache_tokens: int = 430_000
    engine: Literal["linear", "roofline"] = "linear"
    sliding_window: bool = False
    speed: float = 1.0  # It multiplies the speed of every engine.
    slow_replicas: int = 0  # This many run at a third of that speed.
    slots: int | None = None  # If set, engines run this many sequences, and the gateway is told.
    step_tokens: int | None = None  # If set, this is the most that a step computes.
    step_time: LinearStepTime = field(default_factory=LinearStepTime)  # This is before `speed`.
    tokens_per_step: float = 1.0
    drafts: int = 0
    host_tokens: int = 0  # Each replica has a host tier of this size.
    disk_tokens: int = 0  # All replicas share a disk of this size.
    disk_speed: float = 1.0
    load_speed: float = 1.0  # It multiplies the speed of both tiers.
    replies_in_tiers: bool = False
    # These come on top of `replicas` and are built alike. A baseline uses them like any other.
    prefill_replicas: int = 0
    split: Literal["auto", "always"] = "auto"
    transfer_speed: float = 1.0

    @property
    def size(self) -> int:
        return self.replicas + self.prefill_replicas

    @property
    def pull_token_s(self) -> float:
        return PULL_TOKEN_S / self.speed / self.transfer_speed

    @property
    def profile(self) -> EngineProfile:
        """That of each engine. A disk is read through host memory, so it brings a host tier."""
        usual, linear = EngineProfile(), self.engine == "linear"
        return EngineProfile(
            step_time=self.step_time.faster(prefill=self.speed, decode=self.speed),
            host_token_s=usual.host_token_s / (self.speed * self.load_speed),
            disk_token_s=usual.disk_token_s / (self.speed * self.load_speed * self.disk_speed),
            step_tokens=self.step_tokens or (usual.step_tokens if linear else 2048),
            tokens_per_step=self.tokens_per_step,
            drafts=self.drafts,
            max_sequences=self.slots or (usual.max_sequences if linear else 24),
            cache_tokens=self.cache_tokens,
            host_tokens=self.host_tokens or (self.cache_tokens if self.disk_tokens else 0),
            disk_tokens=self.disk_tokens,
        )

    def tiers(self, block: int) -> list[SimTiers | None]:
        """Build each replica's tiers."""
        profile = self.profile
        host = profile.host_tokens // block
        disk = LruStore(profile.disk_tokens // block) if profile.disk_tokens else None
        each = [SimTiers(LruStore(host), disk) if host else None for _ in range(self.size)]
        for tiers in filter(None, each):
            tiers.host_token_s, tiers.disk_token_s = profile.host_token_s, profile.disk_token_s
        return each

    def config(self, replica: int, block: int, rng: Random) -> EngineConfig:
        fleet = replace(self, speed=self.speed / 3) if replica < self.slow_replicas else self
        config = EngineConfig.of(fleet.profile, block_size=block, max_run_steps=64)
        config = replace(config, offloads_output=self.replies_in_tiers)
        if self.engine == "linear":
            return config
        return replace(config, step_time=_Roofline(fleet.speed, rng), max_run_steps=16)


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
    """The places where a sliding-window model can resume, at one of which a hit must end.

    A window is kept at the end of each prompt, and where a prompt parts from those in the cache.
    """

    def __init__(self, cache_tokens: int) -> None:
        self._room = max(1, int(cache_tokens * _WINDOW_SHARE / _WINDOW_TOKENS))
        self._kept: OrderedDict[int, None] = OrderedDict()

    def usable(self, keys: Sequence[int], cached: int) -> int:
        """Return how many of the `cached` leading blocks give a hit."""
        while cached and keys[cached - 1] not in self._kept:
            cached -= 1
        return cached

    def keep(self, keys: Sequence[int], *depths: int) -> None:
        for depth in filter(None, depths):
            self._kept[keys[depth - 1]] = None
            self._kept.move_to_end(keys[depth - 1])
        while len(self._kept) > self._room:
            self._kept.popitem(last=False)


@dataclass(slots=True, eq=False)
class Flight:
    """One request on its way through the fleet."""

    call: TraceCall
    keys: list[int]  # These are the call's keys, made distinct for each replay of a session.
    arrival: float
    session: Iterator[TraceCall] | None = None  # It yields the calls that follow this one.
    salt: int = 0
    expected_cached: int = 0
    label: str = ""
    # If this is set, the request only computes that one's prompt.
    second_leg: "Flight | None" = None
    remote_hit: int | None = None  # If it had a first leg, that found this many tokens cached.
    replica: int | None = None  # It is the number of the last one that took it.
    resumed: bool = False  # It goes on from where a background request was stopped.


class SimReplica:
    def __init__(self, number: int, engine: SimEngine[Flight], windows: Windows | None) -> None:
        self.number = number
        self.engine = engine
        self.stated_slots: int | None = None
        self.pull_token_s = 0.0
        self.gauges = EngineLoad(0, 0, 0.0)
        self._windows = windows
        self._block = engine.config.block_size

    def publish_gauges(self) -> None:
        """Update the gauges. As in vLLM, they show the end of the last step and nothing since."""
        engine = self.engine
        self.gauges = EngineLoad(len(engine.running), engine.held_back, engine.usage)

    def cached_tokens(self, flight: Flight, *, tiers: bool) -> int:
        """Return what a perfect index would say, counting the prompts that wait here too."""
        blocks = self._cached_blocks(flight, tiers=tiers)
        if self._windows is not None:
            blocks = self._windows.usable(flight.keys, blocks)
        return blocks * self._block

    def add(self, flight: Flight, now: float) -> SimRequest[Flight]:
        call, flight.replica = flight.call, self.number
        request = SimRequest(flight.keys, call.prompt_tokens, call.output_tokens, flight)
        if call.background:
            request.max_offload_tokens = 0
        if flight.remote_hit is not None:
            request.pull_token_s = self.pull_token_s
        if self._windows is not None:
            blocks = self._cached_blocks(flight, tiers=True)
            request.hit_limit = self._windows.usable(flight.keys, blocks) * self._block
            self._windows.keep(flight.keys, blocks, call.prompt_tokens // self._block)
        self.engine.add(request, now)
        return request

    def _cached_blocks(self, flight: Flight, *, tiers: bool) -> int:
        keys, match = flight.keys, self.engine.cache.match
        limit = (flight.call.prompt_tokens - 1) // self._block
        if not limit:
            return 0
        blocks = 0
        if match(keys[:1]):
            blocks = bisect_left(keys, True, 1, limit, key=lambda key: not match((key,)))
        for other in (*self.engine.running[-1:], *self.engine.waiting):
            end = min(limit, other.prompt_tokens // self._block)
            while blocks < end and other.keys[blocks] == keys[blocks]:
                blocks += 1
        if tiers and (below := self.engine.tiers) is not None:
            blocks += sum(below.match(keys[blocks:limit]))
        return blocks


# A verdict is a flight and the replica that it goes to, or None if it is refused.
Verdict = tuple[Flight, SimReplica | None]


class Router(Protocol):
    @property
    def wake_at(self) -> float:
        """The time at which `wake` next has something to do, or infinity."""

    def arrive(self, flight: Flight, now: float) -> list[Verdict]: ...

    def stepped(self, replica: SimReplica, step: StepResult[Flight]) -> None: ...

    def wake(self, now: float) -> list[Verdict]: ...
