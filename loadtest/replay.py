"""`python -m prefixgate.loadtest.replay`: sends a trace or a built-in workload to a server."""

import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from math import isfinite

import click
import msgspec
import uvloop

from prefixgate.config.models import Targets
from prefixgate.loadtest.client.replayer import ReplayTarget, load_workload, replaying, shrunk
from prefixgate.loadtest.client.reply import ReplyError
from prefixgate.loadtest.client.summary import (
    Sample,
    Summary,
    markdown,
    milliseconds,
    percent,
    summarise,
)
from prefixgate.loadtest.simulator.workload import Sessions, Trace, TraceError
from prefixgate.replicas.wording import some

_ERRORS_SHOWN = 5
_LIMITS = Targets()
_Stage = tuple[list[Sample], float, float]  # With its load and its seconds.


def _positive(text: str) -> float:
    if not (isfinite(value := float(text)) and value > 0):
        raise ValueError(f"must be a number above 0, not {text}")
    return value


@click.command(context_settings={"show_default": True})
@click.argument("name", metavar="WORKLOAD")
@click.option("--url", default="http://127.0.0.1:8000", help="The server to put load on.")
@click.option("--model", help="The model to ask for. Default: the first in /v1/models.")
@click.option("--api-key", envvar="OPENAI_API_KEY", show_envvar=True, help="The key to send.")
@click.option(
    "--load",
    "loads",
    type=_positive,
    multiple=True,
    metavar="X",
    help="A multiple of the trace's speed, or a number of agents. Repeat it for rising stages.",
)
@click.option(
    "--seconds", type=_positive, default=60, metavar="S", help="The length of each stage."
)
@click.option(
    "--shrink",
    type=click.IntRange(1, 4096),
    default=1,
    help="Divide the lengths of all prompts and replies by this.",
)
@click.option(
    "--first-token-s",
    type=_positive,
    default=_LIMITS.first_token_s,
    metavar="S",
    help="The first token must come within this many seconds.",
)
@click.option(
    "--per-token-s",
    type=_positive,
    default=_LIMITS.per_token_s,
    metavar="S",
    help="Each later token may take this many seconds, on average.",
)
@click.option(
    "--drain-s",
    type=_positive,
    default=120,
    metavar="S",
    help="How long to wait for the last replies.",
)
@click.option(
    "--seed", type=int, help="Runs with the same seed send the same prompts. Default: new prompts."
)
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each stage.")
def main(
    name: str,
    url: str,
    model: str | None,
    api_key: str | None,
    loads: Sequence[float],
    seconds: float,
    shrink: int,
    first_token_s: float,
    per_token_s: float,
    drain_s: float,
    seed: int | None,
    as_json: bool,
) -> None:
    """Replays WORKLOAD: the path of a trace, or chat, rag, agents, hot or unique.

    Exits with 1 if a request fails.
    """
    seed = secrets.randbits(32) if seed is None else seed
    try:
        workload = shrunk(load_workload(name, seed), shrink)
    except TraceError as error:
        raise click.BadParameter(str(error), param_hint="WORKLOAD") from error
    if isinstance(workload, Sessions) and list(loads) != sorted(loads):
        raise click.BadParameter(
            "each load must be higher than the one before, because agents can only be added",
            param_hint="--load",
        )
    target, loads = ReplayTarget(url, model, api_key), loads or [workload.load]
    try:
        stages = uvloop.run(_replay(target, workload, seed, loads, seconds, drain_s))
    except ReplyError as error:
        raise click.ClickException(f"{error}\nCheck --url and --api-key.") from error
    summaries = [summarise(*stage, Targets(first_token_s, per_token_s)) for stage in stages]
    click.echo("\n".join(map(_json, summaries)) if as_json else _table(summaries))
    _check([sample for samples, _, _ in stages for sample in samples])


async def _replay(
    target: ReplayTarget,
    workload: Trace,
    seed: int,
    loads: Sequence[float],
    seconds: float,
    drain_s: float,
) -> list[_Stage]:
    stages = []
    async with replaying(target, workload, seed) as replayer:
        for load in loads:
            if replayer.ran_out:
                click.echo(f"{workload.name} ran out before load {load:g}.", err=True)
                break
            start = time.monotonic()
            stages.append((await replayer.stage(load, seconds), load, time.monotonic() - start))
        await replayer.finish(drain_s)
    return stages


def _json(summary: Summary) -> str:
    return msgspec.json.encode({**asdict(summary), "in_time": summary.in_time}).decode()


def _table(summaries: Sequence[Summary]) -> str:
    head = ["Load", "Requests", "Failed", "In time", "Goodput/s", "Hit rate"]
    head += ["TTFT p50 ms", "TTFT p99 ms", "TPOT p50 ms", "Sent late p99 ms"]
    rows = [
        [
            *(f"{s.load:g}", str(s.requests), str(s.failed), percent(s.in_time)),
            *(f"{s.goodput / s.seconds:.2f}", percent(s.hit_rate)),
            *map(milliseconds, (s.p50_first_token_s, s.p99_first_token_s)),
            *map(milliseconds, (s.p50_per_token_s, s.p99_lateness_s)),
        ]
        for s in summaries
    ]
    return markdown(head, rows)


def _check(samples: Sequence[Sample]) -> None:
    if not samples:
        raise click.ClickException("No request was due in that time: raise --seconds or --load.")
    errors = Counter(s.error or "unfinished after --drain-s" for s in samples if not s.served)
    if errors:
        lines = [f"{times} x {error}" for error, times in errors.most_common(_ERRORS_SHOWN)]
        title = f"{some(errors.total(), 'request')} failed:"
        raise click.ClickException("\n".join([title, *lines]))


if __name__ == "__main__":
    main()
