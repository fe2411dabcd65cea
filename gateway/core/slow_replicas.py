"""Tells a slow replica from one that only has more to do.

Two measures must agree. The time for a token is not lengthened by a queue in the engine, but it is
by long prompts and large batches. The speed that the scheduler learns allows for those, but takes a
queue in the engine for slowness.
"""

from collections import defaultdict
from math import exp
from statistics import median_low
from typing import Any, NamedTuple

from prefixgate.gateway.core.model_pool import ModelPool

Figures = dict[str, Any]  # This is a part of `/admin/status`, such as one replica's entry.

FEWEST_REQUESTS = 3
SLOW = 2.0  # A slow replica's tokens take this many times as long as is usual in its pool,
_LEAST_GAP_MS = 2.0  # and this much longer, since smaller gaps come from the gateway's own timing.
_LEARNED_SLOW = 1.5  # The scheduler, which learns gradually, must have found this much of it.


class Slowness(NamedTuple):
    token_ms: float
    usual_token_ms: float
    with_prefill: bool  # No first token was seen, so both are a whole reply's time over its tokens.


def learned_times(model: ModelPool) -> dict[str, float]:
    """Give each replica's time for equal work, where the quicker ones of its pool take 1.

    A replica with several ranks goes by its slowest.
    """
    times = {}
    for scheduler in model.schedulers:
        speeds = scheduler.speeds().items()
        lags = sorted((it.lag, name) for name, it in speeds if it.lag is not None)
        for lag, name in lags:
            times[model.engines.by_id[name].replica.id] = exp(lag - lags[len(lags) // 4][0])
    return times


def find_slow(replicas: list[Figures], learned: dict[str, float]) -> dict[str, Slowness]:
    pools = defaultdict[str, list[Figures]](list)
    for replica in replicas:
        if replica["state"] == "ready" and replica["traffic"]["requests"] >= FEWEST_REQUESTS:
            pools[replica["model"]].append(replica)
    found = {name: it for pool in pools.values() for name, it in _slower_than_usual(pool).items()}
    return {name: it for name, it in found.items() if learned.get(name, 1) >= _LEARNED_SLOW}


def _slower_than_usual(pool: list[Figures]) -> dict[str, Slowness]:
    traffic = {replica["id"]: replica["traffic"] for replica in pool}
    with_prefill = any(it["engine_per_token_p50_ms"] is None for it in traffic.values())
    measure = "engine_reply_per_token_p50_ms" if with_prefill else "engine_per_token_p50_ms"
    times = {name: it[measure] for name, it in traffic.items() if it[measure] is not None}
    if not times:
        return {}
    usual, most = median_low(times.values()), max(it["requests"] for it in traffic.values())
    return {
        name: Slowness(token_ms=ms, usual_token_ms=usual, with_prefill=with_prefill)
        for name, ms in times.items()
        if ms >= max(SLOW * usual, usual + _LEAST_GAP_MS)
        # A whole reply's time includes the engine's queue, but a queue would not lower its output.
        and (not with_prefill or traffic[name]["requests"] * SLOW <= most)
    }
