"""Continuous batching over a prefix cache, scheduled as vLLM does it. No I/O and no clock.

The caller owns time, real or simulated:

    engine.add(Request(keys, prompt_tokens=900, output_tokens=50, tag="mine"), now)
    while (now := engine.wake_at) is not None:  # Read it again after every call.
        for step in engine.advance(now):
            ...  # step.started, step.finished, step.events
"""

from bisect import insort
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, islice, takewhile
from math import ceil, inf, nextafter
from operator import attrgetter, is_not
from typing import Generic, cast

from prefixgate.replicas.sim.tiers import Moved, SimTiers
from prefixgate.replicas.sim.work import (
    DecodeRun,
    RemovedKeys,
    SimRequest,
    StepResult,
    StoredKeys,
    Tag,
)
from prefixgate.routing.profile import Batch, EngineProfile, LinearStepTime, StepTime
from prefixgate.routing.speculation import Drafting

_unmatchable = count(-1, -1)  # One for all engines, whose blocks must not seem alike.


# The prefix cache has blocks of a fixed size, and evicts in vLLM's order. A block is blank,
# reserved by one request, or stored under a key. A stored block that no request holds is idle: it
# still gives hits, until it is the oldest one and no blank block is left.


class BlockCache:
    def __init__(self, capacity: int, *, pooled: bool = False) -> None:
        self.capacity = capacity  # In blocks.
        self.pooled = pooled  # Several engines use it, so none can count on what is free now.
        self._blank = capacity
        self._by_key: dict[int, int] = {}
        self._copies: dict[int, list[int]] = {}  # Further blocks that hold a key of `_by_key`.
        self._idle: OrderedDict[int, None] = OrderedDict()  # The next to be evicted comes first.
        # Only stored blocks have a number, which indexes these two lists.
        self._keys: list[int] = []
        self._holders: list[int] = []
        self._spare_numbers: list[int] = []

    @property
    def free(self) -> int:
        """How many blocks can be reserved now."""
        return self._blank + len(self._idle)

    def match(self, keys: Iterable[int]) -> list[int]:
        """The blocks of the leading keys that are cached. It changes nothing."""
        found = takewhile(partial(is_not, None), map(self._by_key.get, keys))
        return cast(list[int], list(found))

    def count_idle(self, blocks: Iterable[int]) -> int:
        """How many of `blocks` count as free until they are held."""
        return sum(map(self._idle.__contains__, blocks))

    def hold(self, blocks: Iterable[int]) -> None:
        holders, idle = self._holders, self._idle
        for block in blocks:
            if not holders[block]:
                del idle[block]
            holders[block] += 1

    def reserve(self, count: int) -> list[int]:
        """Take `count` of the free blocks, blank ones first. Returns the keys evicted."""
        short = count - self._blank
        self._blank = max(0, -short)
        return self._evict(short) if short > 0 else []

    def store(self, keys: Iterable[int]) -> list[int]:
        """Put each key on a reserved block, which stays held, even if the key is cached already."""
        blocks = []
        for key in keys:
            if self._spare_numbers:
                block = self._spare_numbers.pop()
                self._keys[block], self._holders[block] = key, 1
            else:
                block = len(self._keys)
                self._keys.append(key)
                self._holders.append(1)
            if self._by_key.setdefault(key, block) != block:
                self._copies.setdefault(key, []).append(block)
            blocks.append(block)
        return blocks

    def release(self, stored: Sequence[int], reserved: int) -> None:
        """Give back one request's blocks, tail first, so that a prefix shrinks from its end."""
        self._blank += reserved
        holders, idle = self._holders, self._idle
        for block in reversed(stored):
            holders[block] -= 1
            if not holders[block]:
                idle[block] = None

    def clear(self) -> bool:
        """Forget everything, unless a block is in use."""
        if self.free < self.capacity:
            return False
        self.reserve(self.capacity)
        self._blank = self.capacity
        return True

    def _evict(self, count: int) -> list[int]:
        idle, by_key, copies = self._idle, self._by_key, self._copies
        blocks = list(islice(idle, count))
        self._spare_numbers += blocks
        keys = list(map(self._keys.__getitem__, blocks))
        for block, key in zip(blocks, keys, strict=True):
            del idle[block]
            if key in copies:
                self._drop_copy(key, block)
            else:
                del by_key[key]
        return keys

    def _drop_copy(self, key: int, block: int) -> None:
        copies = self._copies[key]
        if self._by_key[key] == block:
            self._by_key[key] = copies.pop(0)
        else:
            copies.remove(block)
        if not copies:
            del self._copies[key]


@dataclass(frozen=True, slots=True)
class EngineConfig:
    cache_tokens: int = 430_000
    block_size: int = 16
    step_tokens: int = 8192
    max_sequences: int = 256
    step_time: StepTime = field(default_factory=LinearStepTime)
    # Up to this many steps that only decode are taken in one go. `step_time` is asked for the first
    # and the last of them, and their cache events come together at the end.
    max_run_steps: int = 256
    drafting: Drafting = field(default_factory=Drafting)
    offloads_output: bool = False  # Replies go to the tiers too, and not only prompts.

    @classmethod
    def of(cls, profile: EngineProfile, *, block_size: int, max_run_steps: int) -> "EngineConfig":
        return cls(
            cache_tokens=profile.cache_tokens,
            block_size=block_size,
            step_tokens=profile.step_tokens,
            max_sequences=profile.max_sequences,
            step_time=profile.step_time,
            max_run_steps=max_run_steps,
            drafting=Drafting.giving(profile.tokens_per_step, profile.drafts),
        )


class SimEngine(Generic[Tag]):
    def __init__(self, config: EngineConfig, tiers: SimTiers | None = None) -> None:
        self.tiers = tiers
        self.config = config
        self._speculates = bool(config.drafting.schedule)
        self.cache = BlockCache(config.cache_tokens // config.block_size)
        self.waiting: deque[SimRequest[Tag]] = deque()
        self.reading: deque[SimRequest[Tag]] = deque()  # From the disk to the host; then they wait.
        self.loading: deque[SimRequest[Tag]] = deque()  # They hold blocks, but no place in a batch.
        self.running: list[SimRequest[Tag]] = []
        self.preemptions = 0
        self._time = float("-inf")  # When the last step ended.
        self._pulled_at = float("-inf")  # Transfers take turns.
        self._run: DecodeRun | None = None
        # In that run, a sequence that decodes verifies this many drafts a step and gains this many
        # tokens. The fraction of a token that is left over goes to the next step.
        self._drafts, self._gain, self._left_over = 0, 1.0, 0.0
        # The run's requests, each with its tokens and with whether those only add to its output.
        self._batch: list[tuple[SimRequest[Tag], int, bool]] = []
        self._events: list[StoredKeys[Tag] | RemovedKeys | Moved] = []

    @property
    def wake_at(self) -> float | None:
        """When `advance` next has something to do, or None if there is no work."""
        if self._run is not None:
            return self._run.end_of(self._run.steps)
        if self.running or self.loading or self.reading:
            return self._time
        return max(self._time, self.waiting[0].arrived_at) if self.waiting else None

    @property
    def held_back(self) -> int:
        """Requests that are not running."""
        return len(self.waiting) + len(self.reading) + len(self.loading)

    @property
    def usage(self) -> float:
        """The share of the cache that running requests hold."""
        return 1 - self.cache.free / self.cache.capacity

    def add(self, request: SimRequest[Tag], now: float) -> None:
        if request.prompt_tokens < 1 or request.output_tokens < 1:
            raise ValueError("a request needs at least one token of prompt and one of output")
        room = self.cache.capacity * self.config.block_size
        # The last token of the output is never fed back, so it needs no room.
        if (size := request.prompt_tokens + request.output_tokens - 1) > room:
            raise ValueError(f"a request of {size} tokens cannot fit in a cache of {room}")
        request.arrived_at = now
        self.waiting.append(request)
        self._interrupt(now)

    def remove(self, request: SimRequest[Tag], now: float) -> None:
        """End a request early. It does nothing to one that has ended."""
        if request.finished_at is not None:
            return
        request.finished_at = now
        if request.held:
            self._offload(request)  # Tiers age blocks from the end of their last request.
            (self.loading if request in self.loading else self.running).remove(request)
            self._release(request)
        else:
            (self.reading if request in self.reading else self.waiting).remove(request)
        self._interrupt(now)

    def advance(self, now: float) -> Iterator[StepResult[Tag]]:
        """Do, as it is iterated, every step that ends by `now`, and start the next one.

        Between two steps the caller may add and remove requests, and extend their keys.
        """
        while True:
            if self._run is None:
                start = self.wake_at
                if start is None or start > now:
                    return
                self._run = self._schedule(start)
            steps = self._run.done_by(now)
            if not steps:
                return
            yield self._complete(steps, self._run.end_of(steps))

    def _interrupt(self, now: float) -> None:
        if (run := self._run) is not None:
            run.cut(now)
            if not self._batch:  # It was only waiting for a load.
                run.first_s = max(0, min(run.first_s, now - run.start))

    def _schedule(self, now: float) -> DecodeRun:
        self._batch = []
        self._drafts, self._gain = self.config.drafting.at(len(self.running))
        preemptions = self.preemptions
        budget = self._schedule_running()
        calm = preemptions == self.preemptions
        if calm:
            self._admit(self._admit_loaded(budget, now), now)
        loaded_at = min(
            [line[0].loaded_at for line in (self.loading, self.reading) if line] or [inf]
        )
        if not self._batch and loaded_at < inf:
            arrival = self.waiting[0].arrived_at if self.waiting else now
            until = min(loaded_at, arrival if arrival > now else inf)
            return DecodeRun(now, 1, max(0, nextafter(until, inf) - now))

        context = prefill = positions = 0
        for request, tokens, decodes in self._batch:
            if decodes:
                context += request.computed + 1
            else:
                prefill += tokens
                positions += tokens * (2 * request.computed + tokens)
        size = len(self._batch)
        run = DecodeRun(now, 1, self._step_s(context, prefill, positions / 2))
        if calm and not prefill and not (self.waiting and self.waiting[0].arrived_at > now):
            run.steps = self._quiet_steps()
        if run.steps > 1:
            last = self._step_s(context + int(size * (run.steps - 1) * self._gain), 0, 0)
            run.growth_s = (last - run.first_s) / (run.steps - 1)
            if now < loaded_at < inf:
                run.cut(loaded_at)
        return run

    def _step_s(self, context: int, prefill: int, positions: float) -> float:
        """Each draft is charged as a token of prefill at the end of its sequence."""
        if self._drafts:
            prefill += self._drafts * sum(decodes for _, _, decodes in self._batch)
            positions += self._drafts * context
        return self.config.step_time(Batch(len(self._batch), context, prefill, positions))

    def _schedule_running(self) -> int:
        """Returns what is left of the step's budget."""
        budget, block = self.config.step_tokens, self.config.block_size
        # Preemption shortens the list from its end, never before the request at hand.
        for request in self.running:
            tokens = request.prompt_tokens + request.generated - request.computed
            if tokens > budget:
                tokens = budget
            decodes = _decodes(request, tokens)
            # A lone token in the middle of a block needs nothing from the cache.
            if tokens > 1 or (request.computed + 1) % block < 2 or self._speculates:
                length = most = request.computed + tokens
                if self._drafts and decodes:
                    most += min(self._drafts, request.output_tokens - request.generated - 1)
                if not self._make_room(request, most):
                    break
                self._reserve(request, most)
                self._grow(request, length)
            self._batch.append((request, tokens, decodes))
            budget -= tokens
            if not budget:
                break
        return budget

    def _make_room(self, request: SimRequest[Tag], length: int) -> bool:
        """Preempt the newest requests until `request` can grow. False if it went itself."""
        while self._blocks(length) - request.held > self.cache.free:
            if self._preempt() is request:
                return False
        return True

    def preempt_all(self) -> None:
        """They will compute again what they had. The step under way is lost."""
        self.running += self.loading
        self.loading.clear()
        while self.running:
            self._preempt()
        self._run, self._batch, self._events = None, [], []

    def _preempt(self) -> SimRequest[Tag]:
        victim = self.running.pop()
        self._release(victim)
        victim.computed = 0
        victim.preemptions += 1
        self.preemptions += 1
        self.waiting.appendleft(victim)
        return victim

    def _admit_loaded(self, budget: int, now: float) -> int:
        place = 0
        while self.reading and self.reading[0].loaded_at <= now:
            self.waiting.insert(place, self.reading.popleft())
            place += 1
        while budget and self.loading and len(self.running) < self.config.max_sequences:
            if self.loading[0].loaded_at > now:
                break
            budget -= self._start(self.loading.popleft(), budget)
        return budget

    def _admit(self, budget: int, now: float) -> None:
        block = self.config.block_size
        while budget and self.waiting and len(self.running) < self.config.max_sequences:
            request = self.waiting[0]
            if request.arrived_at > now:
                return
            length = request.prompt_tokens + request.generated
            # The last token is always computed, since the next one is sampled from it.
            limit = length - 1 if request.hit_limit is None else min(length - 1, request.hit_limit)
            hit = self.cache.match(
                islice(chain(request.keys, request.made_up_keys), limit // block)
            )
            host, disk = self._below(request, len(hit), limit // block)
            if disk and self.tiers and not request.disk_tokens:
                request.disk_tokens, request.loaded_at = disk, self.tiers.read(disk, now)
                self.reading.append(self.waiting.popleft())
                continue
            # The whole prompt must fit, not only its first chunk.
            if self._blocks(length) - len(hit) + self.cache.count_idle(hit) > self.cache.free:
                return
            self.waiting.popleft()
            self.cache.hold(hit)
            request.stored, request.held, request.computed = hit, len(hit), len(hit) * block
            request.computed = max(request.computed + host + disk, min(request.known_hit, limit))
            if request.scheduled_at is None:
                request.scheduled_at, request.cached_tokens = now, request.computed
                request.host_tokens, request.disk_tokens = host, disk
            if self.tiers and (host or disk):
                request.loaded_at = self.tiers.copy(host + disk, now)
                self._events += self.tiers.keep(request.keys[: request.computed // block])
            if self._pull(request, now) or host or disk:
                self._reserve(request, length)  # Or others could leave it no room to finish.
                insort(self.loading, request, key=attrgetter("loaded_at"))
            else:
                budget -= self._start(request, budget)

    def _pull(self, request: SimRequest[Tag], now: float) -> bool:
        """Once only: after a preemption it computes what it lacks."""
        token_s, request.pull_token_s = request.pull_token_s, None
        if token_s is None or (tokens := request.prompt_tokens - 1 - request.computed) < 1:
            return False
        self._pulled_at = max(self._pulled_at, now) + tokens * token_s
        request.loaded_at = max(request.loaded_at, self._pulled_at)
        request.pulled_tokens, request.computed = tokens, request.prompt_tokens - 1
        return True

    def _below(self, request: SimRequest[Tag], first: int, end: int) -> tuple[int, int]:
        """The tokens of those blocks that would come from the host, and from the disk."""
        host, disk = self.tiers.match(request.keys[first:end]) if self.tiers else (0, 0)
        return host * self.config.block_size, disk * self.config.block_size

    def _start(self, request: SimRequest[Tag], budget: int) -> int:
        """Returns the tokens that it takes of the step."""
        tokens = min(request.prompt_tokens + request.generated - request.computed, budget)
        self.running.append(request)
        self._grow(request, request.computed + tokens)
        self._batch.append((request, tokens, _decodes(request, tokens)))
        return tokens

    def _quiet_steps(self) -> int:
        """How many steps this batch can take with no preemption and no finish before the last.

        All of its requests must be decoding.
        """
        if self.config.max_run_steps == 1 or not self._batch:  # Others may fill a pooled cache.
            return 1
        block = self.config.block_size
        left = min([r.output_tokens - r.generated for r, _, _ in self._batch])
        slack = min([r.held * block - r.computed for r, _, _ in self._batch])
        room = slack + (0 if self.cache.pooled else self.cache.free // len(self._batch) * block)
        steps = min(
            ceil((left - self._left_over) / self._gain), int(room / self._gain) - self._speculates
        )
        return max(1, min(steps, self.config.max_run_steps))

    def _complete(self, steps: int, now: float) -> StepResult[Tag]:
        gained, self._left_over = divmod(self._left_over + steps * self._gain, 1)
        step = StepResult(now, int(gained), [], [], [], self._events)
        block = self.config.block_size
        for request, tokens, decodes in self._batch:
            if request.finished_at is not None:
                continue
            more = 1
            if decodes:
                left = request.output_tokens - request.generated
                tokens = more = left if left < step.tokens else step.tokens
            request.computed += tokens
            if steps > 1 and request.computed >= request.held * block:
                self._grow(request, request.computed)
            if request.computed < request.prompt_tokens + request.generated:
                continue
            if not request.generated:
                self._offload(request)
                request.first_token_at = now
                step.started.append(request)
            request.generated += more
            request.steps += steps
            step.emitted.append(request)
            if request.generated >= request.output_tokens:
                step.finished.append(request)
        self._time, self._run, self._batch, self._events = now, None, [], []
        for request in step.finished:
            self.remove(request, now)
        return step

    def _offload(self, request: SimRequest[Tag]) -> None:
        if self.tiers is not None:
            most = request.computed if self.config.offloads_output else request.prompt_tokens
            tokens = min(request.computed, most)
            if request.max_offload_tokens is not None:
                tokens = min(tokens, request.max_offload_tokens)
            blocks = tokens // self.config.block_size
            self._events += self.tiers.keep(request.keys[:blocks])

    def _reserve(self, request: SimRequest[Tag], length: int) -> None:
        if (more := self._blocks(length) - request.held) > 0:
            request.held += more
            if evicted := self.cache.reserve(more):
                self._events.append(RemovedKeys(evicted))

    def _grow(self, request: SimRequest[Tag], length: int) -> None:
        """Hold blocks for `length` tokens. Whole ones can be hit before they are computed."""
        self._reserve(request, length)
        first, end = len(request.stored), length // self.config.block_size
        if end > first:
            keys = self._keys(request, max(0, first - 1), end)
            parent = keys.pop(0) if first else None
            request.stored += self.cache.store(keys)
            self._events.append(StoredKeys(keys, parent, request, first))

    def _keys(self, request: SimRequest[Tag], first: int, end: int) -> list[int]:
        known, made_up = len(request.keys), request.made_up_keys
        if end <= known:
            return request.keys[first:end]
        made_up.extend(islice(_unmatchable, max(0, end - known - len(made_up))))
        return request.keys[first:] + made_up[max(0, first - known) : end - known]

    def _release(self, request: SimRequest[Tag]) -> None:
        self.cache.release(request.stored, request.held - len(request.stored))
        request.stored, request.held = [], 0

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self.config.block_size)


def _decodes(request: SimRequest[Tag], tokens: int) -> bool:
    """Whether a step that computes this many of its tokens only adds to its output."""
    return (
        tokens == 1
        and request.computed + 1
        == request.prompt_tokens + request.generated
        > request.prompt_tokens
    )
