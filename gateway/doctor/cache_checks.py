"""Checks of the prefix cache and its tiers, and of what the gateway can learn about them."""

import asyncio
from time import monotonic

from prefixgate.config.models import ModelSettings
from prefixgate.gateway.doctor.engine import ExaminedEngine, json_of, unseen_prompt
from prefixgate.gateway.doctor.findings import Finding, Level
from prefixgate.gateway.relay.upstream.errors import Declined
from prefixgate.replicas.health.probe import load_speeds, parse_metrics
from prefixgate.replicas.kv_events.subscriber import find_source
from prefixgate.replicas.tiers.flags import has_own_tiers

_ASSUMED_BLOCK_TOKENS = 128  # The largest of vLLM's defaults.
_MAX_PROMPT_TOKENS = 8193
_EVENT_TRIES = 3  # ZeroMQ drops what is published before a subscription has arrived.
_EVENT_WAIT_S = 2
_ESTIMATED = "The cache is estimated, so evictions and other clients' prompts go unseen."
_EVENT_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events":true,"endpoint":"tcp://*:5557","""
    """"replay_endpoint":"tcp://*:5558"}', and keep those ports private: events hold prompts."""
)

DEV_MODE = "VLLM_SERVER_DEV_MODE"  # Adds the route that empties a cache.
_PROMPT_TOKENS = 2049
_RESET_TRIES = 20  # It declines while blocks are being copied.
_NAMES = {"host": "host memory", "disk": "the disk", "remote": "another store"}


async def metrics(engine: ExaminedEngine) -> Finding:
    block, capacity = engine.replica.block_size, engine.replica.cache_tokens
    load = engine.replica.id in engine.watcher.reports_load
    figures = {"block size": block, "cache size": capacity, "load": load}
    if lacking := [name for name, value in figures.items() if not value]:
        return Finding(
            "metrics",
            Level.WARNING,
            f"Its /metrics gives no {', '.join(lacking)}",
            "Routing has to guess what its cache holds, or misses load from other clients.",
            "Start it without --disable-log-stats, and let the gateway reach /metrics.",
        )
    return Finding("metrics", Level.OK, f"Its cache holds {capacity:,} tokens in blocks of {block}")


async def cached_tokens(engine: ExaminedEngine) -> Finding:
    prompt = _two_blocks(engine)
    if len(prompt) <= (engine.replica.block_size or 1):
        return Finding("cached_tokens", Level.SKIPPED, "No test prompt is longer than its blocks")
    await engine.prefill(prompt)
    cached = (await engine.prefill(prompt)).editor.reply_state.cached_tokens
    if cached is None:
        return Finding(
            "cached_tokens",
            Level.WARNING,
            "Replies do not say how many tokens were cached",
            "The hit rate is unknown, and routing cannot be checked against it.",
            "Start it with --enable-prompt-tokens-details.",
        )
    seen = f"A repeated prompt had {cached} of {len(prompt)} tokens cached"
    if cached > 0:
        return Finding("cached_tokens", Level.OK, seen)
    return Finding(
        "cached_tokens",
        Level.WARNING,
        seen,
        "Every prompt is computed afresh, so routing by prefix gains nothing.",
        "Start it with --enable-prefix-caching, and give its own URL, not a load balancer's. "
        "A hybrid model may hit only on longer prompts.",
    )


async def kv_events(engine: ExaminedEngine) -> Finding:
    if engine.settings.routing.kv_events == "off":
        return Finding("kv_events", Level.SKIPPED, "`routing.kv_events` is off")
    replica = engine.replica
    reply = await engine.get("/kv_event_sources")
    listing = json_of(reply) if reply.status == 200 else None
    number = replica.engines[0].number if replica.ranks > 1 else None
    source = find_source(listing, replica.url, number)
    if source is None and not replica.events:
        seen = "Its KV events are out of reach" if listing else "It offers no KV events"
        return _poor_events(seen, f"Start it with {_EVENT_FLAG}")
    if not await _events_arrive(engine):
        return _poor_events(
            "It offers KV events, but no usable one arrived for a new prompt",
            "Open the port of its event endpoint to the gateway, and keep prefix caching on. "
            "A model with no full-attention layer has no usable events.",
        )
    if source and not source.replay:
        return Finding(
            "kv_events",
            Level.WARNING,
            "KV events arrive, but cannot be replayed",
            "After its own start or a lost event, the gateway does not know what is cached.",
            "Add a `replay_endpoint` to --kv-events-config.",
        )
    return Finding("kv_events", Level.OK, "A KV event arrived with a new prompt's ids")


def _poor_events(seen: str, change: str) -> Finding:
    return Finding("kv_events", Level.WARNING, seen, _ESTIMATED, change)


async def _events_arrive(engine: ExaminedEngine) -> bool:
    for _ in range(_EVENT_TRIES):
        prompt = _two_blocks(engine)
        engine.watcher.expect(engine.replica, prompt)
        await engine.prefill(prompt)
        if await engine.watcher.announced(engine.replica, _EVENT_WAIT_S):
            return True
    return False


def _two_blocks(engine: ExaminedEngine) -> list[int]:
    """And one token more, since a prompt's last is never taken from the cache."""
    wanted = 2 * (engine.replica.block_size or _ASSUMED_BLOCK_TOKENS) + 1
    return unseen_prompt(room_for_prompt(engine, wanted))


def room_for_prompt(engine: ExaminedEngine, wanted: int) -> int:
    limits = (entry.get("max_model_len") for entry in engine.replica.served)
    room = [limit - 1 for limit in limits if isinstance(limit, int) and limit > 1]
    return min(wanted, _MAX_PROMPT_TOKENS, *room)


def may_have_tiers(model: ModelSettings) -> bool:
    """Whether a launched replica of this model could have cache tiers below the GPU."""
    on_gpus = model.engine == "vllm" and model.gpus_per_replica > 0
    host = on_gpus if model.cache.host_mb == "auto" else model.cache.host_mb
    return bool(host or model.cache.disk or has_own_tiers(model))


async def tiers(engine: ExaminedEngine) -> Finding:
    replica, page = engine.replica, (await engine.get("/metrics")).body
    metrics = parse_metrics(page)
    host = replica.host_tokens if metrics.host_tokens is None else metrics.host_tokens
    if host == 0:
        return Finding("tiers", Level.OK, "It has no cache tier below the GPU")
    disk = bool(replica.disk or metrics.hits.get("disk") or b'tier="1:' in page)
    seen = [f"Its host tier holds {host:,} tokens"] if host else []
    if replica.launched and may_have_tiers(engine.model):
        timed, probe_failure = await _time_each_tier(
            engine, min(host or 2**31, _PROMPT_TOKENS), disk
        )
        seen.append(timed)
        if probe_failure:
            cost = "Prompts that have left the GPU gain nothing from it."
            return Finding("tiers", Level.WARNING, ". ".join(seen), cost, probe_failure)
    else:  # Other people's prompts are in its cache, so its own counters must do.
        seen += _so_far(metrics.hits, load_speeds(page))
    if host and not disk and host <= (replica.cache_tokens or 0):
        cost = "A tier holds copies of what the GPU has, so one no larger than that adds nothing."
        change = "Raise `cache.host_mb`, or the engine's --kv-offloading-size."
        return Finding("tiers", Level.WARNING, ". ".join(seen), cost, change)
    return Finding("tiers", Level.OK, ". ".join(seen) or "Its /metrics show no cache tier")


def _so_far(hits: dict[str, int], speeds: dict[str, float]) -> list[str]:
    return [
        f"{hits[tier]:,} tokens have come from {name}"
        + (f", at {speeds[tier] / 1e9:.2f} GB/s" if tier in speeds else "")
        for tier, name in _NAMES.items()
        if hits.get(tier)
    ]


async def _time_each_tier(
    engine: ExaminedEngine, tokens: int, disk: bool
) -> tuple[str, str | None]:
    """What was seen, and what to change if a tier is of no use. The engine is the doctor's own."""
    prompt = unseen_prompt(room_for_prompt(engine, tokens))
    cold_s, _ = await _prefill(engine, prompt)
    seen, probe_failure = f"{len(prompt):,} tokens took {cold_s * 1000:,.0f} ms to compute", None
    for tier in ("host", "disk") if disk else ("host",):
        await _reset(engine, host_too=tier == "disk")
        seconds, cached = await _prefill(engine, prompt)
        seen += f", {seconds * 1000:,.0f} ms with {cached:,} from {_NAMES[tier]}"
        if cached < len(prompt) / 2:
            probe_failure = (
                "Give the host tier room for a whole prompt, and read the engine's output."
            )
        elif seconds > cold_s:
            probe_failure = (
                f"Loading from {_NAMES[tier]} is no faster than computing: try without it."
            )
    return seen, probe_failure


async def _prefill(engine: ExaminedEngine, prompt: list[int]) -> tuple[float, int]:
    began = monotonic()
    answer = await engine.prefill(prompt)
    return monotonic() - began, answer.editor.reply_state.cached_tokens or 0


async def _reset(engine: ExaminedEngine, *, host_too: bool) -> None:
    path = "/reset_prefix_cache" + "?reset_external=true" * host_too
    for _ in range(_RESET_TRIES):
        if json_of(await engine.post(path, {})) != {"success": False}:
            return
        await asyncio.sleep(0.25)
    raise Declined("The engine would not empty its cache.")
