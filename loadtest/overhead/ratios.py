"""Figures set against each other. Only those of one run compare."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from prefixgate.loadtest.overhead.replies import CROWDED, ONE_AT_A_TIME, SPLIT
from prefixgate.loadtest.overhead.requests import IN_FLEET, LARGE_FLEETS, SIZES, TOKENIZER
from prefixgate.loadtest.overhead.stage import SMG, STRING, STRING_EVENTS, TOKEN, Row
from prefixgate.loadtest.overhead.turns import Figures


def ratios(figures: Figures) -> dict[str, float]:
    """Those whose figures were all measured."""
    found = {}
    for what, value in _comparisons(figures):
        with suppress(KeyError, ZeroDivisionError):
            found[what] = value()
    return found


def _comparisons(figures: Figures) -> Iterator[tuple[str, Callable[[], float]]]:
    def over(row: Row, base: Row, name: str, whole: str = "") -> Callable[[], float]:
        return lambda: figures[row.label, name] / figures[base.label, whole or name]

    def beyond(row: Row, base: Row, name: str) -> Callable[[], float]:
        return lambda: figures[row.label, name] - figures[base.label, name]

    def tokenising(size: str) -> Callable[[], float]:
        return lambda: beyond(TOKEN, STRING, size)() / figures[TOKENIZER, size]

    for size in SIZES:
        yield f"CPU at {size} with events, to smg's", over(STRING_EVENTS, SMG, size)
        yield f"CPU at {size} with events, to without", over(STRING_EVENTS, STRING, size)
        yield f"Token mode's extra CPU at {size}, to the tokenizer's", tokenising(size)
    yield "CPU for a chunk, to smg's", over(STRING_EVENTS, SMG, "chunk")
    yield "Milliseconds that events add to the p99 gap", beyond(STRING_EVENTS, STRING, "gap")
    for small, large in LARGE_FLEETS.items():
        yield f"32 KB with {large.label}, to 4 replicas", over(large, small, IN_FLEET.name)
    for row in (STRING_EVENTS, SPLIT):
        yield f"A whole reply with {row.label}, to smg's", over(row, SMG, "reply")
    for row in (SPLIT, CROWDED):
        for name in ("core", "core, less idling"):
            yield f"Share of a reply for the {name}: {row.label}", over(row, SPLIT, name, "reply")
    median = f"{ONE_AT_A_TIME.name}: p50"
    yield "Milliseconds that the link adds to the median", beyond(SPLIT, STRING_EVENTS, median)
