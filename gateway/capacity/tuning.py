"""Searches for the engine settings with which a fleet has the most capacity.

A few minutes on one replica cannot show the capacity of a fleet whose caches are full. They do
show how fast the engine is. So each setting is measured on one replica, an engine profile is
fitted to that, and the simulator finds the fleet's capacity with the profile.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from statistics import fmean
from time import monotonic
from typing import Any

import msgspec
from msgspec import structs

from prefixgate.config.engine_args import flag_value, flag_values, parse_size
from prefixgate.config.errors import SettingsError
from prefixgate.config.models import MOST_DRAFTS, SPECULATIVE_FLAGS, ModelSettings
from prefixgate.config.settings import Settings
from prefixgate.gateway.capacity.changes import KV_DTYPE, STEP_TOKENS, Change
from prefixgate.gateway.capacity.measuring import Measurement, cut_to_context, measure
from prefixgate.gateway.doctor.harness import StepFailed
from prefixgate.loadtest.simulator.engines import FleetSpec
from prefixgate.loadtest.simulator.fit import Fit, fit
from prefixgate.loadtest.simulator.run import IN_TIME, Scenario, Series
from prefixgate.loadtest.simulator.workload import (
    Recorded,
    TraceError,
    Workload,
    for_speed,
    sped_up,
)
from prefixgate.routing.speculation import Drafting, draft_schedule

TIE = 0.03  # A smaller difference in capacity is always called a tie.

_HALVES = (slice(0, None, 2), slice(1, None, 2))
_USUAL_STEP_TOKENS = (8192, 2048)  # vLLM chooses one of these by the GPU, and does not say which.
_STEP_TOKENS = (512, 1024, 2048, 4096, 8192, 16384)
_MIXES = 2  # At most this many mixes of the finer settings are measured.
_NEAR = 0.85  # An engine with this share of the best capacity may still win with them.
_LIGHT = 16  # If nothing meets the targets, mixes are compared at this part of the usual load.
_AMBITION = 1.1  # Mixes are compared at this many times the best capacity so far.
_SIMULATED_REPLICAS, _MOST_GPUS_A_REPLICA = 4, 8
_MOST_RUN_REQUESTS = 10_000
_HEADROOM = 2  # A setting can show this many times the best capacity, however long its runs get.
_CLOSE_LOADS = 1.16  # The capacity is interpolated between two loads that are within this factor.
# A log that is too quiet to fill the fleet is sped up in steps of this size, down to this length.
_SPEED_UP_STEP, _SHORTEST_LOG_S = 8.0, 60.0
# The time is shared among the usual number of settings, and each replay is within these limits.
_USUAL_TRIES, _SHORTEST_REPLAY_S, _LONGEST_REPLAY_S = 7, 15.0, 600.0
_THOROUGH_S, _THOROUGH_SEEDS = 900, 3  # With this much time, a capacity is a mean over seeds.


class Outcome(msgspec.Struct, kw_only=True):
    """What one setting gave. It has a capacity from each half of its requests, or a failure."""

    change: Change
    capacities: list[float] = []
    failure: str | None = None
    engine: FleetSpec = FleetSpec()  # It was fitted to the first of those halves.
    context_tokens: int = 0
    reply_error: float = 0.0
    logprobs: list[float] = []

    @property
    def capacity(self) -> float:
        return fmean(self.capacities or [0])

    @property
    def capacity_text(self) -> str:
        return f"{self.capacity:,.0f}" if self.capacity >= 100 else f"{self.capacity:.3g}"

    def beats(self, other: "Outcome") -> bool:
        """Whether it is ahead by more than a tie, and by more than the two halves disagree."""
        if not (self.capacity and other.capacity):
            return self.capacity > 0
        # Gains over a capacity near zero disagree wildly, so a clear gap decides by itself.
        gap = min(self.capacities) - max(other.capacities)
        spreads = (max(it.capacities) - min(it.capacities) for it in (self, other))
        if gap > max(TIE * other.capacity, *spreads):
            return True
        if not all(other.capacities):
            return False
        gains = [
            ours / theirs - 1
            for ours, theirs in zip(self.capacities, other.capacities, strict=True)
        ]
        return fmean(gains) > max(TIE, max(gains) - min(gains))


class Notes(msgspec.Struct):
    """What a search has found so far. It is saved after each setting."""

    until: float | None = None  # It uses the log up to this Unix time, however that has grown.
    requests: int = 0  # The log had this many by then.
    seeds: int = 1  # Each capacity is a mean over this many.
    filled: bool = True  # Whether the traffic could fill the fleet with the present settings.
    speed_up: float = 1.0  # The log is simulated this many times faster than it was recorded.
    outcomes: list[Outcome] = []

    @classmethod
    def read(cls, path: Path) -> "Notes":
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except (OSError, msgspec.MsgspecError):
            return cls()

    def save(self, path: Path) -> None:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            (new := path.with_suffix(".new")).write_bytes(msgspec.json.encode(self))
            new.replace(path)
        except OSError as error:
            raise SettingsError(
                f"The search cannot be saved in {path.parent}: {error.strerror}. "
                "Set `server.state_dir` to a folder that can be written."
            ) from None


@dataclass(frozen=True, slots=True, kw_only=True)
class Subject:
    """What is tuned, and for which traffic."""

    settings: Settings
    model: ModelSettings
    replicas: int  # The fleet has this many with the present settings.
    workload: Workload


class Search:
    """Changes one thing at a time, and keeps each change that beats the best so far."""

    def __init__(
        self, subject: Subject, notes: Notes, save: Callable[[], None], say: Callable[[str], None]
    ) -> None:
        self.tried: list[Outcome] = []
        self.best: Outcome | None = None
        self.finished = False
        self._subject, self._notes, self._save, self._say = subject, notes, save, say
        self._deadline = inf
        self._overhead_s = 0.0  # The last setting took this long apart from its replay.

    async def run(self, seconds: float, *, lossy: bool) -> None:
        """Search until the end, or until the time is up. What has been found stays either way."""
        self._deadline = monotonic() + seconds
        if not self._notes.outcomes:
            self._notes.seeds = _THOROUGH_SEEDS if seconds >= _THOROUGH_S else 1
            self._notes.speed_up, self._notes.filled = 1.0, True
        try:
            async with asyncio.timeout(seconds):
                await self._search(lossy=lossy)
        except TimeoutError:
            return
        self.finished = True

    async def _search(self, *, lossy: bool) -> None:
        if (first := await self._try(Change())).failure:
            return
        self.best, model = first, self._subject.model
        if flag_values(model.engine_args, *SPECULATIVE_FLAGS) is None:
            await self._speculation()
        await self._parallelism()
        await self._finer_settings()
        if first.engine.host_tokens and all(it.change.replies is None for it in self.tried):
            await self._wins(replies=not model.cache.replies)
        if lossy and not (flag_value(model.engine_args, KV_DTYPE) or "").startswith("fp8"):
            await self._wins(fp8=True)

    async def _speculation(self) -> None:
        if self._subject.model.drafting:
            await self._wins(speculation="off")
        elif not await self._wins(speculation="suffix") and self.tried[-1].failure:
            await self._wins(speculation="ngram")  # Older engines have only this.

    async def _finer_settings(self) -> None:
        """Measure the mix of finer settings of which the simulator expects most, while that wins.

        Each of them may gain less than the noise of a measurement, and some pay only with more
        GPUs. So they are chosen together, on each measured engine that is near the best.
        """
        for attempt in range(_MIXES):
            assert self.best is not None
            near = [it for it in self.tried if it.capacity >= _NEAR * self.best.capacity]
            bases = [self.best] if attempt else [it for it in near if not it.failure]
            mixes = [await self._best_mix(base) for base in bases]
            share, change = max(mixes, key=lambda mix: mix[0])
            if (attempt and share < IN_TIME) or not await self._wins(**structs.asdict(change)):
                return

    async def _best_mix(self, base: Outcome) -> tuple[float, Change]:
        """Change one setting of `base` after another. Return the best new mix, with its share."""
        shares = {base.change: await self._forecast(base, base.change)}
        for choices in _finer_choices(base.change.applied(self._subject.model), base.engine):
            best = max(shares, key=shares.__getitem__)
            for change in (structs.replace(best, **fields) for fields in choices):
                shares[change] = await self._forecast(base, change)
        new = [it for it in shares if all(it != outcome.change for outcome in self.tried)]
        best = max(new, key=shares.__getitem__)
        return shares[best], best

    async def _forecast(self, base: Outcome, change: Change) -> float:
        """Return the share in time, a little above the best capacity, on the engine of `base`."""
        assert self.best is not None
        model = change.applied(self._subject.model)
        engine = replace(
            _with_drafts(base.engine, model.drafting.drafts if model.drafting else 0),
            step_tokens=change.step_tokens or base.engine.step_tokens,
            replies_in_tiers=model.cache.replies,
        )
        series, scale = self._series(model, engine, base.context_tokens)
        load = _AMBITION * self.best.capacity / scale or series.scenario.workload.load / _LIGHT
        return (await asyncio.to_thread(replace(series, seeds=1).at, load)).in_time

    async def _parallelism(self) -> None:
        model = self._subject.model
        present, total = model.tensor_parallel, self._subject.replicas * model.tensor_parallel
        if model.gpus_per_replica != present or model.prefill:
            return  # It runs on the CPU or on a part of a GPU, or is divided in other ways too.
        gpus = present
        while (gpus := 2 * gpus) <= min(total, _MOST_GPUS_A_REPLICA):
            await self._wins(gpus=gpus)
            if self.best and self.best.beats(self.tried[-1]):  # After a tie, more may still win.
                break
        # If more GPUs did not win, halve them for as long as that wins.
        while self._model_now().tensor_parallel == present and present % 2 == 0:
            present //= 2
            await self._wins(gpus=present)

    def _model_now(self) -> ModelSettings:
        assert self.best is not None
        return self.best.change.applied(self._subject.model)

    async def _wins(self, **fields: object) -> bool:
        """Try these fields of a `Change` on top of the best so far, and keep them if they win."""
        assert self.best is not None
        outcome = await self._try(structs.replace(self.best.change, **fields))
        if outcome.beats(self.best):
            self.best = outcome
        return self.best is outcome

    async def _try(self, change: Change) -> Outcome:
        outcome = next((each for each in self._notes.outcomes if each.change == change), None)
        if outcome is None:
            outcome = await self._measure(change)
            if self.best or not outcome.failure:  # A fault in the present settings can be mended.
                self._notes.outcomes.append(outcome)
                self._save()
        self.tried.append(outcome)
        found = "it failed" if outcome.failure else f"its capacity is {outcome.capacity_text}"
        self._say(f"Setting {len(self.tried)} ({change.in_words()}): {found}.")
        return outcome

    async def _measure(self, change: Change) -> Outcome:
        began, subject = monotonic(), self._subject
        left_s = self._deadline - began
        share_s = left_s / max(3, _USUAL_TRIES - len(self.tried)) - self._overhead_s
        seconds = min(_LONGEST_REPLAY_S, max(_SHORTEST_REPLAY_S, share_s))
        if self._overhead_s + seconds > left_s:
            raise TimeoutError
        self._say(
            f"Launching a replica for setting {len(self.tried) + 1} ({change.in_words()}), to "
            f"replay for {seconds:,.0f} s. {left_s / 60:.1f} minutes are left."
        )
        try:
            model, scored = change.applied(subject.model), change.fp8 or not self.tried
            found = await measure(subject.settings, model, subject.workload, seconds, scored=scored)
            outcome = await self._outcome_of(change, model, found)
        except (StepFailed, SettingsError, TraceError) as error:
            return Outcome(change=change, failure=str(error))
        self._overhead_s = max(0, monotonic() - began - seconds)
        return outcome

    async def _outcome_of(
        self, change: Change, model: ModelSettings, found: Measurement
    ) -> Outcome:
        usual = [self.tried[0].engine.profile.step_tokens] if self.tried else _USUAL_STEP_TOKENS
        fleets = list(_possible_engines(model, found, usual))
        fits = []
        for half in _HALVES:
            each = [await _fitted(found, fleet, half) for fleet in fleets]
            fits.append(
                min(each, key=lambda it: round(it.reply_error + (it.first_token_error or 0), 2))
            )
            fleets = [fleets[each.index(fits[-1])]]
        return Outcome(
            change=change,
            capacities=[
                await self._capacity(model, it.fleet, found.context_tokens, half)
                for half, it in enumerate(fits)
            ],
            engine=fits[0].fleet,
            context_tokens=found.context_tokens,
            reply_error=fmean(it.reply_error for it in fits),
            logprobs=found.logprobs,
        )

    def _series(
        self, model: ModelSettings, engine: FleetSpec, context_tokens: int, half: int = 0
    ) -> tuple[Series, float]:
        """Return a few of the fleet's GPUs to simulate, and what their load is multiplied by."""
        subject, notes = self._subject, self._notes
        ratio = subject.model.tensor_parallel / model.tensor_parallel
        replicas = max(1, int(subject.replicas * ratio))
        simulated = max(1, int(min(subject.replicas, _SIMULATED_REPLICAS) * ratio))
        scale = replicas / simulated
        fleet = replace(engine, replicas=simulated, disk_tokens=int(engine.disk_tokens / scale))
        workload = for_speed(cut_to_context(subject.workload, context_tokens))
        if isinstance(workload, Recorded):
            workload = sped_up(workload, notes.speed_up)
        scenario = Scenario(workload, 0, fleet, model.targets, seed=half * notes.seeds)
        routing = subject.settings.routing_for(model)
        return Series("", routing, scenario, notes.seeds), scale * notes.speed_up

    async def _capacity(
        self, model: ModelSettings, engine: FleetSpec, context_tokens: int, half: int
    ) -> float:
        notes, load = self._notes, 0.0
        while True:
            series, scale = self._series(model, engine, context_tokens, half)
            workload, known = (
                series.scenario.workload,
                self.best.capacity / scale if self.best else 0,
            )
            load, least = load or known or workload.load, _HEADROOM * known if notes.filled else 0
            load = await _highest_load(series, load, far=not known, least=least)
            if any(result.in_time < IN_TIME for result in series.results.values()):
                break
            # Only the very first capacity may speed the log up, so that all can be compared.
            length_s = workload.duration_s if isinstance(workload, Recorded) else 0
            step = min(_SPEED_UP_STEP, length_s / _SHORTEST_LOG_S)
            if self.best or half or step < 2:
                notes.filled &= self.best is not None
                self._say("This traffic is too light to fill the fleet, so its capacity is higher.")
                break
            notes.speed_up, load = notes.speed_up * step, load / 2
            self._say(
                f"The log is too quiet, so it is simulated {notes.speed_up:,.0f} times faster."
            )
        return scale * load


def _finer_choices(model: ModelSettings, engine: FleetSpec) -> Iterator[list[dict[str, Any]]]:
    """For each finer setting, yield its other values as fields of a `Change`."""
    yield [{"step_tokens": it} for it in _STEP_TOKENS if it != engine.profile.step_tokens]
    if drafting := model.drafting:
        counts = (drafting.drafts // 2, 2 * drafting.drafts)
        yield [
            {"speculation": drafting.method, "drafts": n} for n in counts if 0 < n <= MOST_DRAFTS
        ]
    if engine.host_tokens:
        yield [{"replies": not model.cache.replies}]


def _with_drafts(engine: FleetSpec, drafts: int) -> FleetSpec:
    """Return the engine with this many drafts, each accepted as often as was measured."""
    acceptance = Drafting.giving(engine.tokens_per_step, engine.drafts).acceptance
    _, gain = Drafting(draft_schedule(drafts), acceptance).at(1)
    return replace(engine, drafts=drafts, tokens_per_step=gain)


def _possible_engines(
    model: ModelSettings, found: Measurement, usual_step_tokens: Sequence[int]
) -> Iterator[FleetSpec]:
    """Yield what the measured engine may be, apart from its speeds."""
    sizes, args = found.traffic.cache_sizes, model.engine_args
    gain = found.traffic.tokens_per_step(model.drafting.drafts) if model.drafting else 1.0
    if gain is None:
        raise StepFailed("The engine did not report its tokens a step. Remove --disable-log-stats.")
    stated = parse_size(flag_value(args, STEP_TOKENS))
    for step_tokens in [stated] if stated else usual_step_tokens:
        yield FleetSpec(
            cache_tokens=sizes.get("gpu") or FleetSpec().cache_tokens,
            host_tokens=sizes.get("host", 0),
            disk_tokens=sizes.get("disk", 0),
            replies_in_tiers=model.cache.replies,
            slots=parse_size(flag_value(args, "--max-num-seqs")),
            step_tokens=step_tokens,
            tokens_per_step=gain,
            drafts=model.drafting.drafts if model.drafting else 0,
        )


async def _fitted(found: Measurement, fleet: FleetSpec, half: slice) -> Fit:
    requests = found.traffic.requests
    if not (result := await asyncio.to_thread(fit, requests, fleet, half, complete=found.complete)):
        raise StepFailed(
            "Too few requests were served whole to tell the engine's speed. Give more --minutes."
        )
    return result


async def _highest_load(series: Series, load: float, *, far: bool, least: float) -> float:
    """Return the load at which 90% are in time, or 0 if even a light one has fewer.

    `far` says that the answer may be far from `load`, so the first steps are large.
    It gives up on runs with too many requests, but only once the load is above `least`.
    Each run is awaited by itself, so that a signal or the end of the time is heeded soon.
    """
    factor, results = 2.0 if far else 1.15, series.results
    while True:
        result = await asyncio.to_thread(series.at, load)
        passing = [it for it in results if results[it].in_time >= IN_TIME]
        low = max(passing, default=0)
        high = min((it for it in results if it > low), default=inf)
        if high <= _CLOSE_LOADS * low:
            above, below = results[low].in_time - IN_TIME, IN_TIME - results[high].in_time
            return low + (high - low) * above / (above + below)
        if high == inf and result.requests > _MOST_RUN_REQUESTS and load > least:
            return load
        if not low and (result.requests < 10 or len(results) > 10):
            return 0
        load = low * factor if high == inf else (low * high) ** 0.5 if low else high / factor
        factor = min(2.0, factor**1.5)


def logprob_shift(lossy: Outcome, exact: Outcome) -> tuple[float, float] | None:
    """Return the mean and the largest change of a token's logprob, if both were scored."""
    if not (lossy.change.fp8 and lossy.logprobs and len(lossy.logprobs) == len(exact.logprobs)):
        return None
    shifts = [abs(a - b) for a, b in zip(lossy.logprobs, exact.logprobs, strict=True)]
    return fmean(shifts), max(shifts)
