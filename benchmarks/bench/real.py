"""`make bench-real`: the same locust run through each router, on two real vLLM CPU replicas."""

import csv
import os
import subprocess
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.bench.engines import Launch, started_engines
from benchmarks.bench.processes import BenchError, call, interrupt_on_signals, metric
from benchmarks.bench.routers import Backend, Contender, check_installed, started_router
from prefixgate.loadtest.client.summary import markdown, percent

_LOCUSTFILE = str(files("prefixgate.loadtest") / "locustfile.py")
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BLOCK_SIZE = 32
_CACHE_TOKENS = 2048
_KV_BYTES = 46_080  # Of one of this model's tokens, in float32.
_ARGS = [
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", "1024"),
    *("--block-size", str(_BLOCK_SIZE), "--kv-cache-memory-bytes", str(_CACHE_TOKENS * _KV_BYTES)),
]
QUIET_CPU_ENV = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
_ENV = QUIET_CPU_ENV | {"VLLM_SERVER_DEV_MODE": "1"}  # For /reset_prefix_cache.
_CONTENDERS = [
    Contender("prefixgate", "prefixgate"),
    Contender("round robin", "prefixgate policy=round_robin queue=off"),
    Contender("vllm-router", "vllm-router"),
]
_LOCUST = [
    *(sys.executable, "-m", "locust", "-f", _LOCUSTFILE),
    *("--headless", "--only-summary", "-u", "6", "-r", "1", "--stop-timeout", "60"),
    *("--model", _MODEL, "--context-tokens", "700", "--output-tokens", "4", "--seed", "1"),
]
_HEAD = ["Router", "Requests", "Failed", "Hit rate", "TTFT mean s", "p50", "p90"]
_HEAD += ["Busier replica", "Load average"]


@click.command(context_settings={"show_default": True})
@click.option("--vllm", default="vllm", help="A vLLM program that runs on the CPU.")
@click.option("--seconds", type=click.IntRange(min=1), default=100, help="For each router.")
@click.option("--peers", type=click.Path(path_type=Path), default=".venv-peers/bin")
@click.option("--out", type=click.Path(path_type=Path), default="results/bench-real")
def main(vllm: str, seconds: int, peers: Path, out: Path) -> None:
    """Shows hit rate and time to first token for prefixgate, round robin and vllm-router."""
    interrupt_on_signals()
    try:
        for contender in _CONTENDERS:
            check_installed(contender, peers)
        out.mkdir(parents=True, exist_ok=True)
        click.echo("Starting two vLLM replicas, which takes a minute or two.", err=True)
        launch = Launch([vllm], _MODEL, 2, _ARGS, _ENV)
        with (
            TemporaryDirectory(prefix="bench-") as folder,
            started_engines(launch, Path(folder), tcp_events=False) as urls,
        ):
            backend = Backend(_MODEL, urls, _BLOCK_SIZE, _MODEL)
            rows = [_measure(each, backend, seconds, peers, out) for each in _CONTENDERS]
    except (BenchError, OSError) as error:
        raise click.ClickException(str(error)) from error
    (out / "report.md").write_text(markdown(_HEAD, rows) + "\n")
    click.echo(markdown(_HEAD, rows))


def _measure(
    contender: Contender, backend: Backend, seconds: int, peers: Path, out: Path
) -> list[str]:
    click.echo(f"Running locust through {contender.label}.", err=True)
    folder = out / contender.label.replace(" ", "-")
    folder.mkdir(exist_ok=True)
    _reset(backend)
    with started_router(contender, backend, peers, folder) as router:
        before = _served(backend)
        stats = _locust(router.url, seconds, folder)
        served = [now - then for now, then in zip(_served(backend), before, strict=True)]
        if blind := router.blind_share():
            click.echo(f"It routed {blind:.0%} of requests without their tokens.", err=True)
    requests, first = stats["POST"], stats["TTFT"]
    times = (float(first[key]) / 1000 for key in ("Average Response Time", "50%", "90%"))
    return [
        *(contender.label, requests["Request Count"], requests["Failure Count"]),
        percent(_tokens(stats["HIT"]) / _tokens(requests)),
        *(f"{time:.1f}" for time in times),
        *(percent(max(served) / sum(served)), f"{os.getloadavg()[0]:.1f}"),
    ]


def _reset(backend: Backend) -> None:
    """Also warms each engine, whose first request is slow."""
    for url in backend.urls:
        warm_up = {"model": backend.model, "prompt": "Hello", "max_tokens": 2}
        call("POST", f"{url}/v1/completions", warm_up)
        reply = call("POST", f"{url}/reset_prefix_cache")
        if not reply.is_success or (reply.content and not reply.json()["success"]):
            raise BenchError(f"{url} did not reset its cache: {reply.text}")


def _served(backend: Backend) -> Sequence[float]:
    return [metric(f"{url}/metrics", "vllm:request_success_total") for url in backend.urls]


def _locust(url: str, seconds: int, folder: Path) -> dict[str, dict[str, str]]:
    """The chat users' statistics, by kind of row."""
    log, table = folder / "locust.log", folder / "locust_stats.csv"
    table.unlink(missing_ok=True)
    command = [*_LOCUST, "-H", url, "-t", f"{seconds}s", "--csv", str(folder / "locust"), "Chat"]
    with log.open("wb") as file:
        subprocess.run(command, stdout=file, stderr=file, check=False)
    rows = csv.DictReader(table.read_text().splitlines() if table.exists() else [])
    stats = {row["Type"]: row for row in rows}
    if not {"POST", "TTFT", "HIT"} <= stats.keys():
        raise BenchError(f"no request was served: see {log}")
    return stats


def _tokens(row: dict[str, str]) -> float:
    return int(row["Request Count"]) * float(row["Average Content Size"])


if __name__ == "__main__":
    main()
