"""`make bench-aiperf`: NVIDIA's AIPerf replays recorded agents against each router.

AIPerf writes the prompts, sends the requests and takes the times, so these figures do not rest on
this project's own load generator. Only the hit rate is read from the engines.
"""

import gzip
import json
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
from huggingface_hub import snapshot_download

from benchmarks.bench import plan
from benchmarks.bench.engines import started_engines
from benchmarks.bench.plan import LIMITS, SHRINK, Trial
from benchmarks.bench.processes import BenchError, Program, interrupt_on_signals, metric, running
from benchmarks.bench.routers import PROGRAMS, Backend, Contender, check_installed, started_router
from benchmarks.bench.sweep import engines_for, late_s
from prefixgate.loadtest.client.summary import markdown, percent

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # AIPerf and the engines must count alike.
_LENGTHS = {"in", "out", "block_size", "tool_tokens", "system_tokens", "total_tokens"}
_LONGEST_PAUSE_S = 60
_RAMP_S, _GRACE_S, _SLACK_S = 60, 60, 300
_HEADINGS = (
    "Router,Agents,Requests,In time,Hits,Median first token,p90,p99,Mean reply,Errors,Engines late"
)


@dataclass(frozen=True, slots=True)
class _Replay:
    trial: Trial
    aiperf: Program
    engines: list[str]
    folder: Path


@click.command(context_settings={"show_default": True})
@click.argument("trace", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--agents", "loads", type=click.IntRange(1), multiple=True, default=(32, 48))
@click.option("--seconds", type=click.FloatRange(_RAMP_S, 7200), default=600.0)
@click.option("--host-tier", is_flag=True, help="Give every engine a cache tier in host memory.")
@click.option("--seed", type=int, default=1)
@click.option("--peers", type=click.Path(path_type=Path), default=".venv-peers/bin")
@click.option("--aiperf", type=click.Path(path_type=Path), default=".venv-aiperf/bin/aiperf")
def main(
    trace: Path,
    *,
    loads: Sequence[int],
    seconds: float,
    host_tier: bool,
    seed: int,
    peers: Path,
    aiperf: Path,
) -> None:
    """Replay TRACE, a gzipped file of WEKA sessions, against all routers and loads at once."""
    workload = plan.TIERED if host_tier else "agents"
    trials = [
        Trial(workload, Contender(program, program), seed, (load,), seconds)
        for load in loads
        for program in PROGRAMS
    ]
    interrupt_on_signals()
    try:
        for trial in trials:
            check_installed(trial.contender, peers)
        tokenizer = snapshot_download(_TOKENIZER, allow_patterns=["*.json", "merges.txt"])
        with TemporaryDirectory(prefix="bench-") as folder, ExitStack() as stack:
            sessions = write_sessions(trace, Path(folder, "sessions"))
            command = [str(aiperf), "profile", "--tokenizer", tokenizer, "--input-file", sessions]
            fleets = [_start_fleet(trial, tokenizer, peers, stack) for trial in trials]
            replays = [
                _start_replay(trial, command, *fleet, stack)
                for trial, fleet in zip(trials, fleets, strict=True)
            ]
            rows = list(map(_row, replays))
    except BenchError as error:
        raise click.ClickException(str(error)) from error
    click.echo(markdown(_HEADINGS.split(","), rows))


def write_sessions(trace: Path, folder: Path) -> str:
    """Give each session a file, as AIPerf wants, with its lengths cut to the engines' scale."""

    def shrink(fields: dict[str, Any]) -> dict[str, Any]:
        lengths = {name: fields[name] for name in _LENGTHS if fields.get(name) is not None}
        return fields | {name: max(1, tokens // SHRINK) for name, tokens in lengths.items()}

    folder.mkdir()
    with gzip.open(trace) as lines:
        for number, line in enumerate(lines):
            (folder / f"{number:05}.json").write_text(
                json.dumps(json.loads(line, object_hook=shrink))
            )
    return str(folder)


def _start_fleet(
    trial: Trial, tokenizer: str, peers: Path, stack: ExitStack
) -> tuple[str, list[str], Path]:
    """Return the URL of the router, those of its engines, and the folder of their files."""
    folder = Path(stack.enter_context(TemporaryDirectory(prefix="bench-")))
    launch = engines_for(trial)
    launch = replace(launch, args=[*launch.args, "--tokenizer", tokenizer])
    urls = stack.enter_context(started_engines(launch, folder, tcp_events=False))
    backend = Backend(launch.model, urls, plan.BLOCK_SIZE, tokenizer)
    router = stack.enter_context(started_router(trial.contender, backend, peers, folder))
    return router.url, urls, folder


def _start_replay(
    trial: Trial, command: list[str], url: str, engines: list[str], folder: Path, stack: ExitStack
) -> _Replay:
    first_ms, each_ms = 1000 * LIMITS.first_token_s, 1000 * LIMITS.per_token_s
    options = {
        "url": url,
        "model": engines_for(trial).model,
        "endpoint-type": "chat",
        "custom-dataset-type": "weka_trace",
        "concurrency": int(trial.loads[0]),
        "concurrency-ramp-duration": _RAMP_S,
        "benchmark-duration": trial.stage_s,
        "benchmark-grace-period": _GRACE_S,
        "inter-turn-delay-cap-seconds": _LONGEST_PAUSE_S,
        "extra-inputs": "ignore_eos:true",
        "goodput": f"time_to_first_token:{first_ms} inter_token_latency:{each_ms}",
        "random-seed": trial.seed,
        "workers-max": 1,
        "record-processors": 1,
        "ui": "none",
        "artifact-dir": folder / "aiperf",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += ["--streaming", "--use-server-token-count", "--use-think-time-only"]
    flags += ["--no-fixed-schedule", "--no-gpu-telemetry", "--no-server-metrics"]
    env = {"HF_HUB_DISABLE_TELEMETRY": "1", "HOME": str(folder)}
    aiperf = stack.enter_context(running([*command, *flags], folder / "aiperf.log", env))
    return _Replay(trial, aiperf, engines, folder)


def _row(replay: _Replay) -> list[str]:
    """Wait for AIPerf to end, and return its figures. Raises BenchError."""
    trial = replay.trial
    try:
        replay.aiperf.process.wait(trial.stage_s + _GRACE_S + _SLACK_S)
        report = json.loads((replay.folder / "aiperf/profile_export_aiperf.json").read_text())
    except (subprocess.TimeoutExpired, FileNotFoundError) as error:
        said = replay.aiperf.output.read_text(errors="replace")[-2000:]
        raise BenchError(f"AIPerf gave no report on {trial.contender.label}:\n{said}") from error

    def count(name: str) -> float:
        return float(report.get(name, {}).get("avg", 0))

    def tokens(name: str) -> float:
        return sum(metric(f"{url}/metrics", name) for url in replay.engines)

    def seconds(name: str, statistic: str, digits: int) -> str:
        """AIPerf has no times for a router that served no request."""
        return f"{report[name][statistic] / 1000:.{digits}f} s" if report.get(name) else ""

    errors, prompts = count("error_request_count"), tokens("vllm:prompt_tokens_total")
    requests = count("request_count") + errors
    return [
        trial.contender.label,
        f"{trial.loads[0]:g}",
        f"{requests:,.0f}",
        percent(count("good_request_count") / requests if requests else None),
        percent(tokens("prompt_tokens_cached_total") / prompts if prompts else None),
        *(seconds("time_to_first_token", name, 2) for name in ("p50", "p90", "p99")),
        seconds("request_latency", "avg", 1),
        f"{errors:.0f}",
        percent(max(late_s(replay.engines)) / trial.stage_s),
    ]


if __name__ == "__main__":
    main()
