"""Checks of the prefix cache, and of what the gateway can learn about it."""

from prefixgate.gateway.doctor.engine import Engine, json_of, unseen_prompt
from prefixgate.gateway.doctor.findings import Finding, Level
from prefixgate.replicas.kv_events.source import find_source

_ASSUMED_BLOCK_TOKENS = 128  # The largest of vLLM's defaults.
_MAX_PROMPT_TOKENS = 8193
_EVENT_TRIES = 3  # ZeroMQ drops what is published before a subscription has arrived.
_EVENT_WAIT_S = 2
_ESTIMATED = "The cache is estimated, so evictions and other clients' prompts go unseen."
_EVENT_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events":true,"endpoint":"tcp://*:5557","""
    """"replay_endpoint":"tcp://*:5558"}', and keep those ports private: events hold prompts."""
)


async def metrics(engine: Engine) -> Finding:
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


async def cached_tokens(engine: Engine) -> Finding:
    prompt = _two_blocks(engine)
    if len(prompt) <= (engine.replica.block_size or 1):
        return Finding("cached_tokens", Level.SKIPPED, "No test prompt is longer than its blocks")
    await engine.prefill(prompt)
    cached = (await engine.prefill(prompt)).editor.notes.cached_tokens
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


async def kv_events(engine: Engine) -> Finding:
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


async def _events_arrive(engine: Engine) -> bool:
    for _ in range(_EVENT_TRIES):
        prompt = _two_blocks(engine)
        engine.watcher.expect(engine.replica, prompt)
        await engine.prefill(prompt)
        if await engine.watcher.announced(engine.replica, _EVENT_WAIT_S):
            return True
    return False


def _two_blocks(engine: Engine) -> list[int]:
    """And one token more, since a prompt's last is never taken from the cache."""
    wanted = 2 * (engine.replica.block_size or _ASSUMED_BLOCK_TOKENS) + 1
    return unseen_prompt(room_for_prompt(engine, wanted))


def room_for_prompt(engine: Engine, wanted: int) -> int:
    limits = (entry.get("max_model_len") for entry in engine.replica.served)
    room = [limit - 1 for limit in limits if isinstance(limit, int) and limit > 1]
    return min(wanted, _MAX_PROMPT_TOKENS, *room)
