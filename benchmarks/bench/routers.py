"""Starts a router in front of engines that are running. Every port is on loopback."""

import json
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.bench.processes import HOST, BenchError, call, free_ports, metric, running
from prefixgate.loadtest.client.reply import CHAT

PROGRAMS = ("prefixgate", "vllm-router", "smg")
_START_S = 120.0
_COUNTS, _MOST = ("gateways", "workers", "engines", "ranks"), 16
_TOKEN_LOG = "tokens.jsonl"
_PEER_ENV = {"HF_HUB_OFFLINE": "1", "RUST_LOG": "warn"}


@dataclass(frozen=True, slots=True)
class Contender:
    label: str
    # One of PROGRAMS, then a peer's own flags, or KEY=VALUE for prefixgate's `routing` section.
    # `gateways=N` starts a cluster of that many, and `workers=N` gives each that many relays.
    # `engines=N` changes the fleet's size, and `ranks=N` puts that many behind each URL.
    command: str
    rule: str | None = None  # The simulator's baseline for a peer, if it has one.
    release: Path | None = (
        None  # The checkout of an earlier prefixgate to run in place of this one.
    )

    @property
    def program(self) -> str:
        return self.command.partition(" ")[0]

    @property
    def args(self) -> list[str]:
        return self.command.split()[1:]

    @property
    def routing(self) -> dict[str, object]:
        pairs = (arg.partition("=") for arg in self.args)
        return {key: _scalar(value) for key, _, value in pairs if key not in _COUNTS}

    @property
    def gateways(self) -> int:
        return self._count("gateways")

    @property
    def workers(self) -> int:
        return self._count("workers")

    @property
    def ranks(self) -> int:
        return self._count("ranks")

    def engines(self, usual: int) -> int:
        """Raises BenchError."""
        if (count := self._count("engines", usual)) % self.ranks:
            raise BenchError(f"{self.command!r}: {count} engines are no multiple of `ranks`")
        return count

    def _count(self, name: str, default: int = 1) -> int:
        """Raises BenchError."""
        given = [arg.partition("=")[2] for arg in self.args if arg.startswith(f"{name}=")]
        if given and not (given[-1].isdecimal() and 0 < int(given[-1]) <= _MOST):
            raise BenchError(f"{self.command!r}: `{name}` must be from 1 to {_MOST}")
        return int(given[-1]) if given else default

    @property
    def needs_tcp_events(self) -> bool:
        return "kv_aware" in self.args


@dataclass(frozen=True, slots=True)
class Backend:
    model: str
    urls: list[str]
    block_size: int
    tokenizer: str


@dataclass(frozen=True, slots=True)
class Router:
    contender: Contender
    url: str
    other_url: str  # Of a peer's metrics, or prefixgate's admin port.
    token_log: Path  # prefixgate's.
    admin_key: str  # prefixgate's.

    def ask_admin(self, path: str) -> Any:
        """Return the JSON at this path of prefixgate's admin port. Raises BenchError."""
        reply = call("GET", self.other_url + path, key=self.admin_key)
        if not reply.is_success:
            raise BenchError(f"{self.contender.label} answered {path} with {reply.status_code}")
        return reply.json()

    def blind_share(self) -> float:
        """Of vllm-router's decisions, those made without the prompt's ids or its KV index."""
        if self.contender.program != "vllm-router":
            return 0.0
        name = "prefix_routing_decisions_total"
        seeing = ("prefix_hit", "prefix_miss", "prefix_cost", "load_imbalance")
        total = metric(f"{self.other_url}/metrics", name)
        seen = sum(metric(f"{self.other_url}/metrics", name, outcome=outcome) for outcome in seeing)
        return 1 - seen / total if total else 0.0


@contextmanager
def started_router(
    contender: Contender, backend: Backend, peers: Path, folder: Path, cluster: object = None
) -> Iterator[Router]:
    """Yields once it has served a request. `peers` holds the other routers' programs."""
    port, other_port = free_ports(2)
    admin_key, env = secrets.token_hex(), dict(_PEER_ENV)
    if contender.release:
        env["PYTHONPATH"] = str(contender.release / "src")
    if contender.program == "prefixgate":
        server = {"port": port, "admin_port": other_port, "admin_key": admin_key}
        command = _prefixgate(contender, backend, server, folder, cluster)
    else:
        command = _peer(contender, backend, port, other_port, peers)
    url = f"http://{HOST}:{port}"
    hello = {"model": backend.model, "messages": [{"role": "user", "content": "Hi"}]}
    with running(command, folder / f"{contender.program}.log", env) as program:
        program.wait_until(
            lambda: call("POST", url + CHAT, {**hello, "max_tokens": 1}).is_success, _START_S
        )
        yield Router(contender, url, f"http://{HOST}:{other_port}", folder / _TOKEN_LOG, admin_key)


def cluster_sections(gateways: int) -> list[object]:
    peers = [f"{HOST}:{port}" for port in free_ports(gateways)]
    key = secrets.token_hex()
    return [{"key": key, "address": own, "peers": peers} if gateways > 1 else None for own in peers]


def check_installed(contender: Contender, peers: Path) -> None:
    if contender.program not in PROGRAMS:
        raise BenchError(f"{contender.command!r} must start with one of {', '.join(PROGRAMS)}")
    if contender.gateways * contender.workers > 1 and contender.program != "prefixgate":
        raise BenchError(f"{contender.command!r}: only prefixgate takes `gateways` and `workers`")
    if contender.program != "prefixgate" and not (peers / contender.program).exists():
        raise BenchError(f"{peers / contender.program} is missing: `make peers` installs it")


def _scalar(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _prefixgate(
    contender: Contender,
    backend: Backend,
    server: dict[str, object],
    folder: Path,
    cluster: object,
) -> list[str]:
    server = {**server, "workers": contender.workers}
    if _has_state_dir(contender.release):
        server["state_dir"] = str(folder / "state")
    settings = {
        "server": server,
        "cluster": cluster,
        "models": [{"name": backend.model, "tokenizer": backend.tokenizer, "urls": backend.urls}],
        "routing": contender.routing,
        "token_log": {"path": str(folder / _TOKEN_LOG)},
        "usage": {"path": str(folder / "usage.db")},
    }
    path = folder / "prefixgate.yaml"
    path.write_text(json.dumps(settings))
    return [sys.executable, "-m", "prefixgate", "serve", str(path)]


def _has_state_dir(release: Path | None) -> bool:
    """A release refuses a setting that it does not know."""
    return release is None or "state_dir" in (release / "config/schema.json").read_text()


def _peer(
    contender: Contender, backend: Backend, port: int, metrics_port: int, peers: Path
) -> list[str]:
    if contender.program == "smg":
        own = ["launch", "--log-level", "warn", "--backend", "vllm", "--disable-tokenizer-autoload"]
    else:
        own = ["--log-level", "warning"]
    if contender.needs_tcp_events:
        own += _event_flags(backend)
    return [
        *(str(peers / contender.program), *own, *contender.args),
        *("--host", HOST, "--port", str(port)),
        *("--prometheus-host", HOST, "--prometheus-port", str(metrics_port)),
        *("--worker-startup-check-interval", "1", "--worker-urls", *backend.urls),
    ]


def _event_flags(backend: Backend) -> list[str]:
    flags = ["--kv-event-model", backend.model, "--kv-event-block-size", str(backend.block_size)]
    for url in backend.urls:
        source = call("GET", f"{url}/kv_event_sources").json()["0"]
        flags += ["--kv-event-source", f"{url}={source['endpoint']}"]
        flags += ["--kv-event-replay-source", f"{url}={source['replay_endpoint']}"]
    return flags
