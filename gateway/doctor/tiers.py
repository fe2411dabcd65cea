"""The check of an engine's cache tiers below the GPU."""

import asyncio
from time import monotonic

from prefixgate.config.models import ModelSettings
from prefixgate.gateway.doctor.cache import room_for_prompt
from prefixgate.gateway.doctor.engine import Engine, json_of, unseen_prompt
from prefixgate.gateway.doctor.findings import Finding, Level
from prefixgate.gateway.relay.failures import Declined
from prefixgate.replicas.health.metrics import load_speeds, parse_metrics
from prefixgate.replicas.tiers.flags import has_own_tiers

DEV_MODE = "VLLM_SERVER_DEV_MODE"  # Adds the route that empties a cache.
_PROMPT_TOKENS = 2049
_RESET_TRIES = 20  # It declines while blocks are being copied.
_NAMES = {"host": "host memory", "disk": "the disk", "remote": "another store"}


def may_have_tiers(model: ModelSettings) -> bool:
    """If it is launched."""
    on_gpus = model.engine == "vllm" and model.gpus_per_replica > 0
    host = on_gpus if model.cache.host_mb == "auto" else model.cache.host_mb
    return bool(host or model.cache.disk or has_own_tiers(model))


async def tiers(engine: Engine) -> Finding:
    replica, page = engine.replica, (await engine.get("/metrics")).body
    metrics = parse_metrics(page)
    host = replica.host_tokens if metrics.host_tokens is None else metrics.host_tokens
    if host == 0:
        return Finding("tiers", Level.OK, "It has no cache tier below the GPU")
    disk = bool(replica.disk or metrics.hits.get("disk") or b'tier="1:' in page)
    seen = [f"Its host tier holds {host:,} tokens"] if host else []
    if replica.launched and may_have_tiers(engine.model):
        timed, trouble = await _time_each_tier(engine, min(host or 2**31, _PROMPT_TOKENS), disk)
        seen.append(timed)
        if trouble:
            cost = "Prompts that have left the GPU gain nothing from it."
            return Finding("tiers", Level.WARNING, ". ".join(seen), cost, trouble)
    else:  # Other people's prompts are in its cache, so its own counters must do.
        seen += _so_far(metrics.hits, load_speeds(page))
    if host and not disk and host <= (replica.cache_tokens or 0):
        cost = "A tier holds copies of what the GPU has, so one no larger than that adds nothing."
        change = "Raise `cache.host_mb`, or the engine's --kv-offloading-size."
        return Finding("tiers", Level.WARNING, ". ".join(seen), cost, change)
    return Finding("tiers", Level.OK, ". ".join(seen) or "Its /metrics tell of no cache tier")


def _so_far(hits: dict[str, int], speeds: dict[str, float]) -> list[str]:
    return [
        f"{hits[tier]:,} tokens have come from {name}"
        + (f", at {speeds[tier] / 1e9:.2f} GB/s" if tier in speeds else "")
        for tier, name in _NAMES.items()
        if hits.get(tier)
    ]


async def _time_each_tier(engine: Engine, tokens: int, disk: bool) -> tuple[str, str | None]:
    """What was seen, and what to change if a tier is of no use. The engine is the doctor's own."""
    prompt = unseen_prompt(room_for_prompt(engine, tokens))
    cold_s, _ = await _prefill(engine, prompt)
    seen, trouble = f"{len(prompt):,} tokens took {cold_s * 1000:,.0f} ms to compute", None
    for tier in ("host", "disk") if disk else ("host",):
        await _reset(engine, host_too=tier == "disk")
        seconds, cached = await _prefill(engine, prompt)
        seen += f", {seconds * 1000:,.0f} ms with {cached:,} from {_NAMES[tier]}"
        if cached < len(prompt) / 2:
            trouble = "Give the host tier room for a whole prompt, and read the engine's output."
        elif seconds > cold_s:
            trouble = f"Loading from {_NAMES[tier]} is no faster than computing: try without it."
    return seen, trouble


async def _prefill(engine: Engine, prompt: list[int]) -> tuple[float, int]:
    began = monotonic()
    answer = await engine.prefill(prompt)
    return monotonic() - began, answer.editor.notes.cached_tokens or 0


async def _reset(engine: Engine, *, host_too: bool) -> None:
    path = "/reset_prefix_cache" + "?reset_external=true" * host_too
    for _ in range(_RESET_TRIES):
        if json_of(await engine.post(path, {})) != {"success": False}:
            return
        await asyncio.sleep(0.25)
    raise Declined("would not empty its cache")
