"""Reads one model's traffic from a token log, and what that shows of the fleet."""

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from math import inf
from operator import attrgetter
from pathlib import Path
from random import Random

from prefixgate.gateway.records.analysis.drafts import ReplySample
from prefixgate.gateway.records.analysis.misses import by_tier
from prefixgate.gateway.records.reader import BadLines, Selection, read_records
from prefixgate.gateway.records.record import (
    CLIENT_LEFT,
    NULL,
    Ids,
    PromptUnpacker,
    Record,
    ended_at,
    sent_at,
)
from prefixgate.gateway.timespec import unix_time
from prefixgate.loadtest.simulator.recorded import BLOCK, Logged, Timing
from prefixgate.loadtest.simulator.workload import TraceError, chained
from prefixgate.replicas.replica import engine_id
from prefixgate.routing.prompt.hashing import chain, root_key
from prefixgate.routing.speculation import draft_schedule

_MOST_KEPT_IDS = 100_000_000  # They take 400 MB. Those of the oldest requests go first.


class NoTraffic(TraceError):
    """The log can be read, but has nothing to replay for the model."""


@dataclass(slots=True)
class Traffic:
    name: str
    model: str | None = None
    requests: list[Logged] = field(default_factory=list)  # They are in order of arrival.
    replies: ReplySample = field(default_factory=ReplySample)
    cache_sizes: dict[str, int] = field(default_factory=dict)  # By tier, as last logged.
    # These are the replies that report speculation, each with its tokens a step.
    drafted: list[tuple[Logged, float]] = field(default_factory=list)
    replicas: set[str] = field(default_factory=set)
    prompt_tokens: int = 0  # These two count only the prompts whose hit is known.
    cached_tokens: int = 0

    @property
    def hit_rate(self) -> float | None:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else None

    def tokens_per_step(self, drafts: int) -> float | None:
        """Return what a step gains with all of these drafts, if any reply reports speculation.

        An engine drafts less in a large batch, and the simulator does the same. So only replies
        from small batches count, unless there are none, or that loss would be counted twice.
        """
        if not self.drafted:
            return None
        [(_, most, _), *_], batch_of = draft_schedule(drafts), _batch_sizes(self.requests)
        small = [it for it in self.drafted if it[0].timing and batch_of(it[0].timing) <= most]
        replies = [(request.output_tokens, gain) for request, gain in small or self.drafted]
        return sum(tokens for tokens, _ in replies) / sum(tokens / gain for tokens, gain in replies)

    def add(self, record: Record, request: Logged) -> None:
        self.model = record.model
        self.requests.append(request)
        if record.replica:
            self.replicas.add(engine_id(record.replica, record.rank))
        self.cache_sizes = record.cache_sizes or self.cache_sizes
        if record.tokens_per_step:
            self.drafted.append((request, record.tokens_per_step))
        if record.prompt_tokens and record.cached_tokens is not None:
            self.prompt_tokens += record.prompt_tokens
            self.cached_tokens += record.cached_tokens


def _batch_sizes(requests: Iterable[Logged]) -> Callable[[Timing], int]:
    """Return a function that says how many requests an engine had while it served one of them."""
    starts, ends = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for timing in filter(None, (request.timing for request in requests)):
        starts[timing.engine].append(timing.sent_at)
        ends[timing.engine].append(timing.ended_at)
    for times in (*starts.values(), *ends.values()):
        times.sort()

    def largest(timing: Timing) -> int:
        began, ended = starts[timing.engine], ends[timing.engine]
        moments = timing.sent_at, (timing.sent_at + timing.ended_at) / 2, timing.ended_at
        return max(bisect_right(began, at) - bisect_left(ended, at) for at in moments)

    return largest


def read_traffic(
    log: Path,
    model: str | None,
    warn: Callable[[str], None],
    *,
    keep_ids: bool = False,
    until: float = inf,
) -> Traffic:
    """Read the online requests that had ended by `until`. Raises TraceError.

    Background work is left out, since it takes only what is spare. `warn` is told of any others.
    """
    traffic, bad, models = Traffic(log.name), BadLines(), Counter[str | None]()
    random, skipped, blind, kept_ids = Random(0), 0, 0, 0
    unpacker = PromptUnpacker()
    try:
        for record in traffic.replies.watching(read_records(log, bad), Selection(model=model)):
            ids = unpacker.ids_of(record)
            request = _request(record, ids, random, keep_ids=keep_ids)
            models[record.model] += request is not None
            if model not in (None, record.model) or record.background or ended_at(record) > until:
                continue
            skipped += request is None
            if request is not None:
                blind += not ids
                traffic.add(record, request)
                kept_ids += len(request.ids or ())
            if kept_ids > _MOST_KEPT_IDS:
                del traffic.requests[: len(traffic.requests) // 2]
                kept = set(map(id, traffic.requests))
                traffic.drafted = [each for each in traffic.drafted if id(each[0]) in kept]
                kept_ids = sum(len(each.ids or ()) for each in traffic.requests)
    except OSError as error:
        raise TraceError(f"{log} cannot be read: {error.strerror}") from error
    for count, what in [
        (bad.count, f"lines cannot be read, such as {''.join(bad.examples[:1])}"),
        (skipped, "records are left out: they were rejected, or lack a time or a length"),
        (blind, "records have no ids, and are replayed as prompts that match nothing"),
    ]:
        if count:
            warn(f"{count} {what}")
    if models.total() and (len(+models) > 1 if model is None else not models[model]):
        lacking = f"{log.name} has no request for {model}. " if model else ""
        raise NoTraffic(f"{lacking}Choose a model with --model: {', '.join(map(str, +models))}")
    if not traffic.requests:
        raise NoTraffic(f"{log.name} has no request whose prompt's length is known")
    traffic.requests.sort(key=attrgetter("time"))
    _lengthen_cut_replies(traffic, warn)
    return traffic


def _lengthen_cut_replies(traffic: Traffic, warn: Callable[[str], None]) -> None:
    """Give each request that got no whole reply the length of one that did.

    A fleet that is too small refuses requests, and its clients give up. With the few tokens that
    those got, it would seem large enough.
    """
    requests, random = traffic.requests, Random(0)
    lengths = sorted(each.output_tokens for each in requests if not each.cut_short)
    if not lengths:
        raise NoTraffic(
            f"{traffic.name} has no whole reply, so it does not show how long replies are"
        )
    room = traffic.cache_sizes.get("gpu") or inf
    cut = [place for place, each in enumerate(requests) if each.cut_short]
    for place in cut:
        request = requests[place]
        shorter = bisect_left(lengths, request.output_tokens)
        fitting = bisect_left(lengths, room - request.prompt_tokens - BLOCK)
        if shorter < fitting:
            requests[place] = replace(
                request, output_tokens=lengths[random.randrange(shorter, fitting)]
            )
    if cut:
        warn(
            f"{len(cut)} requests got no whole reply, and are replayed with the lengths of other "
            "replies"
        )


def traffic_of(records: Iterable[Record]) -> Traffic:
    """Return the lengths and times of these records, without their ids."""
    traffic, random = Traffic(""), Random(0)
    for record in sorted(records, key=attrgetter("time")):
        if request := _request(record, None, random, keep_ids=False):
            traffic.add(record, request)
    return traffic


def _request(record: Record, ids: "Ids | None", random: Random, *, keep_ids: bool) -> Logged | None:
    tokens, time = len(ids) if ids else record.prompt_tokens or 0, unix_time(record.time)
    rejected = 400 <= record.status < CLIENT_LEFT and record.status != 429
    if time is None or tokens < 1 or rejected or (ids is None and record.prompt_token_ids != NULL):
        return None
    if ids:
        root = root_key(record.adapter or "", repr((record.salt_digest, record.media_digests)))
        keys = array("Q", chain(ids.tobytes(), BLOCK * ids.itemsize, root))
    else:
        keys = chained(range(tokens // BLOCK), random.getrandbits(64))
    return Logged(
        time=time,
        keys=keys,
        prompt_tokens=tokens,
        output_tokens=record.output_tokens or 1,
        cut_short=record.status != 200,
        streamed=record.stream,
        session=record.session and f"{record.key} {record.session}",
        ended_at=None if record.total_ms is None else ended_at(record),
        timing=_timing(record, time),
        ids=ids if keep_ids else None,
    )


def _timing(record: Record, arrived_at: float) -> Timing | None:
    served_whole = record.status == 200 and record.attempts <= 1 and not record.prefill_replica
    if not (served_whole and record.replica and record.total_ms and record.output_tokens):
        return None
    first_ms, hits = (
        record.first_token_ms,
        by_tier(record.cached_tokens or 0, record.expected_tiers),
    )
    return Timing(
        engine=engine_id(record.replica, record.rank),
        sent_at=sent_at(record),
        first_token_at=None if first_ms is None else arrived_at + first_ms / 1000,
        ended_at=ended_at(record),
        cached_tokens=record.cached_tokens,
        host_tokens=hits["host"],
        disk_tokens=hits["disk"],
    )
