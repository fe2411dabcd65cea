"""The figures as tables. Rows and columns that were not measured are left out."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from benchmarks.overhead.replies import CROWDED, ONE_AT_A_TIME, SPLIT
from benchmarks.overhead.requests import (
    CHATS,
    IN_FLEET,
    LARGE_FLEETS,
    NEXT_TURN,
    SATURATED,
    SIZES,
    STREAMED,
    TOKENIZER,
)
from benchmarks.overhead.stage import RELEASE, SMG, STRING, STRING_EVENTS, TOKEN, Row
from benchmarks.overhead.turns import Figures
from prefixgate.loadtest.client.summary import markdown

_WHOLE, _TENTHS, _HUNDREDTHS, _PERCENT = "{:,.0f}", "{:,.1f}", "{:,.2f}", "{:.1%}"
_MOSTLY_SEEING = 0.01

# Under each title: a column's head, the name of its figure, and its format.
_TABLES = {
    "CPU in µs": {
        **{name: (name, _WHOLE) for name in (*SIZES, NEXT_TURN.name, STREAMED.name)},
        "Chunk": ("chunk", _TENTHS),
    },
    "Added latency in ms": {
        **{f"{s} {p}": (f"{s}: {p}", _HUNDREDTHS) for s in SIZES for p in ("p50", "p99")},
        "Gap p99": ("gap", _TENTHS),
    },
    "One core, and memory": {
        "Requests a second": (f"{SATURATED.name}: a second", _WHOLE),
        "µs for each": (SATURATED.name, _WHOLE),
        "Idle CPU": ("idle CPU", _PERCENT),
        "Idle MB": ("idle MB", _WHOLE),
        "MB with 5,000 streams": ("open MB", _WHOLE),
    },
    "Whole replies": {
        "CPU in µs": ("reply", _WHOLE),
        "HTTP chunks": ("pieces", _WHOLE),
        "The core's": ("core", _WHOLE),
        "Less its idling": ("core, less idling", _WHOLE),
        "Its idle CPU": ("core idle", _PERCENT),
        "Added p50 in ms": (f"{ONE_AT_A_TIME.name}: p50", _HUNDREDTHS),
    },
    "Large fleets": {
        "µs at 32 KB": (IN_FLEET.name, _WHOLE),
        "Blocks at the end": ("blocks", _WHOLE),
        "MB of the index": ("index MB", _WHOLE),
    },
    "Chats": {"µs": (CHATS.name, _WHOLE), "Hit rate": (f"{CHATS.name}: hits", _PERCENT)},
}
_NOT_COSTS = {f"{SATURATED.name}: a second", "blocks", "pieces", f"{CHATS.name}: hits"}


# Figures set against each other. Only those of one run compare.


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


def _against_the_release(figures: Figures) -> str:
    """A table of each cost that was measured for both this checkout and the release."""
    lines = []
    for title, columns in _TABLES.items():
        for head, (name, form) in columns.items():
            for (label, measured), today in figures.items():
                then = figures.get((label + RELEASE, name))
                if measured == name and name not in _NOT_COSTS and then is not None:
                    # Noise can take a difference, such as an added latency, to zero or below.
                    ratio = f"{today / then:.3f}" if then > 0 else ""
                    cost = f"{title}: {head}"
                    lines.append([cost, label, form.format(today), form.format(then), ratio])
    heads = ["Against the release", "Row", "Today", "Release", "Today over release"]
    return markdown(heads, lines) if lines else ""


def report(figures: Figures) -> str:
    sections = [_table(title, columns, figures) for title, columns in _TABLES.items()]
    if lines := [[what, f"{value:.3f}"] for what, value in ratios(figures).items()]:
        sections.append(markdown(["Compared", ""], lines))
    sections.append(_against_the_release(figures))
    sections += [
        f"{label} routed {share:.0%} of its requests without their ids."
        for (label, name), share in figures.items()
        if name == "blind" and share > _MOSTLY_SEEING
    ]
    return "\n\n".join(filter(None, sections))


def _table(title: str, columns: Mapping[str, tuple[str, str]], figures: Figures) -> str:
    measured = {name for _, name in figures}
    shown = {head: column for head, column in columns.items() if column[0] in measured}
    rows = []
    for label in dict.fromkeys(label for label, _ in figures):
        cells = [
            form.format(figures[label, name]) if (label, name) in figures else ""
            for name, form in shown.values()
        ]
        if any(cells):
            rows.append([label, *cells])
    return markdown([title, *shown], rows) if rows else ""
