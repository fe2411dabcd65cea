"""A gateway that launches simulated engines of the benchmarks' small scale."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.bench import plan
from benchmarks.bench.processes import HOST, call, free_ports, running
from prefixgate.loadtest.simulator.engines import FleetSpec

MODEL = "simulated"

_TOKEN_BYTES = 16384
_START_S = 120


@asynccontextmanager
async def small_gateway(fleet: FleetSpec, log: Path | None = None) -> AsyncIterator[str]:
    """Yield its URL once it is ready. It writes a token log only to `log`."""
    port, admin_port = free_ports(2)
    flags = {
        "--sim-speed": fleet.speed,
        "--sim-cache-tokens": fleet.cache_tokens,
        "--sim-token-bytes": _TOKEN_BYTES,
        "--max-num-batched-tokens": plan.STEP_TOKENS,
    }
    model = {
        "name": MODEL,
        "engine": "sim",
        "replicas": fleet.replicas,
        "args": [str(word) for pair in flags.items() for word in pair],
        "cache": {"host_mb": fleet.host_tokens * _TOKEN_BYTES >> 20},
        "targets": {"per_token_s": plan.LIMITS.per_token_s},
    }
    with TemporaryDirectory() as folder:
        settings = {
            "server": {"port": port, "admin_port": admin_port, "state_dir": folder, "workers": 1},
            "models": [model],
            "batches": {"max_lines": 10**6},
            "health": {"log_dir": folder},
            "token_log": {"path": str(log)} if log else {"enabled": False},
            "usage": {"enabled": False},
        }
        (path := Path(folder, "settings.yaml")).write_text(json.dumps(settings))
        command, url = (
            [sys.executable, "-m", "prefixgate", "serve", str(path)],
            f"http://{HOST}:{port}",
        )
        with running(command, Path(folder, "gateway.log"), {}) as program:
            await asyncio.to_thread(
                program.wait_until, lambda: call("GET", f"{url}/ready").is_success, _START_S
            )
            yield url
