"""The ratios that prefixgate is held to, all from one run."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf

from prefixgate.loadtest.overhead.replies import CROWDED, ONE_AT_A_TIME, SPLIT
from prefixgate.loadtest.overhead.requests import (
    IN_FLEET,
    LARGE_FLEETS,
    NEXT_TURN,
    SIZES,
    TIERED,
    TOKENIZER,
)
from prefixgate.loadtest.overhead.stage import PEERS, SMG, STRING, STRING_EVENTS, TOKEN, Row
from prefixgate.loadtest.overhead.turns import Figures


@dataclass(frozen=True, slots=True)
class Verdict:
    what: str
    value: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.value <= self.limit


def verdicts(figures: Figures) -> list[Verdict]:
    """Of the targets whose figures were all measured."""
    found = []
    for what, value, limit in _targets():
        with suppress(KeyError):
            found.append(Verdict(what, value(figures), limit))
    return found


def _targets() -> Iterator[tuple[str, Callable[[Figures], float], float]]:
    for size in ("1 KB", "32 KB", "256 KB"):
        yield f"CPU at {size}, to the cheaper peer's", partial(_to_peers, size), 1
    yield "CPU per chunk, to the cheaper peer's", partial(_to_peers, "chunk"), 1.1
    with_events = partial(_between, STRING_EVENTS, STRING, NEXT_TURN.name)
    yield "The next turn of 256 KB with events, to without", with_events, 1.5
    for size in ("32 KB", "256 KB"):
        yield (
            f"CPU at {size} with events, to without",
            partial(_between, STRING_EVENTS, STRING, size),
            1.4,
        )
    yield "Milliseconds that events add to the p99 gap", _gap_of_events, 10
    yield "MB of the index for 64 replicas with tiers", partial(_of, TIERED, "index MB"), 400
    for size in SIZES:
        yield f"Token mode's extra CPU at {size}, to the tokenizer's", partial(_extra, size), 1.5
    for small, large in LARGE_FLEETS.items():
        fleet = f"64 replicas {'with' if small.events else 'without'} events"
        yield f"32 KB on {fleet}, to 4", partial(_between, large, small, IN_FLEET.name), 1.5
        yield f"MB of the index for {fleet}", partial(_of, large, "index MB"), 400
    for less, more, times in (("1 KB", "32 KB", 32), ("32 KB", "256 KB", 8), ("256 KB", "2 MB", 8)):
        yield f"CPU per byte at {more}, to {less}", partial(_growth, less, more, times), 1.2
    for row in (STRING_EVENTS, SPLIT):
        yield f"A whole reply with {row.label}, to smg's", partial(_between, row, SMG, "reply"), 1.2
    for row in (SPLIT, CROWDED):
        yield f"The core's share of a reply with {row.label}", partial(_core_share, row), 0.05
    yield "Milliseconds that the link adds to the median", _link_ms, 0.5
    yield "Memory with 5,000 streams, to the smaller peer's", partial(_to_peers, "open MB"), 1
    yield "Added p99 gap beside 2 MB prompts, to smg's", partial(_between, STRING, SMG, "gap"), 2


def _of(row: Row, name: str, figures: Figures) -> float:
    return figures[row.label, name]


def _to_peers(name: str, figures: Figures) -> float:
    return _of(STRING, name, figures) / min(_of(peer, name, figures) for peer in PEERS)


def _between(row: Row, base: Row, name: str, figures: Figures) -> float:
    ours, theirs = _of(row, name, figures), _of(base, name, figures)
    return ours / theirs if theirs > 0 else inf


def _gap_of_events(figures: Figures) -> float:
    return _of(STRING_EVENTS, "gap", figures) - _of(STRING, "gap", figures)


def _core_share(row: Row, figures: Figures) -> float:
    return _of(row, "core", figures) / _of(SPLIT, "reply", figures)


def _link_ms(figures: Figures) -> float:
    median = f"{ONE_AT_A_TIME.name}: p50"
    return _of(SPLIT, median, figures) - _of(STRING_EVENTS, median, figures)


def _extra(size: str, figures: Figures) -> float:
    return (_of(TOKEN, size, figures) - _of(STRING, size, figures)) / figures[TOKENIZER, size]


def _growth(less: str, more: str, times: int, figures: Figures) -> float:
    return _of(STRING, more, figures) / _of(STRING, less, figures) / times
