"""Shares one model's sorted requests out among its replicas, and paces each. It does no I/O."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from prefixgate.config.engine_args import flag_values
from prefixgate.config.models import ModelSettings
from prefixgate.config.routing import ModelRouting
from prefixgate.config.settings import Settings, UsageSettings
from prefixgate.gateway.batch.backlog import PrefixOrder

_BYTES_PER_TOKEN = 4  # Of English text, and of ids as the order counts them.
_WORTH_A_COPY = 16  # A shorter stretch is split only for a replica that would stand idle.
_SEARCH = (64, 4096)  # The least and most requests, either side of the middle, tried as a cut.
_OPEN_BODY_BYTES = 16 << 20  # For each replica. This is what bounds memory.
_ALWAYS_OPEN = 2  # One to run and one ready to follow, however large they are.


# Each replica works through a stretch of the sorted requests, so a prefix is computed in one place,
# and its requests follow each other with nothing between them to evict it. A replica that runs out
# takes about half of the longest stretch left, cut where neighbours have least in common.


@dataclass(slots=True)
class _Lane:
    rest: range = range(0)
    fresh: bool = True  # The next request does not follow its neighbour in the order.
    open_requests: int = 0
    waiting_requests: int = 0  # These are the open ones that `started` has not been told of.
    open_new_bytes: int = 0
    open_body_bytes: int = 0


@dataclass(slots=True, frozen=True)
class Assignment:
    """One line of the input, and the replica whose lane it is in."""

    line: int
    replica: str
    new_bytes: int  # Of its prompt, beyond what the replica has just been sent.
    body_bytes: int


class Lanes:
    def __init__(self, order: PrefixOrder, concurrency: int) -> None:
        self._order = order
        self.most_waiting = inf  # Each replica may have this many lines that have not started.
        self._concurrency = concurrency
        self._lanes: dict[str | None, _Lane] = {None: _Lane(range(len(order)))}

    @property
    def unsent(self) -> int:
        return sum(len(lane.rest) for lane in self._lanes.values())

    def assign(self, cache_tokens: Mapping[str, int | None]) -> Iterator[Assignment]:
        """Yield as many lines as these replicas have room for, going round them one at a time."""
        lanes = {replica: self._lanes.setdefault(replica, _Lane()) for replica in cache_tokens}
        hungry = list(lanes)
        while hungry := [r for r in hungry if self._has_room(lanes[r], cache_tokens[r])]:
            for replica in hungry:
                if not lanes[replica].rest:
                    self._refill(lanes[replica], cache_tokens)
            hungry = [replica for replica in hungry if lanes[replica].rest]
            for replica in hungry:
                yield self._take(replica)

    def started(self, assignment: Assignment) -> None:
        self._lanes[assignment.replica].waiting_requests -= 1

    def done(self, assignment: Assignment) -> None:
        lane = self._lanes[assignment.replica]
        lane.open_requests -= 1
        lane.open_new_bytes -= assignment.new_bytes
        lane.open_body_bytes -= assignment.body_bytes

    def _has_room(self, lane: _Lane, cache_tokens: int | None) -> bool:
        """Prompts beyond what the cache holds would only wait there, or evict one another."""
        if lane.waiting_requests >= self.most_waiting:
            return False
        fits = not cache_tokens or lane.open_new_bytes < cache_tokens * _BYTES_PER_TOKEN
        if fits and lane.open_body_bytes < _OPEN_BODY_BYTES:
            return lane.open_requests < self._concurrency
        return lane.open_requests < min(self._concurrency, _ALWAYS_OPEN)

    def _take(self, replica: str) -> Assignment:
        lane = self._lanes[replica]
        entry, lane.rest = self._order[lane.rest[0]], lane.rest[1:]
        new_bytes = entry.prompt_bytes - (0 if lane.fresh else entry.shared_bytes)
        lane.fresh = False
        lane.open_requests += 1
        lane.waiting_requests += 1
        lane.open_new_bytes += new_bytes
        lane.open_body_bytes += entry.body_bytes
        return Assignment(entry.line, replica, new_bytes, entry.body_bytes)

    def _refill(self, lane: _Lane, serving: Mapping[str, object]) -> None:
        lane.fresh = True
        for replica, other in self._lanes.items():
            if other.rest and replica not in serving:
                lane.rest, other.rest = other.rest, range(0)
                return
        longest = max(self._lanes.values(), key=lambda other: len(other.rest))
        rest = longest.rest
        if len(rest) >= (_WORTH_A_COPY if lane.open_requests else 2):
            cut = self._cut(rest)
            longest.rest, lane.rest = range(rest.start, cut), range(cut, rest.stop)
        elif longest.open_requests and not lane.open_requests:
            longest.rest, lane.rest = range(0), rest

    def _cut(self, rest: range) -> int:
        middle = rest[len(rest) // 2]
        reach = min(max(len(rest) // 4, _SEARCH[0]), _SEARCH[1])
        near = range(max(rest.start + 1, middle - reach), min(rest.stop, middle + reach))
        return min(near, key=lambda at: (self._order[at].shared_bytes, abs(at - middle)))


def following_lanes(settings: Settings) -> Settings:
    """A request goes to its lane's replica, and to the least busy if that one fails it.

    Online policies copy a busy prefix to every replica, and the queue reorders requests. As in the
    Batch API, no line goes to a fallback or a canary.
    """
    routing = replace(settings.routing, policy="least_busy", queue="off")
    models = tuple(
        replace(model, routing=ModelRouting(), fallback=None, canary=None)
        for model in settings.models
    )
    return replace(settings, routing=routing, models=models, usage=UsageSettings(enabled=False))


def only_for(names: Iterable[str | None], settings: Settings) -> Settings:
    """Leave out the models that no request can mean, which would only take GPUs."""
    needed: set[str] = set()
    for name in names:
        if name:
            needed.update(model.name for model in _may_serve(name, settings.models))
        else:  # Alone, one model would pass for the default of a request that names none.
            needed.update(model.name for model in settings.models[:2])
    models = tuple(model for model in settings.models if model.name in needed)
    return replace(settings, models=models or settings.models[:1])


def _may_serve(name: str, models: tuple[ModelSettings, ...]) -> list[ModelSettings]:
    """Failing a model that the settings call so, those whose engines may know more names."""
    return [it for it in models if name in (it.name, *it.aliases)] or [
        it
        for it in models
        if it.run_elsewhere
        or name in (flag_values(it.engine_args, "--served-model-name") or ())
        or flag_values(it.engine_args, "--enable-lora") is not None
    ]
