"""The replicas behind the routers: simulated ones or real vLLM, with KV events on."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.bench.processes import HOST, call, free_ports, running

SIMULATED = (sys.executable, "-m", "prefixgate.replicas.sim")
_START_S = 900.0


@dataclass(frozen=True, slots=True)
class Launch:
    program: Sequence[str]
    model: str
    count: int
    args: Sequence[str]
    env: Mapping[str, str]


@contextmanager
def started_engines(launch: Launch, folder: Path, *, tcp_events: bool) -> Iterator[list[str]]:
    """Yields their URLs. Events go over Unix sockets, or over loopback with `tcp_events`."""
    ports = free_ports(launch.count)
    urls = [f"http://{HOST}:{port}" for port in ports]
    with ExitStack() as stack:
        programs = []
        for number, port in enumerate(ports):
            # vLLM binds an endpoint only if it has a wildcard, so that goes in the port's place.
            # It gives each rank a socket of its own only if the name holds the word `inproc`.
            events, replay = (
                f"tcp://{HOST}:*" if tcp_events else f"ipc://{folder}/{kind}-{number}.inproc"
                for kind in ("events", "replay")
            )
            publishing = {
                "enable_kv_cache_events": True,
                "publisher": "zmq",
                "endpoint": events,
                "replay_endpoint": replay,
            }
            command = [
                *(*launch.program, "serve", launch.model, "--host", HOST, "--port", str(port)),
                *("--enable-prompt-tokens-details", "--enable-scale-out", *launch.args),
                *("--kv-events-config", json.dumps(publishing)),
            ]
            output = folder / f"engine-{number}.log"
            programs.append(stack.enter_context(running(command, output, launch.env)))
        for program, url in zip(programs, urls, strict=True):
            program.wait_until(partial(_is_healthy, url), _START_S)
        yield urls


def _is_healthy(url: str) -> bool:
    return call("GET", f"{url}/health").is_success
