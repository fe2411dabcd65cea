"""What a request costs: by its size, in a long conversation, and in a large fleet."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec

from benchmarks.bench.processes import BenchError
from benchmarks.overhead import bodies
from benchmarks.overhead.bodies import FAMILIES, KB
from benchmarks.overhead.client import Tally
from benchmarks.overhead.engine.cache import BLOCK_TOKENS
from benchmarks.overhead.stage import DIRECT, STRING, STRING_EVENTS, Row, Subject
from benchmarks.overhead.turns import Figures, Load, quantile, run_load
from prefixgate.routing.prompt.renderer import Renderer

TOKENIZER = "the tokenizer alone"
SIZES = {
    name: Load(name, partial(bodies.families, size), per_turn, warm_up=FAMILIES)
    for name, size, per_turn in (
        ("1 KB", KB, 100),
        ("32 KB", 32 * KB, 40),
        ("256 KB", 256 * KB, 10),
        ("2 MB", 2048 * KB, 2),
    )
}
NEXT_TURN = Load("256 KB, next turn", partial(bodies.next_turns, 256 * KB), 10, warm_up=FAMILIES)
STREAMED = Load("1 KB, streamed", partial(bodies.families, KB, reply=bodies.streamed(2, 1)), 64, 8)
SATURATED = Load("1 KB, 32 at once", partial(bodies.families, KB), 256, 32)
CHATS = Load("chats", partial(bodies.chats, 200), 50, 8, warm_up=600)

INDEX_BLOCKS = 2_000_000
# Caches for a little more than those blocks: chunks of text, and with events the engines' too.
LARGE_FLEETS = {
    row: replace(row, label=f"{row.label}, 64 replicas", replicas=64, cache_tokens=tokens)
    for row, tokens in ((STRING, 2_100_000), (STRING_EVENTS, 410_000))
}
TIERED = replace(
    STRING_EVENTS,
    label=f"{STRING_EVENTS.label}, 64 replicas with tiers",
    replicas=64,
    cache_tokens=430_000,
    host_tokens=1_000_000,
)
DISK_TOKENS = 100_000_000
IN_FLEET = replace(SIZES["32 KB"], name="32 KB, in the fleet", per_turn=100)
_FILL_STEP = 500


async def measure(subjects: Sequence[Subject], load: Load, rounds: int) -> Figures:
    figures: Figures = {}
    results = await run_load(subjects, load, rounds)
    for row, (cpu_us, tally) in results.items():
        if row is not DIRECT:
            figures.update(_figures(row, load, cpu_us, tally, results.get(DIRECT)))
    return figures


def _figures(
    row: Row, load: Load, cpu_us: float, tally: Tally, direct: tuple[float, Tally] | None
) -> Figures:
    found = {
        load.name: cpu_us,
        f"{load.name}: a second": load.at_once * len(tally.seconds) / sum(tally.seconds),
    }
    if tally.prompt_tokens:
        found[f"{load.name}: hits"] = tally.cached_tokens / tally.prompt_tokens
    if direct:
        for name, share in (("p50", 0.5), ("p99", 0.99)):
            added_s = quantile(tally.seconds, share) - quantile(direct[1].seconds, share)
            found[f"{load.name}: {name}"] = 1000 * added_s
    return {(row.label, name): value for name, value in found.items()}


def tokenizer_alone(folder: Path, load: Load, rounds: int) -> Figures:
    """From each prompt's finished text to a list of its ids, back to back in one thread."""
    renderer = Renderer.from_folder(folder)
    requests = islice(load.bodies(load.name), load.per_turn * rounds)
    texts = [renderer.chat(msgspec.json.decode(request)).text for request in requests]
    began = time.process_time()
    for text in texts:
        renderer.tokenizer.encode(text, False)
    return {(TOKENIZER, load.name): 1e6 * (time.process_time() - began) / len(texts)}


async def fill_tiers(subject: Subject, tokens: int) -> Figures:
    """Sends prompts that share nothing until the disk holds `tokens`."""
    before_mb, series, tally = subject.memory_mb(), bodies.unrelated(32 * KB, "fill"), Tally()
    while tally.prompt_tokens < tokens:
        await subject.client.send(islice(series, _FILL_STEP), 4, tally)
    await subject.settle()
    if (blocks := subject.metric("index_blocks")) < tokens / BLOCK_TOKENS:
        raise BenchError(f"the index of {subject.row.label} holds only {blocks:,.0f} blocks")
    found = {"index MB": subject.memory_mb() - before_mb, "blocks": blocks}
    return {(subject.row.label, name): value for name, value in found.items()}


async def fill_index(subject: Subject, blocks: int) -> Figures:
    """The memory that this adds is the index's, and whatever else grows with traffic."""
    before_mb, series, held = subject.memory_mb(), bodies.unrelated(32 * KB, "fill"), 0.0
    while held < blocks:
        await subject.client.send(islice(series, _FILL_STEP), 4, Tally())
        before, held = held, subject.metric("index_blocks")
        if held <= before:
            raise BenchError(f"the index of {subject.row.label} stopped at {held:,.0f} blocks")
    await subject.settle()
    return {(subject.row.label, "index MB"): subject.memory_mb() - before_mb}
