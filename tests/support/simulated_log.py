"""Agents, and the token log that a modelled fleet would write for them."""

import json
from datetime import UTC, datetime
from random import Random

from prefixgate.config.routing import RoutingSettings
from prefixgate.loadtest.simulator.run import simulate
from prefixgate.loadtest.simulator.workload import Sessions, TraceCall, chained

BLOCK = 64
_START = 1_800_000_000


def agents(seed=0, *, duration_s=120, turns=8, pause_s=4.0, output=80, growth=4):
    """Each session begins with 8 blocks of its own, and every turn adds `growth` more."""
    random, sessions = Random(seed), []
    for number in range(30):
        keys, calls = chained(range(8 + growth * turns), number + 1), []
        for turn in range(turns):
            blocks = 8 + growth * turn
            tokens = random.randint(output // 2, 3 * output // 2)
            pause = random.uniform(0, 2 * pause_s)
            calls.append(TraceCall(pause, keys[:blocks], blocks * BLOCK + 1, tokens))
        sessions.append(calls)
    return Sessions("agents", BLOCK, sessions, duration_s=duration_s)


def write_log(path, scenario, **more):
    """Run the scenario, and write a record as each request ends."""
    sizes = {"gpu": scenario.fleet.cache_tokens}
    with path.open("w") as file:

        def write(served):
            flight = served.tag
            ids = [(key >> place % 48) & 0x7FF for key in flight.keys for place in range(BLOCK)]
            record = {
                "v": 1,
                "id": f"{flight.salt}-{flight.arrival}",
                "time": datetime.fromtimestamp(_START + flight.arrival, UTC).isoformat(),
                "request_id": "r",
                "route": "/v1/completions",
                "model": "m",
                "status": 200,
                "stream": True,
                "attempts": 1,
                "session": str(flight.salt),
                "replica": f"m-{flight.replica}",
                "cache_sizes": sizes,
                "prompt_token_ids": [*ids, 7],
                "prompt_tokens": served.prompt_tokens,
                "cached_tokens": served.cached_tokens,
                "output_tokens": served.generated,
                "sent_ms": 1000 * (served.arrived_at - flight.arrival),
                "first_token_ms": 1000 * (served.first_token_at - flight.arrival),
                "total_ms": 1000 * (served.finished_at - flight.arrival),
            }
            print(json.dumps(record | more), file=file)

        simulate(scenario, RoutingSettings(), write)
    return path
